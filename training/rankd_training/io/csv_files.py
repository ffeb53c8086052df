"""Reading CSV and TSV files as people save them: finding the header and the separator, and then the rows."""

import csv
import gzip
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import islice, product
from pathlib import Path
from statistics import mode
from typing import IO, Any, NamedTuple

import polars as pl

from rankd.errors import RankdError
from rankd_training.io.budget import CELL_BYTES, ROW_BYTES, MemoryBudget, frame_bytes
from rankd_training.io.names import match_key

_SEPARATORS = ",", "\t", ";", "|", "::"
_DOUBLE_COLON = "\x1f"  # the CSV readers take a separator of one character, so this one stands in for "::"
_HEADER_WITHIN = 30  # lines
_PIECE_BYTES = 64_000_000
_PIECE_CELLS = 2_000_000
_READ_BYTES = 4_000_000
MAX_LINE = 10_000_000  # characters
MAX_COLUMNS = 50_000
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')

csv.field_size_limit(2**31 - 1)


class CsvLayout(NamedTuple):
    """Where the table in a CSV file starts, and how its cells are separated and encoded."""

    skip: int  # the number of lines before the header
    separator: str
    by_line: bool = False  # each line is a record, whatever quotes it holds
    columns: Sequence[str] = ()  # the columns' names, if the file has no header
    encoding: str = "utf-8-sig"


def open_file(path: Path, mode: str = "rt", encoding: str = "utf-8-sig") -> IO[Any]:
    """Open a file, through gzip if its name ends in .gz."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    file: IO[Any] = opener(path, mode, **({"encoding": encoding, "newline": ""} if mode == "rt" else {}))
    return file


def read_unpacked(path: Path, budget: MemoryBudget, *, text: bool = True) -> bytes:
    """Return a file's whole contents, unpacked.

    A gzipped file is refused as soon as it outgrows the budget, whatever size it claims to have.
    """
    with open_file(path, "rb") as file:
        if not isinstance(file, gzip.GzipFile):
            budget.require(path, path.stat().st_size)
        whole = BytesIO()
        lines = 0
        while chunk := file.read(_READ_BYTES):
            lines += chunk.count(b"\n" if b"\n" in chunk else b"\r") if text else 0
            budget.require(path, max(whole.tell() + len(chunk), lines * ROW_BYTES))
            whole.write(chunk)
    return whole.getvalue()


def text_lines(path: Path, file: IO[str]) -> Iterator[str]:
    """Yield a file's lines, and refuse one that is too long.

    A file without line breaks would otherwise be read as one line, and then copied many times.
    """
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise RankdError(f"{path}, line {number}: expected one row a line, of at most {MAX_LINE:,} characters.")
        yield line


def check_width(path: Path, columns: int) -> None:
    """Refuse a file that has too many columns."""
    if columns > MAX_COLUMNS:
        raise RankdError(f"{path} has more than {MAX_COLUMNS:,} columns; keep only those that the config uses.")


def detect_layout(path: Path, names: Collection[str], given: CsvLayout) -> CsvLayout:
    """Detect a file's separator and its header line. `given` holds what the config says of the file.

    The header is the line that has the most of `names`, under whichever separator. Failing that, the table starts at
    the first line that has as many cells as most lines have.
    """
    wanted = set() if given.columns else set(map(match_key, names))
    lines = _first_lines(path, given.encoding)
    if not any(map(str.strip, lines)):
        return given
    cells = {separator: [_split(line, separator) for line in lines] for separator in _SEPARATORS}
    usual_width = {separator: _usual_width(rows) for separator, rows in cells.items()}

    def merit(choice: tuple[int, str]) -> tuple[int, bool, bool, bool, int, int]:
        """Rate a line as the header under a separator. The criteria are in the order of their importance."""
        skip, separator = choice
        row = cells[separator][skip]
        known_names = len(wanted.intersection(map(match_key, row)))
        full_width = len(row) == (len(given.columns) or usual_width[separator]) > 1
        filled = sum(1 for cell in row if cell.strip())
        return known_names, filled > 0, full_width, filled > 1, -skip, len(row)

    skip, separator = max(product(range(len(lines)), _SEPARATORS), key=merit)
    layout = given._replace(skip=skip, separator=separator, by_line=separator == "::")
    check_width(path, len(cells[separator][skip]))
    if separator != "\t":
        return layout
    # TSV is mostly unquoted, so a cell may start with a quote. If all lines have the same width, each is a record.
    with open_file(path, encoding=given.encoding) as file:
        rows = islice(text_lines(path, file), skip, None)
        return layout._replace(by_line=len({row.count("\t") for row in rows if row.strip()}) == 1)


def _first_lines(path: Path, encoding: str) -> list[str]:
    """Return the lines among which the header is looked for."""
    lines: list[str] = []
    with open_file(path, encoding=encoding) as file:
        for line in islice(text_lines(path, file), _HEADER_WITHIN):
            lines.append(line)
            if sum(map(len, lines)) > MAX_LINE:
                break
    return lines


def _split(line: str, separator: str) -> list[str]:
    return line.split(separator) if separator == "::" else next(csv.reader([line], delimiter=separator))


def _usual_width(rows: list[list[str]]) -> int:
    """Return the commonest number of cells in the rows that are not blank. In a tie, the later rows win."""
    return mode([len(row) for row in reversed(rows) if any(map(str.strip, row))] or [1])


def csv_records(path: Path, layout: CsvLayout, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Yield the header and then each record, as the number of the line that it starts on and its cells."""
    if layout.columns:
        yield 0, list(layout.columns)
    with open_file(path, encoding=layout.encoding) as file:
        line = layout.skip + 1
        separator = layout.separator
        lines: Iterator[str] = islice(text_lines(path, file), layout.skip, None)
        if separator == "::":
            lines = (text.replace("::", _DOUBLE_COLON) for text in lines)
            separator = _DOUBLE_COLON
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
    combine: Callable[[Iterable[pl.DataFrame]], pl.DataFrame],
) -> pl.DataFrame:
    """Parse a file's unpacked `data`, with every column as text. `combine` makes one frame of the pieces it is fed."""
    separator = layout.separator
    if not data or data.isspace():
        return pl.DataFrame()
    if layout.encoding != "utf-8-sig":
        data = data.decode(layout.encoding).encode()
    if separator == "::":
        data = data.replace(b"::", _DOUBLE_COLON.encode())
        separator = _DOUBLE_COLON
    if b'"' not in data and (b"\r" not in data or data.count(b"\r") == data.count(b"\r\n")):
        with suppress(pl.exceptions.PolarsError):  # the csv module, below, will name the bad line
            return combine(_unquoted_pieces(path, data, separator, layout, budget))
    # Quoted text is read by the csv module. polars is ten times as fast, but it lets a stray quote swallow later rows.
    records = csv_records(path, layout, strict=True)
    _, header = next(records)
    lines = data.count(b"\n")
    cells_at_most = data.count(separator.encode()) + lines
    budget.require(path, CELL_BYTES * min(cells_at_most, lines * len(header)))
    parts = [pl.DataFrame(schema=dict.fromkeys(_unique_names(header), pl.String))]
    chunk_rows = min(100_000, _PIECE_CELLS // max(1, len(header)))
    size = 0
    while chunk := list(islice(records, chunk_rows)):
        for line, cells in chunk:
            if any(cells[len(header) :]):
                raise RankdError(f"{path}, line {line}: {len(cells)} values, but the header names {len(header)}.")
            cells[len(header) :] = [""] * (len(header) - len(cells))
        columns = zip(*(cells for _, cells in chunk), strict=True)
        parts.append(pl.DataFrame(list(columns), parts[0].schema, orient="col"))
        size += frame_bytes(parts[-1])
        budget.require(path, size)
    return combine([pl.concat(parts).with_columns(pl.all().replace("", None))])


def _unique_names(header: list[str]) -> list[str]:
    """Give a repeated column name the suffix that polars gives it."""
    return [
        f"{name}_duplicated_{header[:k].count(name) - 1}" if name in header[:k] else name
        for k, name in enumerate(header)
    ]


def _unquoted_pieces(
    path: Path, data: bytes, separator: str, layout: CsvLayout, budget: MemoryBudget
) -> Iterator[pl.DataFrame]:
    """Read text that has no quotes with polars, a piece at a time. Only the first piece can have a header."""
    _, header = next(csv_records(path, layout), (0, ()))
    step = min(_PIECE_BYTES, budget.limit // 32)
    start, skip, names = 0, layout.skip, layout.columns
    while start < len(data):
        end = data.find(b"\n", start + step) + 1 or len(data)
        budget.require(path, 2 * (end - start) + CELL_BYTES * len(header) * data.count(b"\n", start, end))
        options: dict[str, Any] = {"infer_schema": False}
        if names:
            options = {"has_header": False, "schema": dict.fromkeys(names, pl.String)}
        piece = pl.read_csv(data[start:end], separator=separator, skip_lines=skip, quote_char=None, **options)
        yield piece
        start, skip, names = end, 0, piece.columns
