"""Events as rows: each shown item with the ranking that it came from, and whether it was clicked."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from rankd_training.data.samples import is_held
from rankd_training.data.shapes import OVERTAKING

NEW, CARRIED, EARLIER = range(3)  # a row's part
_FEWEST_LONE_CLICKS = 20  # fewer are stragglers, not a backend that sends no impressions
_COUNTS = pl.col("outcome").is_in(["joined", "early"])
_AMOUNT = pl.col("value").fill_null(1).clip(-1e15, 1e15)  # its square must fit a float32


class Span(NamedTuple):
    """A period holds the items whose impression arrived from `start` until before `end`."""

    carried_from: int  # the start of the period before, whose gate rows are learned with this one
    start: int
    end: int
    window: int
    gate_from: tuple[int, str] | None = None  # the time and the request where those gate rows begin


class Label(NamedTuple):
    """A further one."""

    name: str
    window: int
    regression: bool


Labels = Sequence[Label]


class Joined(NamedTuple):
    rows: pl.DataFrame  # as `Facts.rows`, with `inline`: the ranking's data
    only_clicks: bool
    outcomes: Counter[str]  # of the items in the period's events


def join(events: pl.DataFrame, rankings: pl.DataFrame, span: Span, labels: Labels = ()) -> Joined:
    """Both frames are entries in the order of arrival, from well before the span until its last window has closed."""
    aliases = dict(events.filter(type="identify").select("data", "user").iter_rows())
    events = events.filter(pl.col("type") != "identify").with_columns(
        person=pl.col("user").replace(aliases), sent=pl.min_horizontal("timestamp", "at")
    )
    events = _with_rankings(events, rankings)
    shown, clicks = (_items(events.filter(type=kind)) for kind in ("impression", "click"))
    in_period = pl.col("at").is_between(span.start, span.end, "left")
    others = events.filter(in_period, ~pl.col("type").is_in(["impression", "click", *(label.name for label in labels)]))
    outcomes = Counter(other_label=int(others["items"].list.len().sum()))
    timely = pl.col("at") < span.end + span.window
    only_clicks = len(clicks.filter(timely)) >= max(_FEWEST_LONE_CLICKS, 2 * len(shown.filter(timely)))
    kind, rows = ("click", clicks) if only_clicks else ("impression", shown)
    first = pl.struct("name", "viewer", "item").is_first_distinct()
    outcome = pl.when(~first).then(pl.lit("repeated")).when(pl.col("ranked").is_null()).then(pl.lit("without_ranking"))
    outcomes.update(_count(rows.with_columns(outcome=outcome.otherwise(pl.lit("joined"))).filter(in_period), kind))
    rows = rows.filter(first).with_row_index("row").with_columns(first_at="at")
    if only_clicks:
        rows = rows.with_columns(clicked_at="at", amount=_AMOUNT)
        outcomes["impression_stray"] = len(shown.filter(in_period))
    else:
        clicks = _with_rows(clicks, rows, span.window)
        outcomes.update(_count(clicks.filter(in_period), "click"))
        found = clicks.filter(_COUNTS).group_by("row").agg(clicked_at=pl.min("at"), amount=_AMOUNT.sum())
        rows = rows.join(found, "row", "left", maintain_order="left")
    for name, window, regression in labels:
        matched = _with_rows(_items(events.filter(type=name)), rows, window)
        outcomes.update(
            _count(
                matched.filter(pl.col("shown").fill_null(pl.col("at")).is_between(span.start, span.end, "left")), name
            )
        )
        value = (_AMOUNT.sum() if regression else pl.lit(1.0)).alias(column := f"label.{name}")
        found = matched.filter(_COUNTS).group_by("row").agg(value, done_at=pl.min("at"))
        rows = rows.join(found, "row", "left", maintain_order="left")
        rows = rows.with_columns(pl.col(column).fill_null(0), first_at=pl.min_horizontal("first_at", "done_at"))
        rows = rows.drop("done_at")
    return Joined(_finished(rows, span, only_clicks), only_clicks, +outcomes)


def _asof(left: pl.DataFrame, right: pl.DataFrame, on: str, by: list[str], strategy: str) -> pl.Series:
    """For each left row, the `match` of the right row with the same keys that is nearest in that direction."""
    probes = left.select(on, *by).with_row_index("place").sort(on, maintain_order=True)
    known = right.select(on, *by, "match").drop_nulls(by).sort(on, maintain_order=True)
    found = probes.join_asof(known, on=on, by=by, strategy=strategy, check_sortedness=False)  # type: ignore[arg-type]
    return found.sort("place")["match"]


def _with_rankings(events: pl.DataFrame, rankings: pl.DataFrame) -> pl.DataFrame:
    """The last one before each event with its request id, and the same user if possible; without an id, its user's."""
    rankings = rankings.with_row_index("match").with_columns(sent="at")
    keys = ("at", ["request", "user"]), ("at", ["request"]), ("sent", ["user"])
    tries = [_asof(events, rankings, on, by, "backward") for on, by in keys]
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


def _with_rows(clicks: pl.DataFrame, rows: pl.DataFrame, window: int) -> pl.DataFrame:
    """Each click's row and outcome."""
    rows = rows.with_columns(match="row", request="name")
    own, anyones = (_asof(clicks, rows, "at", ["request", "item", *by], "nearest") for by in (["person"], []))
    last, following = (_asof(clicks, rows, "sent", ["person", "item"], way) for way in ("backward", "forward"))
    ahead = rows.select("sent", "ranked").select(pl.all().gather(following))
    overtook = (ahead["sent"] - clicks["sent"] <= OVERTAKING) & (ahead["ranked"] <= clicks["at"]).fill_null(True)
    unnamed = pl.coalesce(pl.when(overtook & (ahead["ranked"].is_not_null() | last.is_null())).then(following), last)
    row = pl.when(pl.col("request").is_null()).then(unnamed).otherwise(own.fill_null(anyones))
    clicks = clicks.select("at", "value", row=row).join(
        rows.select("row", shown="at"), "row", "left", maintain_order="left"
    )
    wait, outcome = pl.col("at") - pl.col("shown"), pl.lit("joined")
    for name, case in {"early": wait < 0, "late": wait > window, "unmatched": wait.is_null()}.items():
        outcome = pl.when(case).then(pl.lit(name)).otherwise(outcome)
    return clicks.with_columns(outcome=outcome)


def _count(items: pl.DataFrame, kind: str) -> dict[str, int]:
    return {f"{kind}_{outcome}": count for outcome, count in items["outcome"].value_counts().iter_rows()}


def _in_gate(rows: pl.DataFrame, span: Span) -> pl.Expr:
    """Which rows of the period before were held back for its gate."""
    if span.gate_from is None:  # a checkpoint of format 1 held them back by a hash of the request
        before = rows.filter(pl.col("at").is_between(span.carried_from, span.start, "left"))["name"].unique()
        return pl.col("name").is_in([name for name in before if is_held(name)])
    time, request = span.gate_from
    return (pl.col("time") > time) | ((pl.col("time") == time) & (pl.col("name") >= pl.lit(request)))


def _finished(rows: pl.DataFrame, span: Span, keep_earlier: bool) -> pl.DataFrame:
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
