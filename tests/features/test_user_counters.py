"""The user's own counters, against worked examples."""

import numpy as np
import pytest

from rankd.clock import DAY, HOUR, MINUTE
from rankd.features.schema import MAX_IMPRESSIONS, Field, Schema
from rankd.features.user_counters import ITEM_INPUT, USER_INPUT, Items, UserEvents, input_widths, user_counter_inputs

NOW = 1000 * DAY
SCHEMA = Schema(
    fields=(Field(name="topics", side="item", type="tags"),),
    user_counters=("impression", "click"),
    affinity_fields=("topics",),
    click_rate=0.1,
)
UNKNOWN, SPORT, ART, FOOD = 1, 10, 11, 12  # embedding rows
TOPICS = {1: [SPORT, ART], 2: [ART, 0], 3: [UNKNOWN, 0], 4: [FOOD, SPORT], 5: [UNKNOWN, 0]}


def items(ids):
    return Items(np.array([ids], int), [np.array([TOPICS[id] for id in ids], np.int32).reshape(1, -1, 2)])


def inputs(shown, clicked, candidates, padding=0):
    """`shown` and `clicked` are pairs of an item and its age, newest first."""
    entries = [*shown, *[(1, 0)] * padding, *clicked]
    mask = np.array([[True] * len(shown) + [False] * padding + [True] * len(clicked)], bool)
    times = np.array([[NOW - age for _, age in entries]], np.int64)
    events = UserEvents(items([id for id, _ in entries]), times, mask, [len(shown) + padding, len(clicked)])
    found = user_counter_inputs(SCHEMA, events, items(candidates), NOW)
    assert (found[USER_INPUT].shape[2], found[ITEM_INPUT].shape[2]) == input_widths(SCHEMA)
    assert found[USER_INPUT].dtype == found[ITEM_INPUT].dtype == np.float32
    return found[USER_INPUT][0, 0], found[ITEM_INPUT][0]


def recency(minutes):
    return 1 - np.log(1 + minutes) / np.log(1 + 30 * 24 * 60)


@pytest.mark.parametrize("padding", [0, 3])
def test_a_user_without_events_is_all_zeros(padding):
    user, candidates = inputs([], [], [1, 2], padding)
    assert not user.any() and not candidates.any()


@pytest.mark.parametrize("padding", [0, 3])
def test_a_worked_example(padding):
    user, (first, fourth, fifth) = inputs([(1, HOUR), (3, HOUR), (1, 2 * HOUR)], [(1, 2 * HOUR)], [1, 4, 5], padding)
    assert np.expm1(3 * user[2:4]) == pytest.approx([0.5 + 0.5 + 0.25, 0.25])  # with a half-life of an hour
    assert user[6:8] == pytest.approx([recency(60), recency(120)])
    assert np.expm1(3 * user[8:10]) == pytest.approx([3, 1])
    assert np.exp(user[-1]) == pytest.approx((1 + 1) / (3 * 0.1 + 1))

    assert np.expm1(first[:4]) == pytest.approx([2, 1, 0.5 + 0.25, 0.25])
    assert first[4:6] == pytest.approx([recency(60), recency(120)])
    own_rate = (1 + 1) / (3 + 10)
    for shares_a_tag in (first, fourth):
        assert np.expm1(3 * shares_a_tag[6]) == pytest.approx(2)
        assert np.exp(shares_a_tag[7]) == pytest.approx((1 + 1) / (2 * own_rate + 1))
    assert not fourth[:6].any()
    assert not fifth.any()  # Two unknown values are not the same value.


def test_a_rate_leaves_out_the_clicks_from_before_the_oldest_impression_that_is_kept():
    shown = [(2, k * MINUTE) for k in range(MAX_IMPRESSIONS)]
    user, (clicked_long_ago,) = inputs(shown, [(2, MINUTE), (4, DAY)], [4])
    assert np.expm1(3 * user[8:10]) == pytest.approx([MAX_IMPRESSIONS, 1], rel=1e-5)
    assert np.expm1(clicked_long_ago[1]) == pytest.approx(1)


def test_clicks_without_the_impressions_of_their_time_do_not_make_a_rate():
    user, (candidate,) = inputs([(2, 8 * DAY)], [(2, 8 * DAY), (1, 9 * DAY)], [2])
    assert not user[8:].any() and not candidate[6:].any()
    assert np.expm1(candidate[:2]) == pytest.approx([0, 1])  # Only the impression is too old to be read.
