"""Reading a file that nothing is known about, and naming its columns if it has no header."""

import re
from collections.abc import Collection
from pathlib import Path

import polars as pl

from rankd_training.init.patterns import LABELLED_LIST, match_rate
from rankd_training.io.files import Table, as_text, read_table
from rankd_training.io.names import snake_case


def read_unknown(folder: Path, pattern: str, known: Collection[str], encoding: str | None) -> tuple[Table, list[str]]:
    """Read a table that may lack a header. Return it, and the names that were made up for its columns, if any.

    A CSV file lacks a header if its first line has none of the `known` names, and looks like the rows below it. Its
    columns are then named c1, c2 and so on.
    """
    table = read_table(folder, pattern, [name for name in known if name.endswith("_id")], encoding=encoding)
    names = table.frame.columns
    if all(source.layout is None for source in table.sources) or any(snake_case(name) in known for name in names):
        return table, []
    if not any(_is_a_value(re.sub(r"_duplicated_\d+$", "", name), table.frame[name].head(200)) for name in names):
        return table, []
    made_up = [f"c{k + 1}" for k in range(max(len(source.columns) for source in table.sources))]
    return read_table(folder, pattern, (), made_up, encoding), made_up


def _is_a_value(first: str, column: pl.Series) -> bool:
    """Tell whether the first line's cell is data: it has digits, in the places where the cells below have theirs."""
    shape = re.sub(r"\d+", "9", first.strip())
    alike = as_text(column).drop_nulls().str.strip_chars().str.replace_all(r"\d+", "9") == shape
    return "9" in shape and alike.sum() > 0.9 * len(alike)


def recognise_event_columns(table: Table) -> dict[str, str]:
    """Map the made-up names of events without a header to real ones, where the contents show a well-known layout.

    The layouts are MIND's behaviours, MovieLens' ratings, and a label in the first column, as Criteo has it.
    """
    names = table.frame.columns

    def all_match(place: int, pattern: str) -> bool:
        return match_rate(table.frame[names[place]], pattern) == 1

    if len(names) == 5 and all_match(4, LABELLED_LIST):
        return dict(zip(names, ["request_id", "user_id", "timestamp", "history", "impressions"], strict=True))
    if len(names) == 4 and all_match(2, r"^(10|\d)(\.\d)?$") and all_match(3, r"^\d{9,13}$"):
        return dict(zip(names, ["user_id", "item_id", "rating", "timestamp"], strict=True))
    return {names[0]: "label"} if all_match(0, "^[01]$") else {}
