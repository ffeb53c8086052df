"""How commands present their results."""

import json
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.table import Table

_SLICES = {
    "all": "all test rows",
    "unknown_users": "unknown users",
    "unknown_items": "unknown items",
    "new_users": "new users",
    "new_items": "new items",
    "popularity": "popularity baseline",
}
_MEASURES = {
    "auc": "AUC",
    "gauc": "GAUC",
    "request_auc": "request AUC",
    "ndcg": "NDCG",
    "mrr": "MRR",
    "log_loss": "log loss",
    "rmse": "RMSE",
    "calibration": "calibration",
}


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2))


def print_table(headers: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    table = Table(*headers, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(_cell, row))
    Console(markup=False, highlight=False, emoji=False, width=200).print(table)


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)


def print_quality(metrics: dict[str, Any], probabilities: bool) -> None:
    table = metrics["test"]
    measures = [name for name in _MEASURES if any(found.get(name) is not None for found in table.values())]
    rows = (
        [_SLICES.get(name, name.replace(".", " ")), table[name]["rows"], *map(table[name].get, measures)]
        for name in table
    )
    print_table(["", "rows", *map(_MEASURES.__getitem__, measures)], rows)
    if not probabilities:
        print("Negatives were drawn, so scores order the items but are not probabilities.")
    if (trial := metrics.get("int8")) and trial["auc_cost"] is not None:
        verdict = "is served" if trial["served"] else "is not served"
        print(f"int8 changes validation AUC by {-trial['auc_cost']:+.5f}, and {verdict}.")


def print_training(result: dict[str, Any]) -> None:
    print_quality(result, result["probabilities"])
    print(f"Published {result['path']} ({result['type']}, {result['precision']}) in {result['seconds']:.0f} s.")
    if result["pinned"]:
        print(f"Version {result['pinned']} is pinned and stays live until `rankd models unpin`.")


def print_line(text: str) -> None:
    """At once and in one piece, as a log needs it."""
    print(f"{text}\n", end="", flush=True)


def print_period(report: dict[str, Any]) -> None:
    period = " {rows:,} rows until {end}:".format(**report) if report["end"] else ""
    outcome = " ".join([report["outcome"].replace("_", " "), report["version"] or ""]).strip()
    print_line(f"{report['model']}:{period} {outcome}; {report['reason']}.")


def print_replay(result: dict[str, Any]) -> None:
    print_quality(result, result["probabilities"])
    periods = ", ".join(f"{count} {outcome.replace('_', ' ')}" for outcome, count in result["periods"].items())
    print(f"Periods: {periods}; in {result['seconds']:.0f} s.")


def print_hour(hour: dict[str, Any]) -> None:
    print_line(
        "site: {requests} visits and {articles} new articles in the last hour. Click rate so far:"
        " {ranked:.1%} in rankd's order, {random:.1%} in a random order.".format(**hour)
    )


def print_comparison(rows: list[dict[str, Any]]) -> None:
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
    print_table([title for title, _ in columns.values()], cells)
    for row in (row for row in rows if row["error"]):
        print(f"{row['model']} failed: {row['error']}.")
