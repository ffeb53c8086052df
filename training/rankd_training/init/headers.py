"""Reading a file that nothing is known about, and naming its columns if it has no header."""

import re
from collections.abc import Collection
from pathlib import Path

import polars as pl

from rankd_training.io.files import Table, as_text, read_table
from rankd_training.io.leaks import words

LABELLED_LIST = r"^\S+-[01]( \S+-[01])*$"  # as MIND has them


def read_unknown(folder: Path, pattern: str, known: Collection[str], encoding: str | None) -> tuple[Table, list[str]]:
    """With the names that it was given, c1, c2 and so on, if its first line is a row like the others."""
    table = read_table(folder, pattern, [name for name in known if name.endswith("_id")], encoding=encoding)
    names = table.frame.columns
    if all(source.layout is None for source in table.sources) or any(words(name) in known for name in names):
        return table, []
    if not any(_is_a_value(re.sub(r"_duplicated_\d+$", "", name), table.frame[name].head(200)) for name in names):
        return table, []
    given = [f"c{k + 1}" for k in range(max(len(source.columns) for source in table.sources))]
    return read_table(folder, pattern, (), given, encoding), given


def _is_a_value(first: str, column: pl.Series) -> bool:
    """It has digits, in the places where the cells below have theirs."""
    shape = re.sub(r"\d+", "9", first.strip())
    alike = as_text(column).drop_nulls().str.strip_chars().str.replace_all(r"\d+", "9") == shape
    return "9" in shape and alike.sum() > 0.9 * len(alike)


def share(column: pl.Series, pattern: str) -> float:
    """Of its first values, those that match."""
    values = column.drop_nulls().head(2000)
    if column.dtype.is_nested() or not len(values):
        return 0
    return float(as_text(values).str.strip_chars().str.contains(pattern).sum() / len(values))


def name_events(table: Table) -> dict[str, str]:
    """Better names for the columns of events without a header, where their contents tell."""
    frame, names = table.frame, table.frame.columns
    if len(names) == 5 and share(frame[names[4]], LABELLED_LIST) == 1:
        return dict(zip(names, ["request_id", "user_id", "timestamp", "history", "impressions"], strict=True))
    if len(names) == 4 and share(frame[names[2]], r"^(10|\d)(\.\d)?$") == share(frame[names[3]], r"^\d{9,13}$") == 1:
        return dict(zip(names, ["user_id", "item_id", "rating", "timestamp"], strict=True))
    return {names[0]: "label"} if share(frame[names[0]], "^[01]$") == 1 else {}
