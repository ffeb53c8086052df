"""Each model's click rate, from the rankings that it made."""

import msgspec
import numpy as np
import polars as pl

from rankd.clock import DAY, HOUR
from rankd.registry.traffic_split import BUCKETS, read_tally, write_tally
from rankd.registry.versions import ModelRegistry
from rankd_training.config import Config
from rankd_training.online.journal.files import JournalFiles
from rankd_training.online.journal.join import NEW, PeriodSpan
from rankd_training.online.journal.reader import earliest_needed, join_files


class _Answer(msgspec.Struct):
    """The part of a ranking's data that says who answered."""

    model: str | None = None
    named: bool = False


_decode_answer = msgspec.json.Decoder(_Answer).decode


def tally_clicks(models: ModelRegistry, files: JournalFiles, limit: int, config: Config) -> None:
    """Add the items that were shown before `limit`, for a request that was assigned since the split last changed."""
    tally, window = read_tally(models), config.data.label_window
    if (last := _last_arrival(files)) is None:
        return
    limit = min(limit, last + 1)  # the trainer's clock may be ahead, and what comes next must not be skipped
    for start, end in files.hours(tally.until or limit - DAY, limit) if tally.until < limit else ():
        events = files.scan(first := earliest_needed(start, window), end + window).drop("scores").filter(kind="event")
        events, span = events.sort("at", maintain_order=True), PeriodSpan(start, start, end, window)
        rows = join_files(files, events.collect(), first, span, config, sending="impressions").rows
        rows = rows.filter(pl.col("time") >= tally.since, part=NEW).drop_nulls("inline")
        assigned = {text: _assigned_model(text) for text in rows["inline"].unique()}
        rows = rows.select(
            "label",
            model=pl.col("inline").replace_strict(assigned, default=None, return_dtype=pl.String),
            bucket=pl.coalesce("user", "request").hash() % BUCKETS,
        )
        for (name,), own in rows.drop_nulls("model").group_by("model"):
            buckets = own["bucket"].cast(pl.Int64).to_numpy()
            new = np.stack([np.bincount(buckets, weights, BUCKETS) for weights in (None, own["label"])], 1)
            tally.buckets[name] = (new.astype(np.int64) + np.array(tally.buckets.get(name, 0))).tolist()
        tally.until = end
        write_tally(models, tally)


def _assigned_model(data: str) -> str | None:
    """A request that named its model was not assigned at random, so it would bias the comparison."""
    try:
        answer = _decode_answer(data)
    except ValueError, RecursionError:
        return None
    return None if answer.named else answer.model


def _last_arrival(files: JournalFiles) -> int | None:
    last = files.scan(hour := files.newest(), hour + HOUR).select(pl.max("at")).collect().item()
    return None if last is None else int(last)
