"""Deduplication, the bounds on what events make a store keep, and clocks that were ahead."""

import asyncio

import pytest
from xxhash import xxh3_64_digest, xxh3_128_hexdigest

from rankd.clock import DAY, HOUR, MINUTE
from rankd.features import counters
from rankd.ingest import frequency_cap
from rankd.ingest.event_writer import write_events
from rankd.ingest.messages import ValidEvent
from rankd.store.backend import CompareAndSwap
from rankd.store.event_type_config import announce_types, unread_event_types
from rankd.store.event_types import EventTypes
from rankd.store.journal import USER_STREAMS, JournalEntry, decode_lines, stream_of
from rankd.store.online_counters import OnlineCounters
from tests.loops import START, Clock, on, user_of


def event(type, item="a", user="u", request=None, at=START, **more):
    return ValidEvent(JournalEntry("event", at, user, request, type, [item], **more))


def test_events_of_one_request_differ_by_timestamp_or_value_and_a_retry_counts_once(new_store):
    events = [event("watch", request="r", timestamp=START - k, value=30.0) for k in range(4)]
    events += [event("watch", request="r", value=value) for value in (1.0, 2.0)]
    events += [event("impression", request="r", timestamp=START - k) for k in range(2)]

    async def work(store):
        added = [await write_events(store, part) for part in (events[4:5], events[:2], events, events)]
        stored = decode_lines((await store.read(USER_STREAMS, None, 10**6)).lines)
        return [count.stored for count in added], sum(entry.value or 0 for entry in stored)

    assert on(new_store(), work) == ([1, 2, 4, 0], 123)


def test_a_retry_of_an_event_that_the_first_release_stored_counts_once(new_store):
    async def work(store):
        key = xxh3_128_hexdigest(b"watch\0u\0rr")
        await store.backend.swap("seen", [CompareAndSwap(key, stream_of("u"), None, xxh3_64_digest(b"a"), ttl_ms=DAY)])
        return await write_events(
            store, [event("watch", item, request="r", timestamp=START, value=3.0) for item in "ab"]
        )

    assert on(new_store(), work) == (1, 1, 0)


def test_unread_types_give_a_user_a_bounded_number_of_histories_and_take_none_from_others(new_store):
    async def work(store):
        await announce_types(store, EventTypes(), ["buy"])
        for batch in range(3):
            await write_events(store, [event(f"junk{batch}_{k}", user=f"bot{batch // 2}") for k in range(700)])
        await write_events(store, [ValidEvent(JournalEntry("event", START, "bot0", type="identify", data="bot1"))])
        await write_events(store, [event("buy", user="bot0"), event("like"), event("like", "b")])
        await OnlineCounters(store).catch_up()
        found = [{click.type for click in await store.backend.read_history(user)} for user in ("bot0", "u")]
        return *found, await unread_event_types(store)

    bots, others, unread = on(new_store(), work, Clock())
    assert (len(bots), "buy" in bots, others) == (33, True, {"like"})
    assert len(unread) <= 32
    assert next(iter(unread.items())) == ("like", 2)


def test_a_type_is_unread_until_the_config_reads_it_or_it_stops_coming(new_store):
    async def work(store):
        await write_events(store, [event(type, item) for type in ("clicked", "view", "click", "buy") for item in "ab"])
        found = [await unread_event_types(store)]
        await OnlineCounters(store).catch_up()
        await announce_types(store, EventTypes(impression="view", click="clicked"), ["buy"])
        found.append(await unread_event_types(store))
        store.clock.now += 2 * DAY
        return [*found, await unread_event_types(store)]

    assert on(new_store(), work, Clock()) == [{"clicked": 2, "view": 2, "buy": 2}, {"click": 2}, {}]


@pytest.mark.parametrize(
    ("sent", "types"),
    [
        ([("click", None), ("purchase", None)], EventTypes(click="purchase")),
        ([("click", 1.0), ("click", 5.0)], EventTypes(threshold=4)),
    ],
)
@pytest.mark.parametrize("between", [0, 1000])
def test_an_event_that_stops_being_a_click_leaves_the_real_click_of_its_request_in_the_history(
    new_store, sent, types, between
):
    async def work(store):
        first, second = (event(type, request="r", value=value) for type, value in sent)
        for events in [first], [event("impression", request=str(k)) for k in range(between)], [second]:
            await write_events(store, events)
        await announce_types(store, types, [])
        return (await user_of(store, "u", 9))[1]

    assert on(new_store(), work, Clock()) == ["a"]


@pytest.mark.parametrize("counted", [True, False])
def test_a_user_keeps_their_last_impressions_unless_the_config_does_not_count_them(new_store, counted):
    async def work(store):
        await announce_types(store, EventTypes(), [], impression_histories=counted)
        for k in range(3):
            shown = [f"{k}-{j:02}" for j in range(70)]
            await write_events(store, [ValidEvent(JournalEntry("event", START + k, "u", f"r{k}", "impression", shown))])
        return (await store.read_user("u", {"impression": 500})).histories["impression"]

    newest = [f"2-{j:02}" for j in range(69, -1, -1)] + [f"1-{j:02}" for j in range(69, 19, -1)]
    assert on(new_store(), work, Clock()) == newest * counted


def test_a_large_batch_reaches_the_store_in_bounded_steps_between_which_others_run(new_store):
    async def work(store):
        swap, steps, turns = store.backend.swap, [], []

        async def noting(space, swaps, feed=b""):
            if space == "seen":
                steps.append(sum(len(entry.items) for own in swaps for entry in decode_lines(own.lines)))
                asyncio.get_running_loop().call_soon(turns.append, len(steps))
            return await swap(space, swaps, feed)

        store.backend.swap = noting
        items = list(map(str, range(1000)))
        await write_events(
            store, [ValidEvent(JournalEntry("event", START, "u", f"r{k}", "click", items)) for k in range(20)]
        )
        return steps, turns

    assert on(new_store(), work) == ([5000] * 4, [1, 2, 3, 4])


def test_the_frequency_cap_stays_small_and_keeps_hold_of_a_busy_user(monkeypatch):
    monkeypatch.setattr(frequency_cap, "_GENERATION_SIZE", 100)
    cap, counted = frequency_cap.FrequencyCap(), 0
    for k in range(3000):
        cap.uncounted(event("click", user=f"u{k}").entry, "click", k)
        cap.uncounted(event("click", f"item{k}", "bot").entry, "click", k)
        counted += not cap.uncounted(event("click", user="bot").entry, "click", k)
    assert counted == 5
    assert sum(len(items) for table in (cap._young, cap._old) for items in table.values()) < 300


@pytest.mark.parametrize("ahead", [DAY, 365 * DAY])
@pytest.mark.parametrize("counted_meanwhile", [True, False])
def test_counters_and_histories_heal_when_the_clock_does(new_store, ahead, counted_meanwhile):
    async def work(store):
        clock, counting = store.clock, OnlineCounters(store)
        clock.now = START + ahead
        await write_events(
            store, [event(type, item, at=clock.now) for type, item in (("impression", "a"), ("click", "b"))]
        )
        if counted_meanwhile:
            await counting.catch_up()
        clock.now = START + MINUTE
        await write_events(store, [event("click", "a", at=clock.now)])
        await counting.catch_up()
        found = counters.as_of(await counting.read(counters.item_counters("ab")), clock.now + HOUR)
        return (await user_of(store, "u", 9))[1], found

    history, found = on(new_store(), work, Clock())
    assert history == ["a", "b"]
    assert found[0].tolist() == [60, 60]
    assert found[counters.CLICKED][1].tolist() == pytest.approx([0.5, 0.5])


def test_a_clock_that_is_behind_the_steady_traffic_changes_no_dates(tmp_path):
    async def work(store):
        times = list(range(START, START + 2 * DAY, 30 * MINUTE))
        await write_events(store, [event("click", str(at), at=at) for at in times])
        await OnlineCounters(store).catch_up()
        (state,) = await OnlineCounters(store).read(counters.item_counters([str(times[-1])]))
        return times, sorted(click.timestamp for click in await store.backend.read_history("u")), state[0]

    times, in_history, in_counter = on(str(tmp_path / "store.sqlite"), work, Clock(START + DAY))
    assert (in_history, in_counter) == (times, times[-1])
