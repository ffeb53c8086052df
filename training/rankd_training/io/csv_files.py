"""Delimited text as people save it: where its table starts, how it is separated, and its rows."""

import csv
import gzip
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import IO, Any, NamedTuple

import polars as pl

from rankd.errors import RankdError
from rankd_training.io.budget import CELL_BYTES, ROW_BYTES, MemoryBudget, frame_bytes

_SEPARATORS, _ONE = (",", "\t", ";", "|", "::"), "\x1f"  # the readers take one character, which stands for "::"
_HEADER_WITHIN = 30  # lines
_PIECE_BYTES, _PIECE_CELLS, _UNPACKED_AT_ONCE = 64_000_000, 2_000_000, 4_000_000
MAX_LINE, MAX_COLUMNS = 10_000_000, 50_000  # a line's characters
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')

csv.field_size_limit(2**31 - 1)


class CsvLayout(NamedTuple):
    """Of a CSV file."""

    skip: int  # lines before the header
    separator: str
    by_line: bool = False  # each line is a record, whatever quotes it holds
    columns: Sequence[str] = ()  # in place of a header
    encoding: str = "utf-8-sig"


def open_file(path: Path, mode: str = "rt", encoding: str = "utf-8-sig") -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    file: IO[Any] = opener(path, mode, **({"encoding": encoding, "newline": ""} if mode == "rt" else {}))
    return file


def unpacked(path: Path, budget: MemoryBudget, *, text: bool = True) -> bytes:
    """The whole file. A gzipped one is refused as soon as it outgrows the budget, whatever size it claims to have."""
    with open_file(path, "rb") as file:
        if not isinstance(file, gzip.GzipFile):
            budget.require(path, path.stat().st_size)
        whole, lines = BytesIO(), 0
        while chunk := file.read(_UNPACKED_AT_ONCE):
            lines += chunk.count(b"\n" if b"\n" in chunk else b"\r") if text else 0
            budget.require(path, max(whole.tell() + len(chunk), lines * ROW_BYTES))
            whole.write(chunk)
    return whole.getvalue()


def text_lines(path: Path, file: IO[str]) -> Iterator[str]:
    """A file without line breaks would otherwise be read as one line, and then copied many times."""
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise RankdError(f"{path}, line {number}: expected one row a line, of at most {MAX_LINE:,} characters.")
        yield line


def check_width(path: Path, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise RankdError(f"{path} has more than {MAX_COLUMNS:,} columns; keep only those that the config uses.")


def loose(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().strip('"')).casefold()


def csv_layout(path: Path, names: Collection[str], given: CsvLayout) -> CsvLayout:
    """The header is the line that names the most wanted columns, under whichever separator.

    Failing that, the table starts at the first line that has as many cells as most lines.
    """
    wanted = set() if given.columns else set(map(loose, names))
    with open_file(path, encoding=given.encoding) as file:
        lines: list[str] = []
        for line in islice(text_lines(path, file), _HEADER_WITHIN):
            lines.append(line)
            if sum(map(len, lines)) > MAX_LINE:
                break
    if not any(map(str.strip, lines)):
        return given
    cells = {
        s: [line.split(s) if s == "::" else next(csv.reader([line], delimiter=s)) for line in lines]
        for s in _SEPARATORS
    }
    usual = {
        s: mode([len(row) for row in reversed(rows) if any(map(str.strip, row))] or [1]) for s, rows in cells.items()
    }

    def fit(layout: tuple[int, str]) -> tuple[int, bool, bool, bool, int, int]:
        row = cells[layout[1]][layout[0]]
        whole = len(row) == (len(given.columns) or usual[layout[1]]) > 1
        filled = [cell for cell in row if cell.strip()]
        return len(wanted.intersection(map(loose, row))), bool(filled), whole, len(filled) > 1, -layout[0], len(row)

    skip, separator = max(((k, s) for k in range(len(lines)) for s in _SEPARATORS), key=fit)
    layout = given._replace(skip=skip, separator=separator, by_line=separator == "::")
    check_width(path, len(cells[separator][skip]))
    if separator != "\t":
        return layout
    with open_file(path, encoding=given.encoding) as file:  # TSV is mostly unquoted, so a cell may start with "
        rows = islice(text_lines(path, file), skip, None)
        return layout._replace(by_line=len({row.count("\t") for row in rows if row.strip()}) == 1)


def csv_records(path: Path, layout: CsvLayout, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Each record from the header on, with the line that it starts on."""
    if layout.columns:
        yield 0, list(layout.columns)
    with open_file(path, encoding=layout.encoding) as file:
        line, separator = layout.skip + 1, layout.separator
        lines: Iterator[str] = islice(text_lines(path, file), layout.skip, None)
        if separator == "::":
            lines, separator = (text.replace("::", _ONE) for text in lines), _ONE
        quoting: Any = csv.QUOTE_NONE if layout.by_line else csv.QUOTE_MINIMAL
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict, quoting=quoting)
        try:
            for cells in reader:
                yield line, list(map(_unquoted, cells)) if layout.by_line else cells
                line = layout.skip + reader.line_num + 1
        except csv.Error as error:
            raise RankdError(f"{path}, line {line}: a quote is out of place or never closed ({error}).") from None


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell


def read_csv(
    path: Path,
    data: bytes,
    layout: CsvLayout,
    budget: MemoryBudget,
    joined: Callable[[Iterable[pl.DataFrame]], pl.DataFrame],
) -> pl.DataFrame:
    """All as text, from the file's unpacked `data`. `joined` makes one frame of its pieces, as they are read."""
    separator = layout.separator
    if not data or data.isspace():
        return pl.DataFrame()
    if layout.encoding != "utf-8-sig":
        data = data.decode(layout.encoding).encode()
    if separator == "::":
        data, separator = data.replace(b"::", _ONE.encode()), _ONE
    if b'"' not in data and (b"\r" not in data or data.count(b"\r") == data.count(b"\r\n")):
        with suppress(pl.exceptions.PolarsError):  # the csv module will name the line
            return joined(_pieces(path, data, separator, layout, budget))
    # polars is ten times as fast, but it lets a stray quote swallow the rows after it.
    records = csv_records(path, layout, strict=True)
    _, header = next(records)
    cells_at_most = data.count(separator.encode()) + (lines := data.count(b"\n"))
    budget.require(path, CELL_BYTES * min(cells_at_most, lines * len(header)))
    seen = [
        f"{name}_duplicated_{header[:k].count(name) - 1}" if name in header[:k] else name
        for k, name in enumerate(header)
    ]
    parts, size = [pl.DataFrame(schema=dict.fromkeys(seen, pl.String))], 0
    while chunk := list(islice(records, min(100_000, _PIECE_CELLS // max(1, len(header))))):
        for line, cells in chunk:
            if any(cells[len(header) :]):
                raise RankdError(f"{path}, line {line}: {len(cells)} values, but the header names {len(header)}.")
            cells[len(header) :] = [""] * (len(header) - len(cells))
        parts.append(
            pl.DataFrame(list(zip(*(cells for _, cells in chunk), strict=True)), parts[0].schema, orient="col")
        )
        budget.require(path, size := size + frame_bytes(parts[-1]))
    return joined([pl.concat(parts).with_columns(pl.all().replace("", None))])


def _pieces(path: Path, data: bytes, separator: str, layout: CsvLayout, budget: MemoryBudget) -> Iterator[pl.DataFrame]:
    """Of text without quotes."""
    start, skip, names = 0, layout.skip, layout.columns
    width, step = len(next(csv_records(path, layout), (0, ()))[1]), min(_PIECE_BYTES, budget.limit // 32)
    while start < len(data):
        end = data.find(b"\n", start + step) + 1 or len(data)
        budget.require(path, 2 * (end - start) + CELL_BYTES * width * data.count(b"\n", start, end))
        options: dict[str, Any] = {"has_header": False, "schema": dict.fromkeys(names, pl.String)}
        options = (options if names else {"infer_schema": False}) | {"separator": separator}
        yield (piece := pl.read_csv(data[start:end], skip_lines=skip, quote_char=None, **options))
        start, skip, names = end, 0, piece.columns
