"""Folding entries into the fewest that give the same contents of a store."""

import polars as pl

from rankd.features import counters
from rankd.features.schema import CLICK, MAX_HISTORY
from rankd.store.history import HISTORY_LIFE, ITEM_END
from rankd.store.receiving import ALIASES
from rankd_training.online.journal.files import entries
from rankd_training.online.journal.source import JournalSource, history_entries
from rankd_training.samples.counters import BatchCounters


def fold(frame: pl.DataFrame, counted: dict[str, int], now: int) -> pl.DataFrame:
    records = frame.filter(pl.col("kind").is_in(["user", "item"]))
    records = records.filter(pl.struct("user", item=pl.col("items").list.first()).is_last_distinct()).drop_nulls("data")
    clicks = history_entries(frame).filter(pl.max("arrival").over("user") > now - HISTORY_LIFE)
    if len(clicks) and clicks["user"].unique_counts().max() > MAX_HISTORY:  # type: ignore[operator]
        place = pl.int_range(pl.len()).reverse().over("user", "type", order_by=["time", pl.col("item") + ITEM_END])
        clicks = clicks.filter(place < MAX_HISTORY)
    histories = clicks.with_columns(pl.col("type").replace(CLICK, None)).select(
        "type", "user", "data", kind=pl.lit("history"), at="arrival", timestamp="time", items=pl.concat_list("item")
    )
    links = frame.filter(pl.col("kind").is_in(["event", "alias"]), type="identify").drop_nulls(["user", "data"])
    links = links.unique(["user", "data"], keep="last", maintain_order=True).filter(
        pl.max("at").over("user") > now - 2 * HISTORY_LIFE, pl.int_range(pl.len()).reverse().over("user") < ALIASES
    )
    links = links.select("at", "user", "type", "data", kind=pl.lit("alias"))
    facts = JournalSource(frame, counted)
    ids, changed, states = BatchCounters(facts, facts.ids(), tuple(counted)).totals()
    counts = pl.DataFrame({"id": ids, "state": states, "at": changed})
    counts = counts.filter(pl.col("at") > now - counters.LIFE)
    counts = counts.select(
        "at", pl.col("state").arr.to_list(), kind=pl.lit("counts"), request=pl.col("id").cast(pl.String)
    )
    return pl.concat([records, entries(histories), entries(links), entries(counts)])
