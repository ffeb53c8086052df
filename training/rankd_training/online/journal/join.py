"""Events as rows: each shown item with the ranking that it came from, and whether it was clicked."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

import polars as pl
from xxhash import xxh3_64_intdigest

from rankd.clock import HOUR
from rankd.store.repeats import MOST_COUNTED
from rankd_training.samples.attribution import AMOUNT, attribute, first_showing, labels_of, nearest
from rankd_training.samples.requests import from_boundary

NEW, CARRIED, EARLIER = range(3)  # a row's part
_STRAYS = 20  # fewer events than this say nothing about what a backend sends
_MOST_ROWS_AN_HOUR = 100  # of one user, where clicks are the rows
_READ = "at", "user", "person", "request", "type", "items", "positions", "timestamp", "sent", "value"

# What the backend reports. A project that has learned from clicks so far moves on once its users' impressions come.
type Sending = Literal["impressions", "clicks", "clicks so far", "unknown"]


class PeriodSpan(NamedTuple):
    """A period holds the items whose impression arrived from `start` until before `end`."""

    carried_from: int  # the start of the period before, whose gate rows are learned with this one
    start: int
    end: int
    window: int
    gate_from: tuple[int, str] | None = None  # the time and the request where those gate rows begin


class AuxiliaryLabel(NamedTuple):
    """A further one."""

    name: str
    window: int
    regression: bool


Labels = Sequence[AuxiliaryLabel]


class JoinedEvents(NamedTuple):
    rows: pl.DataFrame  # as `Facts.rows`, with `inline`: the ranking's data
    only_clicks: bool
    outcomes: Counter[str]  # of the items in the period's events


def join(
    events: pl.DataFrame, rankings: pl.DataFrame, span: PeriodSpan, labels: Labels = (), sending: Sending = "unknown"
) -> JoinedEvents:
    """Both frames are entries in the order of arrival, from well before the span until its last window has closed."""
    aliases = dict(events.filter(type="identify").select("data", "user").iter_rows())
    events = events.filter(pl.col("type") != "identify").with_columns(
        person=pl.col("user").replace(aliases), sent=pl.min_horizontal("timestamp", "at")
    )
    events = _with_rankings(events.select(*_READ), rankings)
    shown, clicks = (_items(events.filter(type=kind)) for kind in ("impression", "click"))
    in_period = pl.col("at").is_between(span.start, span.end, "left")
    others = events.filter(in_period, ~pl.col("type").is_in(["impression", "click", *(label.name for label in labels)]))
    outcomes = Counter(other_label=int(others["items"].list.len().sum()))
    timely = pl.col("at") < span.end + span.window
    only_clicks = _sends_only_clicks(sending, shown.filter(timely), clicks.filter(timely))
    kind, rows = ("click", clicks) if only_clicks else ("impression", shown)
    outcome = pl.when(pl.col("ranked").is_null()).then(pl.lit("without_ranking")).otherwise(pl.lit("joined"))
    rows = rows.with_columns(request="name")
    rows = rows.with_columns(outcome=pl.when(first_showing("viewer")).then(outcome).otherwise(pl.lit("repeated")))
    rows = _with_floods_capped(rows) if only_clicks else rows
    outcomes.update(_count(rows.filter(in_period), kind))
    rows = rows.filter(~pl.col("outcome").is_in(["repeated", "capped"])).with_columns(first_at="at")
    if only_clicks:
        rows = rows.with_columns(clicked_at="at", amount=AMOUNT)
        outcomes["impression_stray"] = len(shown.filter(in_period))
    else:
        clicks = attribute(clicks, rows, span.window)
        outcomes.update(_count(clicks.filter(in_period), "click"))
        found = labels_of(clicks, len(rows), "at")
        rows = rows.with_columns(clicked_at=found["first"], amount=found["amount"])
    for name, window, regression in labels:
        matched = attribute(_items(events.filter(type=name)), rows, window)
        shown_at = rows["at"].gather(matched["row"]).fill_null(matched["at"])
        outcomes.update(_count(matched.filter(shown_at.is_between(span.start, span.end, "left")), name))
        found = labels_of(matched, len(rows), "at")
        value = found["amount"].fill_null(0) if regression else found["first"].is_not_null().cast(pl.Float64)
        rows = rows.with_columns(value.alias(f"label.{name}"), first_at=pl.min_horizontal("first_at", found["first"]))
    return JoinedEvents(_finished(rows, span, only_clicks), only_clicks, +outcomes)


def _sends_only_clicks(sending: Sending, shown: pl.DataFrame, clicks: pl.DataFrame) -> bool:
    """Where nothing has settled it, users are counted and not events, so that no single one decides."""
    if sending in ("impressions", "clicks"):
        return sending == "clicks"
    if sending == "unknown" and len(clicks) < max(_STRAYS, 2 * len(shown)):
        return False
    return len(shown) < _STRAYS or clicks["person"].n_unique() >= 2 * shown["person"].n_unique()


def _with_floods_capped(clicks: pl.DataFrame) -> pl.DataFrame:
    """A user with very many clicks in an hour keeps the first ones, and only a few for each item."""
    anonymous = pl.col("user").is_null()
    sender = [
        pl.col("user"),
        pl.when(anonymous).then(pl.coalesce("timestamp", "at")).alias("moment"),
        pl.col("at") // HOUR,
    ]
    new = pl.col("outcome") != "repeated"
    flags = clicks.with_columns(flood=new.sum().over(sender) > _MOST_ROWS_AN_HOUR)
    flags = flags.with_columns(fresh=new & (new.cum_sum().over(*sender, "item") <= MOST_COUNTED))
    kept = pl.col("fresh") & (pl.col("fresh").cum_sum().over(sender) <= _MOST_ROWS_AN_HOUR)
    outcome = pl.when(pl.col("flood"), new, ~kept).then(pl.lit("capped")).otherwise("outcome")
    return flags.with_columns(outcome=outcome).drop("flood", "fresh")


def _with_rankings(events: pl.DataFrame, rankings: pl.DataFrame) -> pl.DataFrame:
    """The last one before each event with its request id, and the same user if possible; without an id, its user's."""
    rankings = rankings.with_row_index("match").with_columns(sent="at")
    keys = ("at", ["request", "user"]), ("at", ["request"]), ("sent", ["user"])
    tries = [nearest(events, rankings, on, by, "backward") for on, by in keys]
    match = pl.when(pl.col("request").is_null()).then(tries[2]).otherwise(tries[0].fill_null(tries[1]))
    found = rankings.select("match", ranked="at", ranked_for="user", id="request", moment="timestamp", inline="data")
    return (
        events.with_columns(match=match)
        .join(found, "match", "left", maintain_order="left")
        .with_columns(
            viewer=pl.when(pl.col("ranked").is_null()).then("user").otherwise("ranked_for"),
            name=pl.coalesce(
                "request",
                "id",
                pl.concat_str("user", "sent", separator=" "),
                pl.concat_str("at", pl.col("items").list.join(" ")),
            ),
        )
    )


def _items(events: pl.DataFrame) -> pl.DataFrame:
    """One row for each item of each event."""
    count = pl.col("items").list.len()
    positions = pl.col("positions").fill_null(pl.int_ranges(-count.cast(pl.Int32), 0, dtype=pl.Int32))
    items = events.filter(count > 0).with_columns(positions).explode("items", "positions").rename({"items": "item"})
    return items.with_columns(position=pl.when(pl.col("positions") >= 0).then("positions"))


def _count(items: pl.DataFrame, kind: str) -> dict[str, int]:
    return {f"{kind}_{outcome}": count for outcome, count in items["outcome"].value_counts().iter_rows()}


def _in_gate(rows: pl.DataFrame, span: PeriodSpan) -> pl.Expr:
    """Which rows of the period before were held back for its gate."""
    if span.gate_from is None:  # a checkpoint of format 1 held them back by a hash of the request
        before = rows.filter(pl.col("at").is_between(span.carried_from, span.start, "left"))["name"].unique()
        return pl.col("name").is_in([name for name in before if xxh3_64_intdigest(name.encode()) % 10 == 0])
    return from_boundary(span.gate_from)


def _finished(rows: pl.DataFrame, span: PeriodSpan, keep_earlier: bool) -> pl.DataFrame:
    """A row is at its ranking, and no later than the first of its request's events, so it sees none of them."""
    at, first = pl.col("at"), pl.min_horizontal("first_at", "clicked_at").min().over("name", "viewer", "match")
    rows = rows.with_columns(time=pl.min_horizontal("ranked", first))
    carried = (at >= span.carried_from) & _in_gate(rows, span)
    rows = rows.with_columns(
        part=pl.when(at >= span.start).then(NEW).when(carried).then(CARRIED).otherwise(EARLIER),
    ).filter(at < span.end, (pl.col("part") != EARLIER) | keep_earlier)
    return (
        rows.select(
            "part",
            "item",
            "time",
            "inline",
            *["position"] * bool(not keep_earlier and rows["position"].count()),
            pl.selectors.starts_with("label."),
            pl.col("amount").fill_null(0),
            user="viewer",
            request="name",
            page="match",
            now=pl.when(pl.col("ranked").is_null())
            .then(pl.min_horizontal("sent", "time"))
            .otherwise(pl.coalesce("moment", "time")),
            label=pl.col("clicked_at").is_not_null().cast(pl.Int8),
        )
        .with_row_index("row")
        .cast({"row": pl.Int64})
    )
