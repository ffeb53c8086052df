"""Checking the paths of a command's outputs, and writing scored rows."""

import gzip
from collections.abc import Iterable
from functools import reduce
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.durable import atomic_write
from rankd.errors import RankdError
from rankd.features.formula import Formula
from rankd.features.schema import Schema
from rankd_training.io.files import as_text, file_format
from rankd_training.io.log_shapes import EVENT_TIME_PREFIX

type OutputKind = Literal["scores", "page", "plot", "config"]

_FORMULA = r"^([\t\r]|[\s\p{C}]*[-+=@－＋＝＠])"  # some spreadsheets trim a cell first, or take full-width signs
_NUMBER = r"^ *[-+]([.,]?[0-9][0-9.,]*([eE][-+]?[0-9]+)?%?)? *$"  # a signed number, or a lone sign


def check_output(path: Path | None, inputs: Iterable[Path] = (), *, kind: OutputKind = "scores") -> None:
    """Refuse an output path that has the wrong extension, lies in no folder, or is one of the `inputs`.

    Commands call this before their work, so that a mistyped path does not waste it. None means no output, and passes.
    """
    if path is None:
        return
    if endings := _expected_endings(path, kind):
        raise RankdError(f"{path}: expected a name that ends in {endings}.")
    if not path.parent.is_dir() or path.is_dir():
        raise RankdError(f"{path}: expected a file in a folder that exists.")
    if path.exists() and any(map(path.samefile, inputs)):
        raise RankdError(f"{path} is also an input; choose another name.")


def _expected_endings(path: Path, kind: OutputKind) -> str | None:
    """Name the extensions that suit this kind of output, or return None if the path's own does. Any suits a config."""
    match kind:
        case "scores" if file_format(path) is None or ".dat" in path.suffixes:
            return ".csv, .tsv, .jsonl or .parquet"
        case "page" if path.suffix.lower() not in (".html", ".htm"):
            return ".html"
        case "plot" if path.suffix.lower() not in (".png", ".svg", ".pdf"):
            return ".png, .svg or .pdf"
    return None


def with_column(rows: pl.DataFrame, column: pl.Series) -> pl.DataFrame:
    """Add a column. If the rows already have one of that name, it is kept as `original_<name>`."""
    name = column.name
    while name in rows.schema:
        name = f"original_{name}"
    return rows.rename({column.name: name}, strict=False).with_columns(column)


def score_columns(heads: NDArray[np.float32], schema: Schema, formula: str | None) -> pl.DataFrame:
    """Return the column `score`. With several heads or a formula, each head also gets a column `score_<label>`."""
    combine = Formula(formula, [head.name for head in schema.heads])
    return prediction_columns(combine(heads), heads, combine)


def prediction_columns(scores: NDArray[np.float32], heads: NDArray[np.float32], formula: Formula) -> pl.DataFrame:
    """Return the same columns for heads that the formula has already turned into scores."""
    own = {f"score_{name}": heads[:, k] for k, name in enumerate(formula.reported_heads)}
    return pl.DataFrame({"score": scores, **own})


def write_scores(path: Path, rows: pl.DataFrame, scores: pl.DataFrame) -> None:
    """Write the rows with their scores, atomically. The file's extension gives its format."""
    hidden = [name for name in rows.columns if name.startswith(EVENT_TIME_PREFIX)]
    frame = reduce(with_column, scores, rows.drop(hidden))
    frame = frame.with_columns(pl.selectors.categorical().cast(pl.String))
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with atomic_write(path) as draft, opener(draft, "wb") as file:
            if file_format(path) == "csv":
                separator = "\t" if ".tsv" in path.name.lower() else ","
                flat = frame.select(map(_escape_formulas, frame))
                flat.columns = _escape_formulas(pl.Series(flat.columns)).to_list()
                flat.write_csv(file, separator=separator)
            elif file_format(path) == "parquet":
                frame.select(map(_restore_numbers, frame)).write_parquet(file)
            else:
                frame.select(map(_restore_numbers, frame)).write_ndjson(file)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise RankdError(f"{path} cannot hold one of the columns ({error}); write .parquet.") from None


def _escape_formulas(column: pl.Series) -> pl.Series:
    """Prevent CSV injection: put an apostrophe before each cell that a spreadsheet would run as a formula.

    A signed number stays as it is.
    """
    if column.dtype in (pl.String, pl.Enum, pl.Duration) or column.dtype.is_nested():
        text = as_text(column)
        is_formula = (text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)).fill_null(False)
        return ("'" + text).zip_with(is_formula, text).alias(column.name)
    return column


def _restore_numbers(column: pl.Series) -> pl.Series:
    """Turn a column of text, as a CSV file gives, into numbers if that changes no character of it."""
    if column.dtype == pl.String:
        for dtype in (pl.Int64, pl.Float64):
            numbers = column.cast(dtype, strict=False)
            if numbers.cast(pl.String).equals(column):
                return numbers
    return column
