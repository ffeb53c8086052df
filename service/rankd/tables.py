"""Evaluation results as tables, which both the terminal and the HTML report show."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Table = tuple[Iterable[str], Iterable[Iterable[Any]]]  # the header and the rows

_SLICE_TITLES = {
    "all": "all test rows",
    "unknown_users": "unknown users",
    "unknown_items": "unknown items",
    "new_users": "new users",
    "new_items": "new items",
    "popularity": "popularity baseline",
}
_METRIC_TITLES = {
    "auc": "AUC",
    "gauc": "GAUC",
    "request_auc": "request AUC",
    "ndcg": "NDCG",
    "mrr": "MRR",
    "log_loss": "log loss",
    "rmse": "RMSE",
    "calibration": "calibration",
}


def format_cell(value: Any) -> str:
    """Format one cell: a float with four decimals, and a missing value as a dash."""
    if value is None:
        return "-"
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def quality_table(slices: Mapping[str, Mapping[str, Any]]) -> Table:
    """Return a row for each slice of the test data, with a column for each metric that any slice has."""
    metrics = [name for name in _METRIC_TITLES if any(found.get(name) is not None for found in slices.values())]
    rows = (
        [_SLICE_TITLES.get(name, name.replace(".", " ")), row["rows"], *map(row.get, metrics)]
        for name, row in slices.items()
    )
    return ["", "rows", *map(_METRIC_TITLES.__getitem__, metrics)], rows


def comparison_table(rows: Sequence[Mapping[str, Any]]) -> Table:
    """Return the table of `rankd compare`, with a row for each model that was trained without an error."""
    columns = {
        "model": ("model", "{}"),
        "type": ("type", "{}"),
        "auc": ("AUC", "{:.4f}"),
        "auc_interval": ("95% interval", "{0[0]:.4f} to {0[1]:.4f}"),
        "gauc": ("GAUC", "{:.4f}"),
        "log_loss": ("log loss", "{:.4f}"),
        "rmse": ("RMSE", "{:.4f}"),
        "rela_impr": ("RelaImpr", "{:+.1%}"),
        "seconds": ("training s", "{:.0f}"),
        "bundle_mb": ("bundle MB", "{:.1f}"),
        "latency_ms": ("ms for 100", "{:.2f}"),
    }
    if not any(row.get("rmse") for row in rows):
        del columns["rmse"]
    cells = (
        [None if row.get(key) is None else layout.format(row[key]) for key, (_, layout) in columns.items()]
        for row in rows
        if not row["error"]
    )
    return [title for title, _ in columns.values()], cells
