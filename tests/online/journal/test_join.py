import msgspec
import polars as pl
import pytest

from rankd.clock import HOUR, MINUTE
from rankd.store.journal import JournalEntry
from rankd_training.online.journal.files import COLUMNS
from rankd_training.online.journal.join import NEW, AuxiliaryLabel, PeriodSpan, join


def ranking(minute, request="r", user="u", **more):
    return JournalEntry("ranking", int(minute * MINUTE), user, request, data=f"inline {minute}", **more)


def event(kind, minute, items, request="r", user="u", **more):
    return JournalEntry("event", int(minute * MINUTE), user, request, kind, list(items), **more)


def joined(*entries, hour=0):
    frame = pl.DataFrame(list(map(msgspec.structs.asdict, entries)), COLUMNS).sort("at", maintain_order=True)
    span = PeriodSpan(hour * HOUR, hour * HOUR, (hour + 1) * HOUR, 10 * MINUTE)
    return join(frame.filter(kind="event"), frame.filter(kind="ranking"), span)


def labels(result):
    return result.rows.select("item", "label", pl.col("time") / MINUTE).rows()


def test_a_row_takes_place_at_its_ranking_and_keeps_its_position():
    result = joined(ranking(1), event("impression", 2, "ab", positions=[4, 0]), event("click", 3, "b"), ranking(4))
    assert result.rows.select("item", "label", "position", "inline").rows() == [
        ("a", 0, 4, "inline 1"),
        ("b", 1, 0, "inline 1"),
    ]
    assert result.outcomes == {"impression_joined": 2, "click_joined": 1}


@pytest.mark.parametrize(
    ("click", "label", "outcome"),
    [
        (event("click", 15, "a"), 1, "joined"),
        (event("click", 15.01, "a"), 0, "late"),
        (event("click", 4, "a"), 1, "early"),
        (event("click", 6, "a", "other"), 1, "joined"),
        (event("click", 6, "a", "other", "someone"), 0, "unmatched"),
        (event("click", 19, "a", timestamp=15 * MINUTE), 1, "joined"),
        (event("click", 6, "b"), 0, "unmatched"),
        (event("click", 6, "a", user=None), 1, "joined"),
        (event("click", 6, "a", None), 1, "joined"),
        (event("click", 4.5, "a", None), 1, "early"),
        (event("click", 2, "a", None), 0, "unmatched"),
        (event("click", 6, "a", None, "someone"), 0, "unmatched"),
        (event("click", 6, "a", None, None), 0, "unmatched"),
    ],
)
def test_each_click_has_a_counted_outcome(click, label, outcome):
    result = joined(ranking(3), event("impression", 5, "a"), click)
    assert (labels(result), result.outcomes) == ([("a", label, 3)], {"impression_joined": 1, f"click_{outcome}": 1})


def test_a_click_without_a_request_goes_to_the_users_last_impression_by_the_senders_time():
    shown = [event("impression", minute, "a", f"r{minute}") for minute in (1, 3, 5)]
    result = joined(*shown, event("click", 8, "a", None, timestamp=4 * MINUTE))
    assert labels(result) == [("a", 0, 1), ("a", 1, 3), ("a", 0, 5)]


def test_a_row_without_a_ranking_does_not_see_its_own_early_click():
    result = joined(event("click", 1, "a"), event("impression", 2, "ab"))
    assert labels(result) == [("a", 1, 1), ("b", 0, 1)]
    assert result.outcomes == {"impression_without_ranking": 2, "click_early": 1}


def test_an_item_shown_twice_in_a_request_is_one_row():
    result = joined(ranking(0), event("impression", 1, "ab"), event("impression", 2, "bc"), event("click", 3, "b"))
    assert labels(result) == [("a", 0, 0), ("b", 1, 0), ("c", 0, 0)]
    assert result.outcomes["impression_repeated"] == 1


def test_users_who_share_a_request_id_keep_their_own_rows():
    result = joined(
        ranking(1), ranking(2, user="v"), *(event("impression", 3, "a", user=u) for u in "uv"), event("click", 4, "a")
    )
    assert result.rows.select("user", "label", "inline").rows() == [("u", 1, "inline 1"), ("v", 0, "inline 2")]


def test_a_click_after_signing_in_labels_what_was_shown_before():
    shown, click = event("impression", 1, "a", user="cookie"), event("click", 3, "a", None)
    assert labels(joined(shown, event("identify", 2, "", None, data="cookie"), click)) == [("a", 1, 1)]
    assert labels(joined(shown, click)) == [("a", 0, 1)]


def test_each_impression_is_in_one_period_with_the_clicks_of_the_next():
    entries = ranking(58), event("impression", 59, "a"), event("impression", 60, "b"), event("click", 65, "a")
    assert [labels(joined(*entries, hour=hour)) for hour in (0, 1)] == [[("a", 1, 58)], [("b", 0, 58)]]


def test_clicks_alone_become_rows_unless_they_are_stragglers():
    clicks = [event("click", 50 + k, "a", f"r{k}") for k in range(30)]
    result = joined(*clicks, hour=1)
    assert result.only_clicks
    assert len(result.rows.filter(part=NEW, label=1)) == 20
    assert joined(*clicks[:3]).outcomes == {"click_unmatched": 3}
    assert joined(*clicks, event("impression", 61, "ab", "test"), hour=1).only_clicks


def test_a_batched_impression_without_a_request_takes_the_ranking_before_it_was_shown():
    shown = event("impression", 5, "a", None, timestamp=MINUTE + 1)
    result = joined(ranking(1), event("click", 2, "a", None), ranking(3, "article page"), shown)
    assert (labels(result), result.rows["inline"][0]) == ([("a", 1, 1)], "inline 1")


def test_a_further_label_has_its_own_window_and_a_regression_sums_its_values():
    entries = [event("impression", 1, "abc"), event("buy", 100, "a"), event("buy", 200, "b")]
    entries += [event("spend", minute, "c", None, value=2.5) for minute in (2, 3, 30)]
    frame = pl.DataFrame(list(map(msgspec.structs.asdict, entries)), COLUMNS).sort("at")
    further = [AuxiliaryLabel("buy", 2 * HOUR, False), AuxiliaryLabel("spend", 5 * MINUTE, True)]
    result = join(frame, frame.clear(), PeriodSpan(0, 0, HOUR, 10 * MINUTE), further)
    assert result.rows.select("label.buy", "label.spend").rows() == [(1, 0), (0, 0), (0, 5)]
    assert [result.outcomes[name] for name in ("buy_joined", "buy_late", "spend_joined", "spend_late")] == [1, 1, 2, 1]
