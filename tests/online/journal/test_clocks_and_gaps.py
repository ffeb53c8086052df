"""A wrong clock heals, and a stream that overflows costs only its own oldest entries."""

import sqlite3
from contextlib import closing

import polars as pl
import pytest

from rankd.clock import DAY, HOUR, MINUTE
from rankd.errors import RankdError
from rankd.features.times import parse_time
from rankd.ingest.event_writer import write_events
from rankd.ingest.messages import ValidEvent
from rankd.registry.versions import ModelRegistry
from rankd.store.journal import ITEMS, JournalEntry, encode_lines
from rankd.store.records import RecordWrite
from rankd_training.jobs.retrain import retrain
from rankd_training.online.journal.files import JournalFiles, scan_entries
from tests.loops import START, Shop


def send(shop, minutes, start=START):
    """A request each minute, in which the odd items are clicked."""
    events = []
    for at in (start + minute * MINUTE for minute in minutes):
        events.append(ValidEvent(JournalEntry("event", at, f"u{at % 7}", f"r{at}", "impression", list("0123456789"))))
        events.append(ValidEvent(JournalEntry("event", at + 1, f"u{at % 7}", f"r{at}", "click", list("13"))))
    shop.clock.now = start + (minutes[-1] + 1) * MINUTE
    shop.on_store(lambda store: write_events(store, events))


def learned(reports):
    assert {report["outcome"] for report in reports} <= {"published", "empty"}, reports
    return sum(report["rows"] for report in reports)


@pytest.mark.parametrize("ahead", [2 * HOUR, 365 * DAY])
def test_after_a_run_on_a_clock_that_was_ahead_the_rest_of_the_hour_is_learned(tmp_path, ahead):
    send(shop := Shop(tmp_path), range(20))
    assert learned(retrain(shop.config, shop.settings, clock=lambda: shop.clock() + ahead)) == 200
    send(shop, range(20, 50))
    shop.clock.now = START + HOUR - 1
    assert learned(reports := shop.retrain()) == 300
    assert parse_time(version := reports[-1]["version"]) == shop.clock()
    assert ModelRegistry(shop.settings.models).live("main") == version


def test_learning_goes_on_after_all_clocks_were_a_year_ahead(tmp_path):
    send(shop := Shop(tmp_path), range(20))
    send(shop, range(10), START + 365 * DAY)
    shop.clock.now += HOUR
    assert learned(shop.retrain()) == 300
    for hour in (1, 2):
        send(shop, range(50), START + hour * HOUR)
        shop.clock.now = START + (hour + 1) * HOUR
        assert learned(shop.retrain()) == 500


def test_a_trainer_whose_clock_is_behind_waits_and_loses_nothing(tmp_path):
    send(shop := Shop(tmp_path), range(20))
    shop.clock.now = START + HOUR
    shop.retrain()
    send(shop, range(60, 80))
    with pytest.raises(RankdError, match="clock"):
        retrain(shop.config, shop.settings, clock=lambda: START - 365 * DAY)
    shop.clock.now = START + 2 * HOUR
    assert learned(shop.retrain()) == 200


def test_a_write_that_was_dated_ahead_stays_before_the_next_one(tmp_path):
    shop = Shop(tmp_path)
    writes = [
        JournalEntry("item", at, items=["a"], data=data) for at, data in ((START + DAY, '{"v":1}'), (START, '{"v":2}'))
    ]
    shop.on_store(lambda store: store.backend.append(ITEMS, encode_lines(writes)))
    shop.clock.now += HOUR
    shop.retrain()
    found = scan_entries(*JournalFiles(tmp_path / ".rankd/journal").paths()).filter(pl.col("kind") == "item").collect()
    assert found.select("at", "data").rows() == [(START - 1, '{"v":1}'), (START, '{"v":2}')]


def test_one_stream_that_overflows_takes_no_backlog_from_the_others(tmp_path, new_store):
    shop = Shop(tmp_path, new_store())
    shop.retrain()
    shop.hour(80)
    flood = encode_lines([JournalEntry("item", shop.clock() - 1, items=["big"], data=f'{{"text":"{"x" * 20_000}"}}')])
    for _ in range(5):
        shop.on_store(lambda store: store.backend.append(ITEMS, flood), journal_mb=0.1)
    assert learned(shop.retrain()) == 800
    assert JournalFiles(tmp_path / ".rankd/journal").state.gaps == 1


def test_events_that_follow_a_restored_backup_are_learned(tmp_path):
    shop = Shop(tmp_path)
    shop.on_store(lambda store: store.write("user", [RecordWrite("gone", {"name": "Ada"}, START)]))
    shop.hour(20)
    with closing(sqlite3.connect(shop.settings.store)) as database:
        database.execute("VACUUM INTO ?", [str(tmp_path / "backup")])
    shop.hour(200)
    shop.on_store(lambda store: store.write("user", [RecordWrite("gone", {}, shop.clock(), "delete")]))
    shop.clock.now += 1
    assert learned(shop.retrain()) == 2200
    (tmp_path / "backup").replace(shop.settings.store)
    shop.hour(80)
    assert learned(shop.retrain()) == 800
    assert shop.on_store(lambda store: store.record("user", "gone")) is None
