"""A transport other than HTTP can validate and write through `rankd.ingest` with nothing but a store."""

import pytest

from rankd.clock import DAY
from rankd.errors import InvalidRequest
from rankd.ingest.events import ingest_events
from rankd.ingest.messages import Change, Event
from rankd.ingest.records import delete_record, ingest_records
from rankd.replies import EventsReceipt, WriteReceipt
from tests.loops import START, Clock, on


def test_a_batch_of_events_is_stored_once_or_not_at_all(new_store):
    click = Event(type="click", user_id="u", item_id=7, request_id="r")
    ahead = Event(type="Watch", user_id="u", item_id=8, timestamp=START + DAY)

    async def work(store):
        with pytest.raises(InvalidRequest, match=r"events\[1\].item_id"):
            await ingest_events(store, [click, Event(type="click", user_id="u")], [])
        return await ingest_events(store, [click, click, ahead], [])

    assert on(new_store(), work, Clock()) == (EventsReceipt(2, 1, 0, ["watch"]), 1)


def test_a_record_is_put_patched_and_deleted_under_its_canonical_key(new_store):
    async def work(store):
        put = await ingest_records(store, "item", [Change(id=7.0, features={"a": 1})], [])
        await ingest_records(store, "item", [Change(id="7", features={"b": 2})], [], patch=True)
        patched = await store.items(["7"])
        return put, patched, await delete_record(store, "item", " 7 "), await store.record("item", "7")

    assert on(new_store(), work, Clock()) == ((WriteReceipt(1, 0), ["7"]), [{"a": 1, "b": 2}], "7", None)
