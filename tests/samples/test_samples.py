import asyncio

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankd.errors import RankdError
from rankd.features.ids import feature_id
from rankd.store import open_store
from rankd.store.history import history_entry
from rankd_training.samples import negatives
from rankd_training.samples.splits import split
from rankd_training.samples.statistics import fit_schema
from tests.loops import user_of
from tests.sites import samples_of, write_files

CONFIG = """
[data]
events = "events.csv"
label = "clicked"
{data}
[features.item]
item_id = "category"
{item}
[history]
length = 3
"""


def samples_for(folder, events, data="", item="", **files):
    return samples_of(write_files(folder, CONFIG.format(data=data, item=item), events=events, **files))[1:]


def histories(samples):
    items, _, mask = samples.histories.recent(np.arange(len(samples)), 3)
    return [samples.item_ids.gather(row[real]).to_list() for row, real in zip(items, mask, strict=True)]


def test_a_history_holds_only_clicks_that_had_arrived(tmp_path):
    events = "user_id,item_id,timestamp,clicked\nu,a,0,1\nu,b,60,1\nu,c,61,0\n,d,62,1\nu,e,200,1\n,f,300,0\n"
    assert histories(samples_for(tmp_path, events)[1]) == [[], [], ["a"], [], ["b", "a"], []]


event = st.tuples(st.sampled_from("uv"), st.sampled_from(["a", "ab", "b", "é", "7"]), st.integers(0, 6), st.booleans())


@settings(max_examples=25)
@given(st.lists(event, min_size=1, max_size=25), st.sampled_from([0, 2]), st.randoms())
def test_online_and_batch_histories_are_equal(new_store, tmp_path, events, delay, random):
    text = "user_id,item_id,timestamp,clicked\n" + "".join("{},{},{},{}\n".format(*row) for row in events)
    _, samples = samples_for(tmp_path, text, f'label_delay = "{delay}s"')

    async def online():
        store, found = open_store(new_store()), []
        for row in samples.column("row")[samples.starts[:-1]]:
            user, _, now, _ = events[row]
            arrived = [
                history_entry(u, item, at * 1000) for u, item, at, clicked in events if clicked and at + delay < now
            ]
            random.shuffle(arrived)
            await store.add_history_entries(arrived)
            found.append((await user_of(store, user, 3))[1])
        await store.close()
        return found

    assert histories(samples) == asyncio.run(online())


def test_item_features_are_taken_as_they_were(tmp_path):
    events = "item_id,user_id,timestamp,clicked,badge\na,u,10,1,\na,u,20,0,hot\na,u,30,0,\nb,u,40,0,\n"
    items = "item_id,price,updated_at\na,dear,25\na,cheap,5\nb,later,50\n"
    schema, samples = samples_for(
        tmp_path, events, 'items = "items.csv"', 'price = "category"\nbadge = "category"', items=items
    )
    for field, expected in zip(
        schema.fields[1:], (["cheap", "cheap", "dear", None], [None, "hot", "hot", None]), strict=True
    ):
        values = samples.of(field)
        assert values.parsed[values.codes[:], 0].tolist() == [feature_id(field.name, value) for value in expected]


@pytest.mark.parametrize("timed", [True, False])
def test_splits_are_tenths_and_keep_requests_whole(tmp_path, timed):
    rows = pl.DataFrame(
        {"request_id": np.arange(300) // 3, "item_id": np.arange(300) % 7, "clicked": np.arange(300) % 2}
    )
    rows = rows.with_columns(timestamp=1000 - pl.col("request_id"), user_id=1) if timed else rows
    config = write_files(tmp_path, CONFIG.format(data="", item="").split("[history]")[0], events=rows.write_csv())
    samples = samples_of(config)[2]
    train, validation, test = (set(samples.column("row")[samples.rows_of(part)] // 3) for part in split(samples)[:3])
    assert (len(train), len(validation), len(test), len(train | validation | test)) == (80, 10, 10, 100)
    assert ((test, validation) == (set(range(10)), set(range(10, 20)))) == timed


def test_a_column_of_mostly_zeros_keeps_its_other_values_apart(tmp_path):
    events = "item_id,user_id,timestamp,clicked,x\n" + "".join(f"a,u,{k},1,{max(0, k - 3950)}\n" for k in range(4000))
    schema, samples = samples_for(tmp_path, events, item='x = "number"')
    assert fit_schema(schema, samples, np.arange(len(samples))).fields[1].edges == (1.0,)


def test_negatives_come_from_earlier_clicks_half_evenly_and_half_by_popularity():
    random = np.random.default_rng(0)
    items = np.where(random.random(4000) < 0.5, 1, random.integers(2, 101, 4000))
    items[3000:] = 101 + np.arange(1000)
    drawn, _ = negatives.draw(items, np.arange(4000), 4, True, random)
    assert not (drawn == items[:, None]).any()
    assert (drawn[3000:] < items[3000:, None]).all()
    others = drawn[1000:3000][items[1000:3000] != 1]
    assert (others == 1).mean() == pytest.approx((0.5 + 0.01) / 2, abs=0.03)


def test_a_dense_flag_keeps_its_two_values_apart(tmp_path):
    events = "item_id,user_id,timestamp,clicked,x\na,u,1,1,0\na,u,2,0,1\n"
    schema, samples = samples_for(tmp_path, events, item='x = { type = "number", dense = true }')
    assert fit_schema(schema, samples, np.arange(2)).fields[1].edges == (0, 1)


def test_the_history_file_adds_only_clicks_that_the_events_lack(tmp_path):
    events = "request_id,item_id,user_id,timestamp,clicked\nr,a,u,10,1\ns,b,u,500,0\n"
    past = "item_id,user_id,timestamp,clicked\na,u,10,1\nold,u,1,1\nskipped,u,2,0\n"
    assert histories(samples_for(tmp_path, events, 'history = "past.csv"', past=past)[1])[1] == ["a", "old"]


def test_vectors_have_one_length_in_all_files(tmp_path):
    events = "item_id,user_id,timestamp,clicked,v\na,u,1,1,1 2 3\n"
    with pytest.raises(RankdError, match=r"events.csv, line 2: .* expected 2 numbers"):
        samples_for(tmp_path, events, 'items = "items.csv"', 'v = "vector"', items="item_id,v\na,1 2\n")
