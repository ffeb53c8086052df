"""Printing the commands' results, as text or as JSON."""

import json
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.table import Table

from rankd.tables import comparison_table, format_cell, quality_table


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2))


def print_table(headers: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    table = Table(*headers, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(format_cell, row))
    Console(markup=False, highlight=False, emoji=False, width=200).print(table)


def print_quality(metrics: dict[str, Any], probabilities: bool) -> None:
    """Print a model's test metrics, and what int8 quantisation costs it."""
    print_table(*quality_table(metrics["test"]))
    if not probabilities:
        print("Negatives were drawn, so scores order the items but are not probabilities.")
    if (trial := metrics.get("int8")) and trial["auc_cost"] is not None:
        verdict = "is served" if trial["served"] else "is not served"
        print(f"int8 changes validation AUC by {-trial['auc_cost']:+.5f}, and {verdict}.")


def print_training(result: dict[str, Any]) -> None:
    print_quality(result, result["probabilities"])
    if result["loaded"]:
        print_load(result["loaded"])
    if result["forced"]:
        print(f"The gate would have refused it: {result['gate']}.")
    print(f"Published {result['path']} ({result['type']}, {result['precision']}) in {result['seconds']:.0f} s.")
    if result["pinned"]:
        print(f"Version {result['pinned']} is pinned and stays live until `rankd models unpin`.")


def print_load(counts: dict[str, int]) -> None:
    print(
        "Loaded {items:,} items, {users:,} users, {clicks:,} clicks ({new_clicks:,} new)"
        " and {counters:,} counters.".format(**counts)
    )
    if counts["superseded"]:
        print(f"{counts['superseded']:,} records were left alone: the store has a later write than the file.")


def print_restore(counts: dict[str, int]) -> None:
    print(
        "Restored {items:,} items, {users:,} users, {clicks:,} history entries, {links:,} anonymous ids"
        " and {counters:,} counters.".format(**counts)
    )


def print_line(text: str) -> None:
    """Print a line in one write and flush it, so that a log shows it at once and unbroken."""
    print(f"{text}\n", end="", flush=True)


def print_period(report: dict[str, Any]) -> None:
    """Print what the hourly loop did with one period of one model, and why."""
    period = " {rows:,} rows until {end}:".format(**report) if report["end"] else ""
    outcome = " ".join([report["outcome"].replace("_", " "), report["version"] or ""]).strip()
    print_line(f"{report['model']}:{period} {outcome}; {report['reason']}.")


def print_replay(result: dict[str, Any]) -> None:
    print_quality(result, result["probabilities"])
    periods = ", ".join(f"{count} {outcome.replace('_', ' ')}" for outcome, count in result["periods"].items())
    print(f"Periods: {periods}; in {result['seconds']:.0f} s.")


def print_hour(hour: dict[str, Any]) -> None:
    """Print the demo's summary of one simulated hour."""
    print_line(
        "site: {requests} visits and {articles} new articles in the last hour. Click rate so far:"
        " {ranked:.1%} in rankd's order, {random:.1%} in a random order.".format(**hour)
    )


def print_comparison(rows: list[dict[str, Any]]) -> None:
    print_table(*comparison_table(rows))
    for row in rows:
        if row["error"]:
            print(f"{row['model']} failed: {row['error']}.")


def print_evaluation(result: dict[str, Any]) -> None:
    print_table(*quality_table({"rankd": result["rankd"], "your scores": result["logged"]}))
    if interval := result["auc_gain_interval"]:
        print("With 95% confidence, rankd's AUC minus yours is between {:+.4f} and {:+.4f}.".format(*interval))
    if result["rows_without_score"]:
        print('{rows_without_score:,} test rows have no "{column}", and are left out of both.'.format(**result))


def print_check(result: dict[str, Any]) -> None:
    print("{rows:,} rows, with a mean label of {label_rate:.4f}.\n".format(**result))
    rows = (
        [field["side"], field["name"], field["type"], _percent(field["missing"]), _percent(field["unknown"])]
        for field in result["fields"]
    )
    print_table(["side", "feature", "type", "missing", "unknown when held out"], rows)
    if result["over_time"]:
        print()
        print_table(["from", "rows", "mean label"], (stretch.values() for stretch in result["over_time"]))
    print("\nTraining {model} will need about {memory_mb:,} MB, for {values:,} distinct values.".format(**result))
    print("\n".join(result["warnings"]) or "Nothing looks wrong.")


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.1%}"
