"""Recognising what a column holds by matching its values against patterns."""

import polars as pl

from rankd_training.io.files import as_text

DATE = r"^\d{4}[-/.]\d\d?[-/.]\d\d?|^\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{2,4}|^[A-Za-z]{3,9} \d\d?,? \d{4}"
LABELLED_LIST = r"^\S+-[01]( \S+-[01])*$"  # such as "N1-1 N2-0", which is how the MIND data set has its impressions


def match_rate(column: pl.Series, pattern: str) -> float:
    """Return the share of a column's first values that match the pattern. It is 0 for an empty or a nested column."""
    values = column.drop_nulls().head(2000)
    if column.dtype.is_nested() or not len(values):
        return 0
    return float(as_text(values).str.strip_chars().str.contains(pattern).sum() / len(values))
