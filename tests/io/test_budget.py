"""Files that would outgrow the memory."""

import gzip
import subprocess
import sys

import polars as pl
import pytest

from rankd import memory
from rankd.errors import RankdError
from rankd_training.io.files import read_table

MB = 1_000_000
WIDE = ",".join(f"c{k}" for k in range(1000)).encode() + b"\n"


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr("rankd_training.io.budget.free_memory", lambda: 40 * MB)


def write_repeated(path, head, unit, megabytes):
    """A gzip file may be many members end to end, so a huge one is quick to make."""
    pack = gzip.compress if path.suffix == ".gz" else bytes
    path.write_bytes(pack(head) + pack(unit * (MB // len(unit))) * megabytes)


@pytest.mark.parametrize(
    ("name", "head", "unit", "megabytes"),
    [
        ("e.csv.gz", b"item_id,clicked\n", b"a,1\n", 3000),
        ("e.csv.gz", b"item_id,clicked\r", b"a,1\r", 3000),
        ("e.tsv.gz", b"item_id\tclicked\n", b"a\t1\n", 3000),
        ("e.jsonl.gz", b"", b'{"item_id": "a"}\n', 3000),
        ("e.parquet.gz", b"PAR1", b"\0", 3000),
        ("no_line_break.csv.gz", b"", b"a", 3000),
        ("plain.csv", b"item_id,title\n", b"a," + b"x" * 997 + b"\n", 21),
        ("empty_cells.csv", WIDE, b"a" + b"," * 999 + b"\n", 40),
        ("quoted.csv", WIDE, b'"a"' + b"," * 999 + b"\n", 4),
        ("short_rows.csv", WIDE, b"a\n", 1),
        ("short_quoted_rows.csv", WIDE, b'"a"\n', 1),
        ("sparse.jsonl", b"".join(b'{"k%d": 1}\n' % k for k in range(1000)), b"{}\n", 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_that_outgrows_memory_is_refused_with_the_limit(tmp_path, little_memory, name, head, unit, megabytes):
    write_repeated(tmp_path / name, head, unit, megabytes)
    with pytest.raises(RankdError, match=rf"{name} is too large to read: .* may take 20 MB"):
        read_table(tmp_path, name, ())


@pytest.mark.parametrize(("rows", "columns"), [(5_000_000, 1), (100_000, 100)])
def test_a_small_parquet_file_of_many_cells_is_refused(tmp_path, little_memory, rows, columns):
    pl.select(pl.repeat(1, rows, dtype=pl.Int64).alias(f"c{k}") for k in range(columns)).write_parquet(
        tmp_path / "e.parquet"
    )
    with pytest.raises(RankdError, match="may take 20 MB"):
        read_table(tmp_path, "e.parquet", ())


def test_the_files_of_a_table_share_one_limit(tmp_path, little_memory):
    for k in range(10):
        write_repeated(tmp_path / f"{k}.csv.gz", b"item_id,title\n", b"a," + b"x" * 997 + b"\n", 3)
    assert len(read_table(tmp_path, "[01].csv.gz", ())) == 6000
    with pytest.raises(RankdError, match="may take 20 MB"):
        read_table(tmp_path, ".", ())


@pytest.mark.parametrize(
    ("name", "unit", "megabytes", "message"),
    [
        ("e.csv.gz", b"a", 11, "line 1: expected one row a line, of at most 10,000,000 characters"),
        ("e.jsonl.gz", b"[", 11, "line 1: expected one row a line, of at most 10,000,000 characters"),
        ("e.csv.gz", b"a,", 1, "more than 50,000 columns"),
    ],
)
def test_one_endless_line_is_refused(tmp_path, name, unit, megabytes, message):
    write_repeated(tmp_path / name, b"", unit, megabytes)
    with pytest.raises(RankdError, match=message):
        read_table(tmp_path, name, ())


def test_json_lines_keep_their_numbers_and_late_keys_across_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("rankd_training.io.files._JSON_ROWS", 2)
    (tmp_path / "e.jsonl").write_text('\n\n{"a": 1}\n\n{"b": "x", "a": 2}\n')
    table = read_table(tmp_path, "e.jsonl", ())
    assert table.frame.to_dicts() == [{"a": "1", "b": None}, {"a": "2", "b": "x"}]
    assert "line 5" in str(table.error(1, "b", ""))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
def test_a_command_under_a_memory_cap_refuses_a_gzip_bomb(tmp_path):
    write_repeated(tmp_path / "e.csv.gz", b"item_id,clicked\n", b"a,1\n", 8000)
    command = ["bash", "-c", 'ulimit -v 7000000 && exec "$0" -m rankd init e.csv.gz', sys.executable]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("e.csv.gz is too large to read"), done.stderr
    assert int(done.stderr.split("may take ")[1].split()[0].replace(",", "")) < 3600


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/pod/box", {"pod/box/memory.max": "max", "pod/memory.max": "50000000"}),
        ("4:memory:/outside/the/container", {"memory/memory.limit_in_bytes": "50000000"}),
    ],
)
def test_free_memory_obeys_the_containers_limit(tmp_path, monkeypatch, line, files):
    for name, text in (files | {"cgroup": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.free_memory() == 50 * MB
