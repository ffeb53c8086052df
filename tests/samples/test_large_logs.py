"""A large log is read in pieces, held as categories and counted in shards. None of that may change a result."""

import numpy as np
import polars as pl
import pytest

from rankd.errors import RankdError
from rankd.features.vocabulary import Vocabulary
from rankd_training.io.files import read_table
from rankd_training.io.output import write_scores
from rankd_training.jobs.init import init
from rankd_training.samples.batches import Batches
from rankd_training.samples.statistics import count_ids, fit_schema
from tests.sites import EVERY_TYPE, samples_of, write_files, write_site

COUNTING = EVERY_TYPE.replace("enabled = false", 'fields = ["section"]')


def as_if_large(monkeypatch):
    sizes = {"io.files.LARGE_ROWS": 10, "io.files._PIECE_ROWS": 300, "io.csv_files._PIECE_BYTES": 20_000}
    sizes |= {"io.columns._CHUNK_ROWS": 700, "samples.dataset._CHUNK_ROWS": 400}
    sizes |= {"samples.counters._SHARD_EVENTS": 250, "samples.point_in_time._SORT_FROM": 1}
    for name, size in sizes.items():
        monkeypatch.setattr(f"rankd_training.{name}", size)


def inputs_of(config):
    log, schema, samples = samples_of(config)
    schema = fit_schema(schema, samples, groups := np.arange(len(samples)))
    ids, counts = count_ids(schema, samples, groups)
    (batch,) = Batches(samples, schema, Vocabulary(ids, schema.reserved_rows)).of(groups, 10**6)
    others = {"counts": counts, "rows": samples.column("row")[batch.rows], "labels": samples.labels}
    return log, batch.inputs | others | {"positions": samples.positions}


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_the_networks_inputs_are_those_of_a_small_log(tmp_path, monkeypatch, kind):
    write_site(tmp_path, requests=200)
    events = pl.read_csv(tmp_path / "events.csv")
    getattr(pl.concat([events[1500:], events[:1500]]), f"write_{kind}")(tmp_path / f"events.{kind}")
    config = write_files(tmp_path, COUNTING.replace("events.csv", f"events.{kind}"))
    _, expected = inputs_of(config)
    as_if_large(monkeypatch)
    log, found = inputs_of(config)
    assert log.events.table.frame["device"].dtype == pl.Categorical
    np.testing.assert_equal(found, expected)


def test_an_error_still_names_its_line(tmp_path, monkeypatch):
    as_if_large(monkeypatch)
    text = '[data]\nevents = "events.csv"\nlabel = "y"\n[features.item]\nitem_id = "category"\n[models.main]\n'
    for bad, shown in (("maybe", '"maybe"'), ("", "empty")):
        events = "item_id,y\n" + "a,1\nb,0\n" * 3000 + f",\nc,{bad}\n" + "a,1\n" * 9
        with pytest.raises(RankdError, match=f"line 6003: y is {shown}"):
            samples_of(write_files(tmp_path, text, events=events))


def test_a_formula_among_categories_is_written_as_text(tmp_path, monkeypatch):
    as_if_large(monkeypatch)
    (tmp_path / "rows.csv").write_text("title\n" + "=1+1\n" * 20)
    rows = read_table(tmp_path, "rows.csv", ()).frame
    write_scores(tmp_path / "out.csv", rows, pl.DataFrame({"score": [0.5] * 20}))
    assert (rows["title"].dtype, (tmp_path / "out.csv").read_text().splitlines()[1]) == (pl.Categorical, "'=1+1,0.5")


@pytest.mark.parametrize("header", [True, False])
def test_init_writes_the_same_config(tmp_path, monkeypatch, header):
    write_site(tmp_path, requests=100)
    pl.read_csv(events := tmp_path / "events.csv").write_csv(events, include_header=header)
    given = {} if header else {"label": "c7", "item_id": "c4"}
    files = {"events": str(events), "items": str(tmp_path / "items.csv")}
    expected = init(tmp_path / "small.toml", files, given)["text"]
    as_if_large(monkeypatch)
    assert init(tmp_path / "large.toml", files, given)["text"] == expected
