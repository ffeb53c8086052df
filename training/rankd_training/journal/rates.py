"""Each model's click rate, from the rankings that it made."""

import numpy as np
import polars as pl

from rankd.bundles.traffic import BUCKETS, read_tally, write_tally
from rankd.bundles.versions import ModelsStore
from rankd.clock import DAY
from rankd_training.config import Config
from rankd_training.journal.files import JournalFiles
from rankd_training.journal.join import NEW, Span
from rankd_training.journal.reader import earliest_needed, join_files


def tally_clicks(models: ModelsStore, files: JournalFiles, limit: int, config: Config) -> None:
    """Add the items that were shown before `limit`, for a ranking made since the split last changed."""
    tally, window = read_tally(models), config.data.label_window
    for start, end in files.hours(tally.until or limit - DAY, limit) if tally.until < limit else ():
        events = files.scan(first := earliest_needed(start, window), end + window).filter(kind="event")
        joined = join_files(
            files, events.sort("at", maintain_order=True).collect(), first, Span(start, start, end, window)
        )
        rows = joined.rows.filter(not joined.only_clicks, pl.col("time") >= tally.since, part=NEW).select(
            "label",
            model=pl.col("inline").str.extract(r'^\{"model":"([^"]+)"'),
            bucket=pl.coalesce("user", "request").hash() % BUCKETS,
        )
        for (name,), own in rows.drop_nulls("model").group_by("model"):
            buckets = own["bucket"].cast(pl.Int64).to_numpy()
            new = np.stack([np.bincount(buckets, weights, BUCKETS) for weights in (None, own["label"])], 1)
            tally.buckets[name] = (new.astype(np.int64) + np.array(tally.buckets.get(name, 0))).tolist()
        tally.until = end
        write_tally(models, tally)
