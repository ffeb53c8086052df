"""Writing scored rows. The file's extension gives its format."""

import gzip
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankd.durable import replacing
from rankd.errors import RankdError
from rankd.features.formula import Formula
from rankd.features.schema import Schema
from rankd_training.config import Config
from rankd_training.io.columns import Index
from rankd_training.io.data_files import EventTable
from rankd_training.io.files import as_text, file_format
from rankd_training.io.log_shapes import WHEN
from rankd_training.samples.dataset import Samples

_FORMULA = r"^([\t\r]|[\s\p{C}]*[-+=@－＋＝＠])"  # some spreadsheets trim a cell first, or take full-width signs
_NUMBER = r"^ *[-+]([.,]?[0-9][0-9.,]*([eE][-+]?[0-9]+)?%?)? *$"  # or a lone sign


def check_output(path: Path, inputs: list[Path]) -> None:
    """Called before the work, so that a slip does not cost it."""
    if file_format(path) is None or ".dat" in path.suffixes:
        raise RankdError(f"{path}: expected a name that ends in .csv, .tsv, .jsonl or .parquet.")
    if not path.parent.is_dir() or path.is_dir():
        raise RankdError(f"{path}: expected a file in a folder that exists.")
    if path.exists() and any(map(path.samefile, inputs)):
        raise RankdError(f"{path} is also an input; choose another name.")


def with_column(rows: pl.DataFrame, column: pl.Series) -> pl.DataFrame:
    """A column of the same name is kept, as `original_<name>`."""
    name = column.name
    while name in rows.schema:
        name = f"original_{name}"
    return rows.rename({column.name: name}, strict=False).with_columns(column)


def score_columns(heads: NDArray[np.float32], schema: Schema, formula: str | None) -> pl.DataFrame:
    """`score`, and `score_<label>` for each head where the score is not simply the only one."""
    combine = Formula(formula, [head.name for head in schema.heads])
    return prediction_columns(combine(heads), heads, combine)


def prediction_columns(scores: NDArray[np.float32], heads: NDArray[np.float32], formula: Formula) -> pl.DataFrame:
    """The same columns for heads that the formula has already turned into scores."""
    own = {f"score_{name}": heads[:, k] for k, name in enumerate(formula.reported_heads)}
    return pl.DataFrame({"score": scores, **own})


def write_scores(path: Path, rows: pl.DataFrame, scores: pl.DataFrame) -> None:
    frame = reduce(with_column, scores, rows.drop(name for name in rows.columns if name.startswith(WHEN)))
    frame = frame.with_columns(pl.selectors.categorical().cast(pl.String))
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with replacing(path) as draft, opener(draft, "wb") as file:
            if file_format(path) == "csv":
                separator = "\t" if ".tsv" in path.name.lower() else ","
                flat = frame.select(map(_inert, frame))
                flat.columns = _inert(pl.Series(flat.columns)).to_list()
                flat.write_csv(file, separator=separator)
            elif file_format(path) == "parquet":
                frame.select(map(_typed, frame)).write_parquet(file)
            else:
                frame.select(map(_typed, frame)).write_ndjson(file)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise RankdError(f"{path} cannot hold one of the columns ({error}); write .parquet.") from None


def _inert(column: pl.Series) -> pl.Series:
    """A cell that a spreadsheet would run as a formula gets an apostrophe in front. A signed number stays as it is."""
    if column.dtype in (pl.String, pl.Enum, pl.Duration) or column.dtype.is_nested():
        text = as_text(column)
        is_formula = (text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)).fill_null(False)
        return ("'" + text).zip_with(is_formula, text).alias(column.name)
    return column


def _typed(column: pl.Series) -> pl.Series:
    """Text from a CSV file as numbers, where that changes no character of it."""
    if column.dtype == pl.String:
        for dtype in (pl.Int64, pl.Float64):
            numbers = column.cast(dtype, strict=False)
            if numbers.cast(pl.String).equals(column):
                return numbers
    return column


def write_predictions(
    path: Path, config: Config, events: EventTable, samples: Samples, groups: Index, scores: pl.DataFrame
) -> None:
    """In the order of the file. Drawn negatives follow their click, with their own item and a `label` of 0."""
    rows = samples.rows[samples.rows_of(groups)].with_columns(scores).sort("row", maintain_order=True)
    frame = events.table.frame[rows["row"]]
    if not config.data.label:
        of_items = {field.name for field in config.fields if field.side == "item"} & set(frame.columns)
        frame = frame.with_columns(pl.when(~rows["drawn"]).then(pl.col(name)) for name in of_items)
        frame = frame.with_columns(samples.item_ids.gather(rows["item"]).alias(config.data.item_id))
        frame = with_column(frame, rows["label"])
    write_scores(path, events.table.as_named(frame), rows.select(scores.columns))
