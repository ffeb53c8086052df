"""One log gives one set of labels, as a file and through the store and the journal."""

from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from rankd.clock import DAY, HOUR, MINUTE
from rankd.features import counters
from rankd.ingest.event_writer import write_events
from rankd.ingest.messages import ValidEvent
from rankd.registry.traffic_split import read_tally
from rankd.registry.versions import ModelRegistry
from rankd.store.journal import RANKINGS, JournalEntry, RankingLog, encode_lines
from rankd.store.online_counters import OnlineCounters
from rankd.store.records import RecordWrite, encode
from rankd_training.config import Config
from rankd_training.online.announce import announce
from rankd_training.online.journal.click_rates import tally_clicks
from rankd_training.online.journal.drain import drain
from rankd_training.online.journal.files import JournalFiles
from rankd_training.online.journal.join import NEW, AuxiliaryLabel, PeriodSpan
from rankd_training.online.journal.reader import JournalReader
from rankd_training.samples.counters import BatchCounters
from rankd_training.samples.data_files import read_log
from rankd_training.samples.file_source import FileSource
from tests.loops import START, Clock, Shop, on, user_of

FEATURES = '[features.item]\nitem_id = "category"\n'
TYPED = f"""
[data]
events = "events.csv"
event_type = "action"
impression = "View"
click = "rate"
threshold = 4
label_window = "10m"

[labels.seconds]
column = "watch"
type = "regression"
window = "20m"
{FEATURES}"""
PLAIN = f'[data]\nlabel_window = "10m"\n{FEATURES}'
WINDOW, SECONDS = 10 * MINUTE, AuxiliaryLabel("seconds", 20 * MINUTE, True)


def config_of(folder, text):
    return Config(folder / "rankd.toml", text, models=False)


def event(type, minute, item="a", user="u", request=None, **more):
    return ValidEvent(JournalEntry("event", START + int(minute * MINUTE), user, request, type, [item], **more))


def journalled(folder, config, events, location=None, then=None):
    """The files after a trainer's first run."""
    files, clock = JournalFiles(folder / "journal"), Clock(max(e.entry.at for e in events) + HOUR)

    async def work(store):
        await write_events(store, events)
        if then:
            await then(store)
        await announce(store, config)
        await drain(store, files, config.counted())

    on(location or str(folder / "store.sqlite"), work, clock)
    return files


def first_hour(files, config, labels=(), drawn=None):
    source, outcomes = JournalReader(files, config).read_period(
        PeriodSpan(START, START, START + HOUR, WINDOW), labels, drawn
    )
    return source, source.rows.filter(part=NEW), outcomes


def totals(source, config):
    ids, _, states = BatchCounters(source, source.ids(), config.counted()).totals()
    return {id: state[[6, 11]].tolist() for id, state in zip(ids.tolist(), states, strict=True)}


logged = st.tuples(
    st.sampled_from([0, 0, 30, 240, 660]),  # seconds since the event before
    st.sampled_from(["view", "view", "rate", "watch", "click"]),
    st.sampled_from("uv"),
    st.sampled_from("ab"),
    st.sampled_from([None, None, "r1", "r2"]),
    st.sampled_from([None, 2, 5]),
    st.sampled_from([0, 0, 0, 3 * HOUR]),  # how late it arrives, unless it is an impression
)


@settings(max_examples=25, phases=[Phase.explicit, Phase.generate])
@given(st.lists(logged, min_size=3, max_size=16), st.booleans())
@example([(30, "watch", "u", "a", "r1", 30, 0)] * 8 + [(0, "rate", "u", "a", "r2", 5, 3 * HOUR)], False)
@example([(30, "view", "u", "a", None, None, 0)] * 8 + [(0, "click", "u", "a", None, None, 0)], True)
def test_a_log_gives_the_same_rows_as_a_file_and_over_the_store(new_store, tmp_path_factory, log, announced):
    folder, time, lines, events = tmp_path_factory.mktemp("log"), START, [], []
    for wait, type, user, item, request, value, late in [(0, "view", "u", "a", "r1", None, 0), *log]:
        time += wait * 1000
        lines.append((time, type, user, item, request, value))
        arrival = time + late * (type != "view") + len(lines)
        events.append(
            ValidEvent(JournalEntry("event", arrival, user, request, type, [item], time, value=value and float(value)))
        )
    names = ["timestamp", "action", "user_id", "item_id", "request_id", "value"]
    pl.DataFrame(lines, names, orient="row", infer_schema_length=None).write_csv(folder / "events.csv")
    config, location = config_of(folder, TYPED), new_store()
    from_file = read_log(config)
    expected = from_file.events.roles.select("user", "item", "label", "label.seconds").rows()

    on(location, lambda store: OnlineCounters(store).add_counted_fields(config.counted()), Clock())
    if announced:
        on(location, lambda store: announce(store, config), Clock())
    events.sort(key=lambda e: e.entry.at)
    files = journalled(folder, config, events, location, lambda store: OnlineCounters(store).catch_up())
    reader, found = JournalReader(files, config), []
    for start in range(START, START + 4 * HOUR, HOUR):
        source, _ = reader.read_period(PeriodSpan(start, start, start + HOUR, WINDOW), [SECONDS])
        found += source.rows.filter(part=NEW).select("user", "item", "label", "label.seconds").rows()
    assert found == expected

    everything, _ = JournalReader(files, config).read_period(PeriodSpan(START, START, START + DAY, WINDOW))
    in_files = totals(everything, config)
    online = on(location, lambda store: OnlineCounters(store).read(np.array(list(in_files), np.uint64)))
    assert online[:, [6, 11]].tolist() == list(in_files.values())
    if announced:  # until then a worker cannot know that a repeated view is a retry
        assert in_files == totals(FileSource(from_file), config)
    senders = {(request, user) for _, _, user, _, request, _ in lines if request}
    # A file gives a click to its row's user, who is another one where two users share a request.
    for user in "uv" * (len(senders) == len(dict(senders))):
        stored = on(location, lambda store, user=user: store.backend.read_history(user))
        own = from_file.clicks().filter(user=user, type="click")
        assert {click.item for click in stored if click.type == "click"} == set(own["item"])


def test_the_configs_names_make_the_labels_and_a_plain_click_is_then_none(tmp_path):
    config = config_of(tmp_path, TYPED)
    events = [event("view", 1, item, request="r") for item in "abcd"]
    events += [event("click", 2, "a"), event("rate", 3, "b", value=3), event("rate", 4, "c", value=4)]
    events += [event("watch", k, "d", request="r", value=30, timestamp=START + k * MINUTE) for k in (2, 3, 4)]
    events += [event("seconds", 5, "d", request="r", value=30)]
    _, rows, _ = first_hour(journalled(tmp_path, config, events), config, [SECONDS])
    assert rows.select("label", "label.seconds").rows() == [(0, 0), (0, 0), (1, 0), (0, 120)]


def test_a_backend_that_sends_the_usual_words_is_understood_whatever_the_config_says(tmp_path):
    config = config_of(tmp_path, TYPED)
    events = [event("impression", 1, item, request="r") for item in "ab"]
    events += [event("click", 2, "a"), event("seconds", 3, "b", value=7)]
    _, rows, _ = first_hour(journalled(tmp_path, config, events), config, [SECONDS])
    assert rows.select("label", "label.seconds").rows() == [(1, 0), (0, 7)]


def test_clicks_before_the_first_purchase_leave_the_history_and_the_counters(tmp_path, new_store):
    config = config_of(tmp_path, TYPED.replace('"View"', '"impression"').replace('"rate"', '"purchase"'))

    async def work(store):
        await announce(store, config)
        for sent in ([event("impression", 1, "a"), event("click", 2, "a")], [event("purchase", 3, "b")]):
            await write_events(store, sent)
            await OnlineCounters(store).catch_up()
        states = await OnlineCounters(store).read(counters.item_counters("ab"))
        return (await user_of(store, "u", 9))[1], states[:, [6, 11]].tolist()

    assert on(new_store(), work, Clock(START + HOUR)) == (["b"], [[1, 0], [0, 1]])


def test_a_stray_event_of_the_configs_type_displaces_click_for_a_day_only(tmp_path):
    config, clock = config_of(tmp_path, TYPED), Clock(START + 2 * DAY)

    async def work(store):
        await announce(store, config)
        await write_events(store, [event("rate", 1, "stray", "tester"), event("click", 26 * 60, "a")])
        before = await user_of(store, "u", 9)
        await announce(store, config)
        return before[1], (await user_of(store, "u", 9))[1]

    assert on(str(tmp_path / "store.sqlite"), work, clock) == ([], ["a"])


def test_files_that_were_drained_before_the_config_had_its_names_are_read_with_them(tmp_path):
    events = [event("view", 1, "a"), event("view", 1.5, "b"), event("click", 2, "a"), event("rate", 3, "b", value=5)]
    files = journalled(tmp_path, config_of(tmp_path, PLAIN), [*events, event("click", 4, "a")])
    assert first_hour(files, config_of(tmp_path, TYPED))[1]["label"].to_list() == [0, 1]


@pytest.mark.parametrize(("dated", "arrives", "label"), [(55, 300, 1), (61, 300, 0), (55, 3 * 24 * 60, 0)])
def test_a_click_that_arrives_late_labels_its_row_by_its_timestamp_and_is_not_seen_by_it(
    tmp_path, dated, arrives, label
):
    config, click = config_of(tmp_path, PLAIN), event("click", arrives, request="r", timestamp=START + dated * MINUTE)
    source, rows, _ = first_hour(journalled(tmp_path, config, [event("impression", 50, request="r"), click]), config)
    assert (rows["label"].to_list(), source.clicks["type"].to_list(), source.counted_events["type"].to_list()) == (
        [label],
        ["impression"],
        ["impression"],
    )


def flood(type="click", user="bot", items=1, count=2000):
    return [event(type, 5 + k / 1000, f"hot{k % items}", user, f"flood{k}") for k in range(count)]


@pytest.mark.parametrize("burst", [flood(), flood(items=2000), flood(user=None)], ids=["item", "items", "anonymous"])
@pytest.mark.parametrize("drawn", [None, False])
def test_a_flood_of_clicks_costs_no_period(tmp_path, burst, drawn):
    config, shown = config_of(tmp_path, PLAIN), [event("impression", k, "a", f"u{k}", f"r{k}") for k in range(50)]
    source, rows, _ = first_hour(journalled(tmp_path, config, shown + burst), config, drawn=drawn)
    assert (source.only_clicks, len(rows)) == (False, 50)


@pytest.mark.parametrize(
    ("setting", "drawn", "only_clicks"),
    [('label = "clicked"', None, False), ("", False, False), ("", None, True), ("clicks_only = true", False, True)],
)
def test_the_config_or_else_the_loop_settles_whether_clicks_are_the_rows(tmp_path, setting, drawn, only_clicks):
    config = config_of(tmp_path, PLAIN.replace("[data]", f"[data]\n{setting}"))
    files = journalled(tmp_path, config, [event("click", k, "a", f"u{k}") for k in range(50)])
    assert first_hour(files, config, drawn=drawn)[0].only_clicks == only_clicks


@pytest.mark.parametrize(("items", "kept"), [(1, 5), (2000, 100)])
def test_one_user_does_not_dominate_a_period_of_clicks(tmp_path, items, kept):
    config, clicks = config_of(tmp_path, PLAIN), [event("click", k, "a", f"u{k % 10}") for k in range(50)]
    files = journalled(tmp_path, config, clicks + flood(items=items) + flood("impression", "crawler"))
    _, rows, outcomes = first_hour(files, config, drawn=True)
    assert (len(rows), Counter(rows["user"])["bot"], outcomes["click_capped"]) == (50 + kept, kept, 2000 - kept)


def test_one_user_moves_a_counter_by_five_events_in_every_driver_even_after_their_deletion(tmp_path, new_store):
    config, location = config_of(tmp_path, TYPED), new_store()
    events = [e for type in ("view", "rate", "watch") for e in flood(type, count=300)]
    events += [event("view", 9, "hot0", f"u{k}") for k in range(7)]
    rows = [(e.at, e.type, e.user, e.items[0], e.request, None) for e in (sent.entry for sent in events)]
    names = ["timestamp", "action", "user_id", "item_id", "request_id", "value"]
    pl.DataFrame(rows, names, orient="row").write_csv(tmp_path / "events.csv")
    on(location, lambda store: announce(store, config), Clock())

    async def delete(store):
        await write_events(store, events)  # a retry
        await store.write("user", [RecordWrite("bot", {}, store.clock(), "delete")])
        store.clock.now += 1

    files = journalled(tmp_path, config, events, location, delete)
    in_journal = totals(first_hour(files, config)[0], config)
    online = on(location, lambda store: OnlineCounters(store).read(np.array(list(in_journal), np.uint64)))
    assert in_journal == totals(FileSource(read_log(config)), config)
    assert list(in_journal.values()) == online[:, [6, 11]].tolist() == [[12, 5], [12, 5]]


def test_only_assigned_requests_count_for_a_split_and_a_fast_clock_skips_none(tmp_path):
    shop = Shop(tmp_path)
    models, files = ModelRegistry(shop.settings.models), JournalFiles(tmp_path / "journal")

    def visit(minute, named, user):
        data = encode(RankingLog("main", "v1", user={"named": True} if not named else {}, named=named)).decode()
        ranking = JournalEntry("ranking", START + minute * MINUTE, user, f"r{minute}", data=data)
        shop.on_store(lambda store: store.backend.append(RANKINGS, encode_lines([ranking])))
        events = [event(type, minute, "a", user, f"r{minute}") for type in ["impression", *["click"] * named]]
        shop.on_store(lambda store: write_events(store, events))
        shop.clock.now = START + minute * MINUTE + 1
        shop.on_store(lambda store: drain(store, files, []))

    visit(1, False, "u")
    visit(2, True, "v")
    tally_clicks(models, files, START + 20 * HOUR, shop.config)
    visit(30, False, "w")
    tally_clicks(models, files, START + HOUR, shop.config)
    rate = read_tally(models).rates()["main"]
    assert (rate.shown, rate.clicks) == (2, 0)
