"""The report as one HTML file, which loads nothing and runs nothing."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import polars as pl

from rankd.durable import replacing
from rankd.tables import Table, comparison_table, quality_table, text_of
from rankd_training.evaluate.report import ModelResults
from rankd_training.samples.dataset import Samples

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff }
body { max-width: 1120px; margin: 2em auto; padding: 0 1em }
h2 { font-size: 1.15em; margin: 1.8em 0 .3em } p { color: #555; margin: .2em 0 .6em } section { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
svg { max-width: 100%; height: auto; vertical-align: top }
td, th { padding: .25em .8em; text-align: right; border-bottom: 1px solid #e4e4e4 }
td:first-child, th:first-child { text-align: left; padding-left: 0; overflow-wrap: anywhere }
</style>"""


def run_of(name: str, samples: Samples, rows: pl.DataFrame, *results: Any) -> ModelResults:
    rows = rows.with_columns(id=samples.item_ids.gather(rows["item"]))
    return ModelResults(name, rows, samples.heads[0].regression, samples.timed, *results)


def write_page(
    path: Path, title: str, runs: Sequence[ModelResults], comparison: Sequence[Mapping[str, Any]] = ()
) -> None:
    """The first of the runs is shown in detail."""
    from rankd_training.evaluate import charts  # matplotlib takes a second, and most runs write no page

    parts = [_HEAD, f"<title>{escape(title)}</title><h1>{escape(title)}</h1>"]

    def section(heading: str, text: str, *contents: str) -> None:
        parts.append(f"<section><h2>{escape(heading)}</h2><p>{escape(text)}</p>{''.join(contents)}</section>")

    if comparison:
        failures = " ".join(f"{row['model']} failed: {row['error']}." for row in comparison if row["error"])
        chart = charts.drawn(partial(charts.against_latency, rows=comparison), 4)
        section("Models", f"On the same test rows. {failures}", _table(comparison_table(comparison)), chart)
    for best in runs[:1]:
        measures = {"rmse": "RMSE"} if best.regression else {"auc": "AUC", "log_loss": "log loss"}
        section(f"Slices: {best.name}", "No row was learned before it was scored.", _table(quality_table(best.slices)))
        if best.epochs:
            curves = {"loss": "training loss"} | ({} if best.regression else {"validation_auc": "validation AUC"})
            found = (
                charts.drawn(partial(charts.learning, runs=runs, key=key, title=name)) for key, name in curves.items()
            )
            section("Learning curves", "The epoch that does best on the validation rows is kept.", *found)
        if best.timed and len(best.rows):
            found = (
                charts.drawn(partial(charts.by_hour, runs=runs, key=key, title=name)) for key, name in measures.items()
            )
            section(
                "Quality by hour",
                "A fall shows how soon a model ages." if best.epochs else "The loop's learning curve.",
                *found,
            )
        section(
            "Calibration",
            "On the dotted line, scores mean what they say.",
            charts.drawn(partial(charts.calibration, runs=runs)),
        )
        if best.importance:
            chart = charts.drawn(partial(charts.importance, run=best), 1 + 0.22 * min(30, len(best.importance)))
            section(f"Field importance: {best.name}", "Fields that stand in for each other both look small.", chart)
        items = best.rows.drop_nulls("id").group_by("id").agg(pl.len(), pl.mean("label", "score"))
        if len(items):
            rows = items.sort("len", "id", descending=[True, False]).head(10).rows()
            section("The most shown items", "", _table((["item", "rows", "mean label", "mean score"], rows)))
    with replacing(path) as draft:
        draft.write_text("\n".join(parts), encoding="utf-8")


def _table(table: Table) -> str:
    def row(tag: str, cells: Iterable[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(text_of(cell))}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row('th', table[0])}{''.join(row('td', cells) for cells in table[1])}</table>"
