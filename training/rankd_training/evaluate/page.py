"""The report as one self-contained HTML file, which loads nothing from the network and runs no script."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import polars as pl

from rankd.durable import atomic_write
from rankd.tables import Table, comparison_table, format_cell, quality_table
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


def collect_results(name: str, samples: Samples, rows: pl.DataFrame, *results: Any) -> ModelResults:
    """Gather what the page shows of one model. `results` are the `slices`, `epochs` and `importance`."""
    rows = rows.with_columns(id=samples.item_ids.gather(rows["item"]))
    return ModelResults(name, rows, samples.heads[0].regression, samples.timed, *results)


def write_page(
    path: Path, title: str, runs: Sequence[ModelResults], comparison: Sequence[Mapping[str, Any]] = ()
) -> None:
    """Write the report. The curves show all the runs, and the tables show the first one.

    `comparison` has the rows of `rankd compare`, if the page is that command's.
    """
    from rankd_training.evaluate import charts  # matplotlib takes a second to import, and most runs write no page.

    parts = [_HEAD, f"<title>{escape(title)}</title><h1>{escape(title)}</h1>"]
    if comparison:
        failures = " ".join(f"{row['model']} failed: {row['error']}." for row in comparison if row["error"])
        table = _table(comparison_table(comparison))
        chart = charts.render_chart(partial(charts.plot_against_latency, rows=comparison), 4)
        parts.append(_section("Models", f"On the same test rows. {failures}", table, chart))
    if runs:
        parts += _result_sections(runs)
    with atomic_write(path) as draft:
        draft.write_text("\n".join(parts), encoding="utf-8")


def _result_sections(runs: Sequence[ModelResults]) -> Iterator[str]:
    from rankd_training.evaluate import charts  # It is imported late here too, for the same reason.

    def chart_for_each(plot: Callable[..., None], titles: dict[str, str]) -> list[str]:
        return [charts.render_chart(partial(plot, runs=runs, key=key, title=title)) for key, title in titles.items()]

    best = runs[0]
    table = _table(quality_table(best.slices))
    yield _section(f"Slices: {best.name}", "No row was learned before it was scored.", table)
    if best.epochs:
        titles = {"loss": "training loss"} | ({} if best.regression else {"validation_auc": "validation AUC"})
        curves = chart_for_each(charts.plot_learning_curves, titles)
        yield _section("Learning curves", "The epoch that does best on the validation rows is kept.", *curves)
    if best.timed and len(best.rows):
        titles = {"rmse": "RMSE"} if best.regression else {"auc": "AUC", "log_loss": "log loss"}
        text = "A fall shows how soon a model ages." if best.epochs else "The loop's learning curve."
        yield _section("Quality by hour", text, *chart_for_each(charts.plot_by_hour, titles))
    chart = charts.render_chart(partial(charts.plot_calibration, runs=runs))
    yield _section("Calibration", "On the dotted line, scores mean what they say.", chart)
    if best.importance:
        height = 1 + 0.22 * min(charts.MAX_FIELDS, len(best.importance))
        chart = charts.render_chart(partial(charts.plot_importance, run=best), height)
        yield _section(f"Field importance: {best.name}", "Fields that stand in for each other both look small.", chart)
    items = best.rows.drop_nulls("id").group_by("id").agg(pl.len(), pl.mean("label", "score"))
    if len(items):
        rows = items.sort("len", "id", descending=[True, False]).head(10).rows()
        yield _section("The most shown items", "", _table((["item", "rows", "mean label", "mean score"], rows)))


def _section(heading: str, text: str, *contents: str) -> str:
    """Make one section. The heading and the text are escaped, and the contents are HTML already."""
    return f"<section><h2>{escape(heading)}</h2><p>{escape(text)}</p>{''.join(contents)}</section>"


def _table(table: Table) -> str:
    def row(tag: str, cells: Iterable[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(format_cell(cell))}</{tag}>" for cell in cells) + "</tr>"

    header, body = table
    return f"<table>{row('th', header)}{''.join(row('td', cells) for cells in body)}</table>"
