"""Attribution in the journal: a period's events become rows, each a shown item with its ranking and its labels.

The rule for which impression a click labels is `attribute` in samples/attribution.py, which data files use too. This
module finds the events that the rule is applied to. An impression belongs to the period in which it arrived, but the
label window is measured between the senders' times. So a click can be late in two ways:

- It is dated more than the window after its impression. It labels nothing, and counts as `click_late`. A click without
  a `timestamp` is dated by its arrival, so that is what becomes of such a click when it is delayed.
- It is dated inside the window, but arrives after the period's last window has closed. It still labels its row if it
  has been drained by the time the period is read, and is less than `ALLOWED_LATENESS` late: see `_late_events`. The
  loop does not wait for it, and a row that has been learned as a negative is not corrected.

Either way the click reaches its user's history and its item's counters, and its outcome is counted in the period in
which it arrived.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl
from xxhash import xxh3_64_intdigest

from rankd.clock import DAY
from rankd.features.schema import CLICK, IMPRESSION
from rankd.store.event_types import IDENTIFY, EventTypes
from rankd_training.config import Config
from rankd_training.online.journal.clicks_only import Feedback, cap_floods, clicks_are_rows
from rankd_training.online.journal.files import JournalFiles
from rankd_training.samples.attribution import (
    AMOUNT,
    asof_match,
    attribute,
    event_role,
    is_first_impression,
    labels_by_row,
)
from rankd_training.samples.requests import at_or_after

ALLOWED_LATENESS = DAY  # an event that is dated inside its window may arrive this long after the period's windows close

# The values of a row's `part`.
NEW = 0  # The row belongs to this period.
CARRIED = 1  # It was held back for the gate of the period before, and is learned with this one.
EARLIER = 2  # It is older. Such rows are kept only where clicks are the rows, for drawing negatives.

_SENT = pl.min_horizontal("timestamp", "at")  # the sender's time, which cannot be later than the arrival
_EVENT_COLUMNS = "at", "user", "person", "request", "type", "items", "positions", "timestamp", "sent", "value"


class PeriodSpan(NamedTuple):
    """The times of a period. It holds the items whose impression arrived from `start` until before `end`."""

    carried_from: int  # the start of the period before, whose gate rows are learned with this one
    start: int
    end: int
    window: int  # the main label's attribution window
    gate_from: tuple[int, str] | None = None  # the time and the request at which those gate rows begin


class AuxiliaryLabel(NamedTuple):
    """A label besides the main one, with its own attribution window."""

    name: str
    window: int
    regression: bool


class JoinedEvents(NamedTuple):
    """A period's labelled rows, and what became of its events."""

    rows: pl.DataFrame  # as `SampleSource.rows`, and `inline`, the JSON of the row's `RankingLog`
    only_clicks: bool  # the rows are clicks, and need drawn negatives
    outcomes: Counter[str]  # how many of the events' items had each outcome, such as `click_late`


def join_period(
    files: JournalFiles,
    events: pl.DataFrame,
    start: int,
    span: PeriodSpan,
    config: Config | None,
    labels: Sequence[AuxiliaryLabel] = (),
    feedback: Feedback = "unknown",
) -> JoinedEvents:
    """Look up a period's rankings and late events in the files, and `join` them with its events.

    `events` are all that arrived from `start`, well before the period, until its last main window closed.
    """
    types = config.event_types() if config else EventTypes()
    rankings = _rankings_of(files, events, start, span.end + span.window)
    events = pl.concat([events, _late_events(files, span, labels, types)], how="diagonal")
    joined = join(_with_configured_roles(events, types), rankings, span, labels, feedback)
    if config and config.heads[0].regression and not joined.only_clicks:
        # As in data files, a row counts as clicked if its value is over 0.
        return joined._replace(rows=joined.rows.with_columns(label=(pl.col("amount") > 0).cast(pl.Int8)))
    return joined


def _late_events(
    files: JournalFiles, span: PeriodSpan, labels: Sequence[AuxiliaryLabel], types: EventTypes
) -> pl.DataFrame:
    """Read the events that arrived after the period's last main window closed, and may still label one of its rows.

    They are the clicks that are dated before it closed, and the auxiliary labels' events that are dated before the last
    of all windows closed. The search ends `ALLOWED_LATENESS` after that. `attribute` then holds each to its own window.
    """
    main_closed = span.end + span.window
    all_closed = max([main_closed, *(span.end + label.window for label in labels)])
    names = [label.name for label in labels]
    label_types = names + [type for type, name in types.labels.items() if name in names]
    later = files.scan(main_closed, all_closed + ALLOWED_LATENESS).drop("scores")
    later = later.filter(pl.col("kind") == "event", _SENT.lt(all_closed))
    is_delayed_click = pl.col("type").is_in([CLICK, types.click]) & _SENT.lt(main_closed)
    found = later.filter(pl.col("type").is_in(label_types) | is_delayed_click).collect()
    if not len(found):
        return found
    # An event may belong to its user's later impression of the item, and must then leave the period's rows alone.
    same_users = pl.col("user").is_in(found["user"].drop_nulls().unique().implode())
    impressions = later.filter(same_users, pl.col("type").is_in([IMPRESSION, IDENTIFY, types.impression]))
    return pl.concat([impressions.collect(), found]).sort("at", maintain_order=True)


def _rankings_of(files: JournalFiles, events: pl.DataFrame, start: int, end: int) -> pl.DataFrame:
    """Read the rankings that the events may come from: by request id, or by user for an event that has none."""
    requests = events["request"].drop_nulls().unique().implode()
    users = events.filter(pl.col("request").is_null())["user"].drop_nulls().unique().implode()
    entries = files.scan(start, end).select("kind", "at", "user", "request", "timestamp", "data")
    rankings = entries.filter(pl.col("request").is_in(requests) | pl.col("user").is_in(users), kind="ranking")
    return rankings.collect().sort("at", maintain_order=True)


def _with_configured_roles(events: pl.DataFrame, types: EventTypes) -> pl.DataFrame:
    """Give each event its role as its type.

    A drain does that too, but events that were drained before the config named their types still have the backend's
    words. Among those, `impression` and `click` are the backend's words as well, and may mean something else.
    """
    at = pl.col("at")
    custom = events.filter(pl.col("type").is_in(list(types.own)))
    if not len(custom):
        return events.with_columns(type=event_role(types))
    seen = types.with_types_in_use(set(custom["type"].unique()))
    as_sent = at <= custom["at"].max()
    if types.impression != IMPRESSION:  # The backend's words go on until an impression is stored under its role.
        as_sent = (at < at.filter(~as_sent, pl.col("type") == IMPRESSION).min()).fill_null(True)
    return events.with_columns(type=pl.when(as_sent).then(event_role(seen)).otherwise(event_role(types)))


def join(
    events: pl.DataFrame,
    rankings: pl.DataFrame,
    span: PeriodSpan,
    labels: Sequence[AuxiliaryLabel] = (),
    feedback: Feedback = "unknown",
) -> JoinedEvents:
    """Make a row of each shown item, and label the rows with the clicks and the auxiliary labels' events.

    Both frames hold entries in the order of arrival, from well before the period until its last window has closed.
    """
    events = _with_rankings(_with_persons(events), rankings)
    impressions = _one_row_per_item(events.filter(type=IMPRESSION))
    clicks = _one_row_per_item(events.filter(type=CLICK))
    in_period = pl.col("at").is_between(span.start, span.end, "left")
    others = events.filter(in_period, ~pl.col("type").is_in([IMPRESSION, CLICK, *(label.name for label in labels)]))
    outcomes = Counter(other_label=int(others["items"].list.len().sum()))

    on_time = pl.col("at") < span.end + span.window
    only_clicks = clicks_are_rows(feedback, impressions.filter(on_time), clicks.filter(on_time))
    rows = cap_floods(_with_row_outcomes(clicks)) if only_clicks else _with_row_outcomes(impressions)
    outcomes.update(_count_outcomes(rows.filter(in_period), CLICK if only_clicks else IMPRESSION))
    rows = rows.filter(~pl.col("outcome").is_in(["repeated", "capped"])).with_columns(first_at="at")

    if only_clicks:
        rows = rows.with_columns(clicked_at="at", amount=AMOUNT)
        outcomes["impression_stray"] = len(impressions.filter(in_period))
    else:
        clicks = attribute(clicks, rows, span.window)
        outcomes.update(_count_outcomes(clicks.filter(in_period), CLICK))
        found = labels_by_row(clicks, len(rows), "at")
        rows = rows.with_columns(clicked_at=found["first"], amount=found["amount"])

    for name, window, regression in labels:
        attributed = attribute(_one_row_per_item(events.filter(type=name)), rows, window)
        # Such an event is counted in its impression's period, or if it has no impression, in its own.
        shown_at = rows["at"].gather(attributed["row"]).fill_null(attributed["at"])
        outcomes.update(_count_outcomes(attributed.filter(shown_at.is_between(span.start, span.end, "left")), name))
        found = labels_by_row(attributed, len(rows), "at")
        value = found["amount"].fill_null(0) if regression else found["first"].is_not_null().cast(pl.Float64)
        rows = rows.with_columns(value.alias(f"label.{name}"), first_at=pl.min_horizontal("first_at", found["first"]))
    return JoinedEvents(_as_sample_rows(rows, span, only_clicks), only_clicks, +outcomes)


def _with_persons(events: pl.DataFrame) -> pl.DataFrame:
    """Add `sent`, and `person`: the user, or for an anonymous id, the user whom an `identify` event has tied it to."""
    users_by_alias = dict(events.filter(type=IDENTIFY).select("data", "user").iter_rows())
    events = events.filter(pl.col("type") != IDENTIFY)
    return events.with_columns(person=pl.col("user").replace(users_by_alias), sent=_SENT).select(*_EVENT_COLUMNS)


def _with_rankings(events: pl.DataFrame, rankings: pl.DataFrame) -> pl.DataFrame:
    """Join each event to the last ranking before it that has its request id, and its user too if there is such a one.

    An event without a request id takes its user's last ranking. These columns are added:

    - `match` numbers the ranking, `ranked` and `ranking_timestamp` are its times, and `inline` is its data.
    - `viewer` is the user whom the list was ranked for, or without a ranking, the event's user.
    - `name` is the request's id, or a made-up one where neither the event nor a ranking gives it.
    """
    rankings = rankings.with_row_index("match").with_columns(sent="at")
    by_both = asof_match(events, rankings, "at", ["request", "user"], "backward")
    by_request = asof_match(events, rankings, "at", ["request"], "backward")
    by_user = asof_match(events, rankings, "sent", ["user"], "backward")
    match = pl.when(pl.col("request").is_null()).then(by_user).otherwise(by_both.fill_null(by_request))
    rankings = rankings.select(
        "match", ranked="at", ranking_user="user", ranking_id="request", ranking_timestamp="timestamp", inline="data"
    )
    events = events.with_columns(match=match).join(rankings, "match", "left", maintain_order="left")
    return events.with_columns(
        viewer=pl.when(pl.col("ranked").is_null()).then("user").otherwise("ranking_user"),
        name=pl.coalesce(
            "request",
            "ranking_id",
            pl.concat_str("user", "sent", separator=" "),
            pl.concat_str("at", pl.col("items").list.join(" ")),
        ),
    )


def _one_row_per_item(events: pl.DataFrame) -> pl.DataFrame:
    """Split each event into its items, each with its `position` if the event gave one."""
    count = pl.col("items").list.len()
    # The two lists must be equally long to be split together, so negative numbers stand in for missing positions.
    positions = pl.col("positions").fill_null(pl.int_ranges(-count.cast(pl.Int32), 0, dtype=pl.Int32))
    items = events.filter(count > 0).with_columns(positions).explode("items", "positions").rename({"items": "item"})
    return items.with_columns(position=pl.when(pl.col("positions") >= 0).then("positions"))


def _with_row_outcomes(items: pl.DataFrame) -> pl.DataFrame:
    """Mark each would-be row as `joined` to its ranking, `without_ranking`, or `repeated` within its request."""
    ranked = pl.when(pl.col("ranked").is_null()).then(pl.lit("without_ranking")).otherwise(pl.lit("joined"))
    outcome = pl.when(is_first_impression("viewer")).then(ranked).otherwise(pl.lit("repeated"))
    return items.with_columns(request="name").with_columns(outcome=outcome)


def _count_outcomes(items: pl.DataFrame, event_type: str) -> dict[str, int]:
    return {f"{event_type}_{outcome}": count for outcome, count in items["outcome"].value_counts().iter_rows()}


def _as_sample_rows(rows: pl.DataFrame, span: PeriodSpan, only_clicks: bool) -> pl.DataFrame:
    """Keep the rows that the period needs, with the columns of `SampleSource.rows`.

    A row's `time` is the moment of its point-in-time join. That is its ranking's arrival, but no later than the first
    event of its request, so that none of those events leaks into its features.
    """
    at = pl.col("at")
    first_event = pl.min_horizontal("first_at", "clicked_at").min().over("name", "viewer", "match")
    rows = rows.with_columns(time=pl.min_horizontal("ranked", first_event))
    carried = (at >= span.carried_from) & _held_back_for_gate(rows, span)
    rows = rows.with_columns(part=pl.when(at >= span.start).then(NEW).when(carried).then(CARRIED).otherwise(EARLIER))
    rows = rows.filter(at < span.end, (pl.col("part") != EARLIER) | only_clicks)
    has_positions = not only_clicks and rows["position"].count() > 0
    now = (
        pl.when(pl.col("ranked").is_null())
        .then(pl.min_horizontal("sent", "time"))
        .otherwise(pl.coalesce("ranking_timestamp", "time"))
    )
    rows = rows.select(
        "part",
        "item",
        "time",
        "inline",
        *(["position"] if has_positions else []),
        pl.selectors.starts_with("label."),
        pl.col("amount").fill_null(0),
        user="viewer",
        request="name",
        page="match",
        now=now,
        label=pl.col("clicked_at").is_not_null().cast(pl.Int8),
    )
    return rows.with_row_index("row").cast({"row": pl.Int64})


def _held_back_for_gate(rows: pl.DataFrame, span: PeriodSpan) -> pl.Expr:
    """Select the rows that the period before held back for its gate."""
    if span.gate_from is None:  # A checkpoint of format 1 held them back by a hash of the request.
        before = rows.filter(pl.col("at").is_between(span.carried_from, span.start, "left"))["name"].unique()
        return pl.col("name").is_in([name for name in before if xxh3_64_intdigest(name.encode()) % 10 == 0])
    return at_or_after(span.gate_from)
