"""The results of an A/B test: each model's click rate, from the rankings that it made under a traffic split."""

import msgspec
import numpy as np
import polars as pl

from rankd.clock import DAY
from rankd.registry.traffic_split import BUCKETS, read_tally, write_tally
from rankd.registry.versions import ModelRegistry
from rankd_training.config import Config
from rankd_training.online.journal.files import JournalFiles
from rankd_training.online.journal.join import NEW, PeriodSpan, join_period
from rankd_training.online.journal.reader import earliest_needed


class _LoggedModel(msgspec.Struct):
    """The part of a `RankingLog` that says which model answered, and whether the request named it."""

    model: str | None = None
    named: bool = False


_decode_logged_model = msgspec.json.Decoder(_LoggedModel).decode


def tally_clicks(models: ModelRegistry, files: JournalFiles, limit: int, config: Config) -> None:
    """Add to the registry's tally the items that were shown before `limit` and are not in it yet, with their clicks.

    Only the requests that were assigned to a model since the split last changed are counted.
    """
    tally = read_tally(models)
    if not (last_arrival := files.last_arrival()):
        return
    limit = min(limit, last_arrival + 1)  # The trainer's clock may be ahead, and what comes next must not be skipped.
    if tally.until >= limit:
        return
    for start, end in files.hours(tally.until or limit - DAY, limit):
        for (name,), rows in _assigned_rows(files, config, start, end, tally.since).group_by("model"):
            buckets = rows["bucket"].cast(pl.Int64).to_numpy()
            shown = np.bincount(buckets, minlength=BUCKETS)
            clicks = np.bincount(buckets, rows["label"], minlength=BUCKETS).astype(np.int64)
            tally.buckets[name] = (np.stack([shown, clicks], 1) + np.array(tally.buckets.get(name, 0))).tolist()
        tally.until = end
        write_tally(models, tally)


def _assigned_rows(files: JournalFiles, config: Config, start: int, end: int, since: int) -> pl.DataFrame:
    """Return the `label`, the `model` and the user's `bucket` of each item that was shown in a span."""
    window = config.data.label_window
    read_from = earliest_needed(start, window)
    events = files.scan(read_from, end + window).drop("scores").filter(kind="event").sort("at", maintain_order=True)
    span = PeriodSpan(start, start, end, window)
    rows = join_period(files, events.collect(), read_from, span, config, feedback="impressions").rows
    rows = rows.filter(pl.col("time") >= since, part=NEW).drop_nulls("inline")
    assigned = {log: _assigned_model(log) for log in rows["inline"].unique()}
    return rows.select(
        "label",
        model=pl.col("inline").replace_strict(assigned, default=None, return_dtype=pl.String),
        bucket=pl.coalesce("user", "request").hash() % BUCKETS,
    ).drop_nulls("model")


def _assigned_model(log: str) -> str | None:
    """Return the model that the split chose. A request that named its model gives None, as it would bias the test."""
    try:
        logged = _decode_logged_model(log)
    except ValueError, RecursionError:
        return None
    return None if logged.named else logged.model
