"""Reading tables: CSV, TSV, JSON Lines and Parquet, plain or gzipped, as a file, a glob or a folder.

Text files are read as text, so that `007` and 20-digit ids stay as they are.
"""

import csv
import glob
import json
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from io import BytesIO, TextIOWrapper
from itertools import batched, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.errors import RankdError, suggest
from rankd_training.io.budget import CELL_BYTES, ROW_BYTES, MemoryBudget, frame_bytes
from rankd_training.io.csv_files import (
    CsvLayout,
    check_width,
    csv_records,
    detect_layout,
    read_csv,
    read_unpacked,
    text_lines,
)
from rankd_training.io.names import match_key

_FORMATS = dict.fromkeys([".csv", ".tsv", ".txt", ".dat"], "csv") | {".parquet": "parquet"}
_FORMATS |= {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
LARGE_ROWS = 200_000  # from this many rows on, it pays to handle each distinct value of a column only once
_PIECE_ROWS = 2_000_000  # of Parquet, read at a time
_SAMPLE_ROWS = 100  # of Parquet, read first to measure a row
_JSON_ROWS = 20_000  # of JSON Lines, parsed at a time


@dataclass(frozen=True)
class TableFile:
    """One of the files that a table was read from, with what it takes to find a row's line in it."""

    path: Path
    columns: list[str]
    records: pl.Series  # each row's number among the file's records, empty ones included
    layout: CsvLayout | None  # None unless it is a CSV file
    spellings: dict[str, str]  # the file's own name for each column

    def locate(self, row: int) -> str:
        """Say where one of this file's rows is. A CSV file is read again, since a record may span several lines."""
        record = self.records[row]
        if self.layout is None:
            return f"{self.path}, {'row' if file_format(self.path) == 'parquet' else 'line'} {record + 1}"
        line, _ = next(islice(csv_records(self.path, self.layout), record + 1, None))
        return f"{self.path}, line {line}"


@dataclass(frozen=True)
class Table:
    """The rows of one or more files. Each row can be traced to its file and line."""

    frame: pl.DataFrame
    sources: list[TableFile]

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, column: object) -> bool:
        return column in self.frame.schema

    def require(self, column: str, purpose: str) -> pl.Series:
        """Return a column that every file with rows must have. `purpose` tells the user what needs it."""
        for source in self.sources:
            if column not in source.columns and len(source.records):
                hint = suggest(column, source.columns)
                raise RankdError(f'{source.path} has no column "{column}", which {purpose} needs; {hint}')
        return self.frame.get_column(column, default=pl.Series(column, [], pl.String))

    def with_original_names(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return the frame with its columns' names spelled as in the first file."""
        spellings = max(self.sources, key=lambda source: bool(source.columns)).spellings
        return frame.rename({name: own for name, own in spellings.items() if own not in frame.schema}, strict=False)

    def take(self, rows: NDArray[np.intp]) -> Table:
        """Return a table of these rows. Their numbers must be sorted, and may repeat."""
        sources = []
        start = 0
        for source in self.sources:
            first, last = rows.searchsorted([start, start + len(source.records)])
            sources.append(replace(source, records=source.records.gather(rows[first:last] - start)))
            start += len(source.records)
        return Table(self.frame[rows], sources)

    def with_columns(self, *columns: pl.Series) -> Table:
        """Return the table with these columns added, as if every file had them."""
        sources = [replace(source, columns=[*source.columns, *(c.name for c in columns)]) for source in self.sources]
        return Table(self.frame.with_columns(columns), sources)

    def locate(self, row: int) -> str:
        """Say where a row came from, as in `events.csv, line 4182`."""
        for source in self.sources:
            if row < len(source.records):
                break
            row -= len(source.records)
        return source.locate(row)

    def error(self, row: int, column: str, expected: str) -> RankdError:
        """Return an error that gives a cell's file, line and value, and then what was `expected` of it."""
        value = self.frame[column].slice(row, 1).to_list()[0]
        shown = "empty" if value is None else f'"{str(value)[:80]}"'
        return RankdError(f"{self.locate(row)}: {column} is {shown}; {expected}.")


def file_format(path: Path) -> str | None:
    """Return "csv", "jsonl" or "parquet", going by the file's extension; or None for any other extension."""
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def read_table(
    folder: Path, pattern: str, names: Collection[str], columns: Sequence[str] = (), encoding: str | None = None
) -> Table:
    """Read a file, a glob or a folder of files as one table, leaving out empty rows.

    A column that matches one of `names` but for letter case and spacing takes that name.
    `columns` and `encoding` are for a CSV file that has no header, or is not UTF-8.
    """
    paths = _find_files(folder, pattern)
    given = CsvLayout(0, ",", columns=columns, encoding=encoding or "utf-8-sig")
    budget = MemoryBudget()
    table = concatenate([_read_file(path, names, given, budget) for path in paths])
    if not table.frame.width:
        raise RankdError(f"{folder / pattern} is empty.")
    return table


def _find_files(folder: Path, pattern: str) -> list[Path]:
    """List the files that a pattern names. In a folder, names that start with a dot or an underscore are skipped."""
    pattern = str(Path(pattern).expanduser())
    path = folder / pattern
    if path.is_dir():
        inside = (p for p in path.rglob("*") if not any(part[0] in "._" for part in p.relative_to(path).parts))
        paths = [p for p in inside if p.is_file() and file_format(p)]
    elif path.exists():
        paths = [path]
    else:
        paths = [folder / found for found in glob.glob(pattern, root_dir=folder, recursive=True)]  # noqa: PTH207
    if not paths:
        raise RankdError(f"{path}: no such file, or no data file there.")
    return sorted(paths)


def concatenate(tables: list[Table]) -> Table:
    """Stack tables whose columns may differ. If none has rows, the result has the columns of the widest."""
    with_rows = [table.frame for table in tables if len(table)]
    frames = with_common_types(with_rows or [max(tables, key=lambda table: table.frame.width).frame])
    return Table(pl.concat(frames, how="diagonal_relaxed"), [source for table in tables for source in table.sources])


def with_common_types(frames: list[pl.DataFrame]) -> list[pl.DataFrame]:
    """Cast to text each column whose type differs between the frames. A common numeric type could merge long ids."""
    types: dict[str, set[pl.DataType]] = {}
    for frame in frames:
        for name, dtype in frame.schema.items():
            types.setdefault(name, set()).add(dtype)
    mixed = {name for name, dtypes in types.items() if len(dtypes - {pl.Null()}) > 1}
    common = {name: pl.Categorical if pl.Categorical() in types[name] else pl.String for name in mixed}
    return [f.with_columns(_text_as(f[name], common[name]) for name in mixed & set(f.columns)) for f in frames]


def _text_as(column: pl.Series, dtype: type[pl.DataType]) -> pl.Series:
    return column if column.dtype == dtype else as_text(column).cast(dtype)


def as_text(column: pl.Series) -> pl.Series:
    """Return a column of any type as text. Lists and structs become JSON."""
    if column.dtype.is_nested():
        return pl.Series(column.name, map(_cell, column.to_list()), pl.String)
    return column.dt.to_string() if column.dtype == pl.Duration else column.cast(pl.String)


def _read_file(path: Path, names: Collection[str], given: CsvLayout, budget: MemoryBudget) -> Table:
    layout = None
    compacted = partial(_compacted, path, budget)
    try:
        match file_format(path):
            case "parquet" if not path.stat().st_size:  # some jobs leave an empty file for an hour without rows
                frame = pl.DataFrame()
            case "parquet":
                frame = compacted(_parquet_pieces(path, budget))
                frame = frame.with_columns(_decoded(column) for column in frame if column.dtype == pl.Binary)
            case "jsonl":
                frame = compacted([_read_json_lines(path, budget)])
            case "csv":
                data = read_unpacked(path, budget)
                layout = detect_layout(path, names, given)
                frame = read_csv(path, data, layout, budget, compacted)
                del data
            case _:
                raise RankdError(f"{path}: expected a file that ends in {', '.join(_FORMATS)}, or one of them and .gz.")
    except MemoryError:
        raise budget.refusal(path) from None
    except UnicodeError:
        raise RankdError(
            f"{path} is not UTF-8 text; save it as UTF-8, or name its encoding in data.encoding."
        ) from None
    except (OSError, EOFError, zlib.error, csv.Error, pl.exceptions.PolarsError) as error:
        raise RankdError(f"{path} cannot be read: {str(error).splitlines()[0]}") from None
    budget.take(path, frame)
    original_names = frame.columns
    frame = _with_names(path, frame, names)
    spellings = dict(zip(frame.columns, original_names, strict=True))
    filled = _filled_rows(frame)
    return Table(frame.filter(filled), [TableFile(path, frame.columns, filled.arg_true(), layout, spellings)])


def _filled_rows(frame: pl.DataFrame) -> pl.Series:
    """Tell for each row whether any of its cells holds more than spaces."""
    filled = pl.repeat(False, len(frame), eager=True)
    for column in frame:
        if filled.all():
            break
        is_text = column.dtype in (pl.String, pl.Categorical)
        filled |= (as_text(column).str.strip_chars() != "").fill_null(False) if is_text else column.is_not_null()
    return filled


def _compacted(path: Path, budget: MemoryBudget, pieces: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Join a file's pieces. In a large file, text that repeats becomes categorical, in a quarter of the memory."""
    found = []
    repeating = None  # the first piece decides which columns these are
    size = 0
    for piece in pieces:
        if repeating is None:
            texts = piece.select(pl.selectors.string()).head(1_000_000) if len(piece) >= LARGE_ROWS else ()
            repeating = [column.name for column in texts if 2 * column.n_unique() <= len(column)]
        found.append(piece.with_columns(piece[name].cast(pl.Categorical) for name in repeating))
        size += frame_bytes(found[-1])
        budget.require(path, size)
    return pl.concat(found)


def _parquet_pieces(path: Path, budget: MemoryBudget) -> Iterator[pl.DataFrame]:
    """Read a Parquet file in pieces that fit the budget.

    A few bytes of Parquet can stand for any number of rows, so the first rows decide how many are read at once.
    """
    rows = pl.scan_parquet(read_unpacked(path, budget, text=False))
    count = rows.select(pl.len()).collect().item()
    budget.require(path, ROW_BYTES * count)
    sample = rows.head(_SAMPLE_ROWS).collect()
    row_bytes = 1 + frame_bytes(sample) // max(1, len(sample))
    step = max(1, min(_PIECE_ROWS, budget.limit // (2 * row_bytes)))
    for start in range(0, max(1, count), step):
        frame = rows.slice(start, step).collect()
        yield frame.with_columns(pl.selectors.by_dtype(pl.Categorical, pl.Enum).cast(pl.String))


def _decoded(column: pl.Series) -> pl.Series:
    """Decode a binary column as UTF-8. Bytes that are not text, such as UUIDs, become hex digits."""
    try:
        return column.cast(pl.String)
    except pl.exceptions.PolarsError:
        return column.bin.encode("hex")


def _with_names(path: Path, frame: pl.DataFrame, names: Collection[str]) -> pl.DataFrame:
    """Rename the columns that match one of `names` loosely, and refuse a name that several columns match."""
    for name in frame.columns:
        if name == "*" or (name.startswith("^") and name.endswith("$")):  # polars would take it for a pattern
            raise RankdError(f'{path} has a column "{name}"; give it a plainer name.')
    for name in sorted(names):
        alike = [column for column in frame.columns if match_key(column) == match_key(name) and column not in names]
        if f"{name}_duplicated_0" in frame.columns or (name not in frame.columns and len(alike) > 1):
            raise RankdError(f'{path} has more than one column "{name}"; rename or remove one.')
        if alike and name not in frame.columns:
            frame = frame.rename({alike[0]: name})
    return frame


def _cell(value: object) -> str | None:
    """Return a value as a cell of text. None and NaN give an empty cell."""
    if value is None or value != value:
        return None
    return str(value) if isinstance(value, str | float) else msgspec.json.encode(value).decode()


def _read_json_lines(path: Path, budget: MemoryBudget) -> pl.DataFrame:
    data = read_unpacked(path, budget)
    budget.require(path, CELL_BYTES * data.count(b'":'))
    lines = enumerate(text_lines(path, TextIOWrapper(BytesIO(data), "utf-8-sig", newline="")), 1)
    pieces: list[pl.DataFrame] = []
    names: dict[str, None] = {}
    text_bytes = 0
    for batch in batched(lines, _JSON_ROWS, strict=False):
        rows = [_json_object(path, number, line) for number, line in batch]
        names |= dict.fromkeys(name for row in rows for name in row)
        check_width(path, len(names))
        budget.require(path, text_bytes + CELL_BYTES * len(names) * batch[-1][0])  # every row gets every column
        cells = {name: pl.Series([_cell(row.get(name)) for row in rows], dtype=pl.String) for name in names}
        pieces.append(pl.DataFrame(cells) if cells else pl.DataFrame(height=len(rows)))
        text_bytes += int(pieces[-1].estimated_size())
    return pl.concat(pieces, how="diagonal") if names else pl.DataFrame()


def _json_object(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        return {**json.loads(line)} if line.strip() else {}  # unlike msgspec, json accepts Python's NaN
    except ValueError, TypeError, RecursionError:
        raise RankdError(f"{path}, line {number}: expected one whole JSON object a line.") from None
