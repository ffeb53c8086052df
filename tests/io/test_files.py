import gzip
import json

import polars as pl
import pytest

from rankd.errors import RankdError
from rankd_training.io import columns
from rankd_training.io.files import read_table
from rankd_training.io.output import write_scores
from rankd_training.samples.backfill import as_json

NAMES = {"item_id", "clicked"}
CLEAN = "item_id,clicked\n007,1\n10000169349117863715,0\n"
ROWS = [("007", "1"), ("10000169349117863715", "0")]


def table_of(folder, content, name="events.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(folder, name, NAMES)


def column(folder, *cells):
    return table_of(folder, "x\titem_id\n" + "".join(f"{cell}\t1\n" for cell in cells), "events.tsv")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.replace("item_id,clicked", "Item ID,CLICKED"),
        "Export of 2 May\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("1\n1", "1\n\n,\n1") + "\n\n",
        '"item_id","clicked"\n"007","1"\n"10000169349117863715","0"',
    ],
)
def test_a_csv_as_people_save_it_gives_the_clean_files_rows(tmp_path, text):
    assert table_of(tmp_path, text).frame.select("item_id", "clicked").rows() == ROWS


def test_gzip_and_json_lines_keep_long_ids_and_leading_zeros(tmp_path):
    lines = '{"item_id": "007", "clicked": 1}\n\n{"item_id": 10000169349117863715, "clicked": 0}\n'
    assert table_of(tmp_path, lines, "e.jsonl").frame.rows() == ROWS
    assert table_of(tmp_path, gzip.compress(CLEAN.encode()), "e.csv.gz").frame.rows() == ROWS


def test_files_whose_types_differ_do_not_merge_long_ids(tmp_path):
    pl.DataFrame({"item_id": [2**60 + 1]}).write_parquet(tmp_path / "a.parquet")
    pl.DataFrame({"item_id": [42.0]}).write_parquet(tmp_path / "b.parquet")
    (tmp_path / "c.csv").write_text("")
    for pattern in (".", "*.parquet"):
        assert columns.keys(read_table(tmp_path, pattern, NAMES), "item_id").to_list() == [str(2**60 + 1), "42"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\nitem_id,clicked\n\na,1\nb,maybe\n", 'events.csv, line 5: clicked is "maybe"; a label must be 0/1'),
        ('item_id,clicked\n"two\nlines",1\nb,\n', "events.csv, line 4: clicked is empty"),
        ("item_id,clicked\na,1\nb,0,7\n", "events.csv, line 3: 3 values, but the header names 2"),
        ('item_id,clicked\n"a,1\nb,0\n', "events.csv, line 2: a quote is out of place"),
        ("item_id,clicked,clicked\na,1,0\n", 'more than one column "clicked"'),
        ("item_id,clicked,^a$\na,1,0\n", "plainer name"),
        ('item_id\tclicked\n"a\t1\nb"\t2\n', 'line 3: clicked is "2"'),
        ("item_id,clicked\nkøb,1\n".encode("latin-1"), "events.csv is not UTF-8"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_column(tmp_path, content, message):
    with pytest.raises(RankdError) as caught:
        columns.labels(table_of(tmp_path, content), "clicked")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "cells", [("1234.5", "2", "NA"), ("1,234.5", "2", ""), ("1.234,5", "2,0", "nan"), ("1234,5", " 2", "")]
)
def test_numbers_in_any_style(tmp_path, cells):
    assert columns.numbers(column(tmp_path, *cells), "x").to_list() == [1234.5, 2, None]


@pytest.mark.parametrize(
    "cells",
    [
        ("2024-05-18", "2024-05-02"),
        ("1715990400", "1714608000000"),
        ("18/05/2024 00:00", "02/05/2024 00:00"),
        ("5/18/2024 12:00:00 AM", "5/2/2024 12:00:00 AM"),
        ("18.05.2024", "2.5.2024"),
        ("May 18, 2024", "2 May 2024"),
        ("20240518", "20240502"),
        ("20240518.0", "20240502.0"),
        ("2024-05-18 02:00:00+02:00", "2024-05-02 00:00:00 UTC"),
    ],
)
def test_dates_in_any_spelling(tmp_path, cells):
    assert columns.times(column(tmp_path, *cells), "x").to_list() == [1715990400000, 1714608000000]


@pytest.mark.parametrize(
    ("read", "cells", "message"),
    [
        (columns.numbers, ("1995", "V"), 'line 3: x is "V"; expected a number'),
        (columns.numbers, ("12", "1,234"), "line 3: .* decimals or thousands"),
        (columns.numbers, ("1", "inf"), "line 3: .* finite"),
        (columns.times, ("01/01/2024", "01/02/2024"), "line 3: .* day/month or month/day"),
        (columns.times, ("2024-05-18", "yesterday"), "line 3: .* expected ISO 8601"),
        (columns.times, ("45430.29", "45431"), "line 2: .* spreadsheet's day number"),
        (columns.times, ("1995", "2003"), "line 2: .* a year"),
        (columns.keys, ("a", "1.00002E+19"), "line 3: .* lost digits"),
        (columns.keys, ("a", "x" * 300), "line 3: .* at most 256"),
    ],
)
def test_a_stray_or_ambiguous_value_is_never_guessed(tmp_path, read, cells, message):
    with pytest.raises(RankdError, match=message):
        read(column(tmp_path, *cells), "x")


def test_written_scores_keep_text_as_text(tmp_path):
    rows, scores = (
        pl.DataFrame({"id": ["007", "=1+1", "-a"], "n": ["1", "-2", None]}),
        pl.DataFrame({"score": [0.5] * 3}),
    )
    write_scores(tmp_path / "out.csv", rows, scores)
    write_scores(tmp_path / "out.jsonl", rows, scores)
    assert (tmp_path / "out.csv").read_text() == "id,n,score\n007,1,0.5\n'=1+1,-2,0.5\n'-a,,0.5\n"
    assert json.loads((tmp_path / "out.jsonl").read_text().splitlines()[1]) == {"id": "=1+1", "n": -2, "score": 0.5}


def test_quotes_in_a_tsv_file_swallow_no_rows(tmp_path):
    cells = ['"Heat', '12" vinyl"', '"Up" (2009)', '"quoted ""twice"""']
    assert column(tmp_path, *cells).frame["x"].to_list() == [*cells[:3], 'quoted "twice"']


def test_parquet_with_bytes_lists_and_wild_dates(tmp_path):
    dates = pl.Series([0, 1, 10**7]).cast(pl.Date)
    pl.DataFrame({"Item ID": [b"\xff"] * 3, "tags": [["a"], None, ["a"]], "at": dates}).write_parquet(
        tmp_path / "e.parquet"
    )
    table = read_table(tmp_path, "e.parquet", NAMES)
    assert columns.keys(table, "item_id").to_list() == ["ff"] * 3
    assert columns.distinct(table.frame["tags"])[1].tolist() == [1, 0, 1]
    assert table.with_original_names(table.frame).columns == ["Item ID", "tags", "at"]
    with pytest.raises(RankdError, match=r"row 3: .* a year from 1 to 9999"):
        columns.times(table, "at")


def test_json_lines_with_booleans_or_broken_text(tmp_path):
    assert columns.numbers(table_of(tmp_path, '{"x": true}\n{"x": 2}', "e.jsonl"), "x").to_list() == [1, 2]
    with pytest.raises(RankdError, match="not UTF-8"):
        table_of(tmp_path, '{"x": "\\ud800"}', "e.jsonl")


def test_records_go_to_the_store_as_json_without_their_empty_values():
    values = {'.a"}': ['{"x\\\n标}', None], ".n": [2**60 + 1, None], ".f": [0.1, None], ".l": [["p", "q"], None]}
    found = as_json(pl.DataFrame({"key": ["full", "empty"], "at": [1, 2], "dated": False, **values}))["features"]
    assert list(map(json.loads, found)) == [{name[1:]: own[0] for name, own in values.items()}, {}]


def test_a_glob_may_start_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "events.csv").write_text(CLEAN)
    assert read_table(tmp_path / "elsewhere", "~/*.csv", NAMES).frame.rows() == ROWS
