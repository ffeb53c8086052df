"""The report's charts, as inline SVG."""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator

from rankd.clock import HOUR
from rankd_training.evaluate.metrics import measure
from rankd_training.evaluate.report import ModelResults

_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":"]) * matplotlib.rcParams["axes.prop_cycle"],
}
_MAX_POINTS = 200  # of a curve over time
_MIN_ROWS_A_POINT = 200
MAX_FIELDS = 30  # in the chart of field importance


def render_chart(draw: Callable[[Axes], object], height: float = 3.4, path: Path | None = None) -> str:
    """Draw a chart and return it as SVG. With a `path`, write it to that file and return an empty string.

    Text that comes from the user's data is escaped, and is never read as a formula.
    """
    svg = io.StringIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts will have the glyphs that matplotlib's lack.
        figure = Figure(figsize=(9, 6) if path else (5.6, height), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        _, labels = axes.get_legend_handles_labels()
        if len(labels) > 1:
            axes.legend(frameon=False, fontsize="small" if len(labels) < 7 else "xx-small", ncols=1 + len(labels) // 9)
        if path:
            figure.savefig(path)
            return ""
        figure.savefig(svg, format="svg")
    return "<svg" + svg.getvalue().partition("<svg")[2]


def plot_learning_curves(axes: Axes, runs: Sequence[ModelResults], key: str, title: str) -> None:
    """Plot one of the epochs' figures, such as the loss, for each model."""
    for run in runs:
        axes.plot(range(1, len(run.epochs) + 1), [epoch[key] for epoch in run.epochs], marker=".", label=run.name)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="epoch", ylabel=title)


def plot_calibration(axes: Axes, runs: Sequence[ModelResults]) -> None:
    """Plot a reliability diagram: the mean label against the mean score, for each decile of the scores."""
    decile = (pl.col("score").rank("ordinal") - 1) * 10 // pl.len()
    for run in runs:
        means = run.rows.group_by(decile=decile).agg(pl.mean("score", "label")).sort("decile")
        axes.plot(means["score"], means["label"], marker=".", label=run.name)
    low, high = axes.get_xlim()
    axes.plot([low, high], [low, high], color="0.7", linestyle=":", zorder=0)
    axes.set(xlabel="mean score, in tenths of the rows", ylabel="mean label")


def plot_by_hour(axes: Axes, runs: Sequence[ModelResults], key: str, title: str) -> None:
    """Plot a metric over time. A point covers several hours where there would be too many, or too few rows in each."""
    for run in runs:
        hours = np.ptp(run.rows["time"].to_numpy()) // HOUR + 1
        points = min(_MAX_POINTS, max(1, len(run.rows) // _MIN_ROWS_A_POINT))
        step = HOUR * math.ceil(hours / points)
        parts = sorted(run.rows.group_by(start=pl.col("time") // step * step), key=lambda part: part[0])
        starts = np.array([start for (start,), _ in parts], "datetime64[ms]")
        values = [dict(measure(rows, requests=False, regression=run.regression))[key] for _, rows in parts]
        axes.plot(starts, np.array(values, float), marker=".", label=run.name)
        axes.set(xlabel=f"UTC, in steps of {step // HOUR} h", ylabel=title)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))


def plot_importance(axes: Axes, run: ModelResults) -> None:
    """Plot the permutation importance of the most important fields as bars."""
    names, falls = zip(*list(run.importance.items())[:MAX_FIELDS], strict=True)
    axes.barh(range(len(names)), falls, tick_label=[name if len(name) < 40 else f"{name[:38]}…" for name in names])
    axes.invert_yaxis()
    axes.set(xlabel=f"fall in {'R² / 2' if run.regression else 'AUC'} when rows swap it")


def plot_against_latency(axes: Axes, rows: Sequence[Mapping[str, Any]]) -> None:
    """Plot each model's test quality against its latency, from the rows of `rankd compare`.

    A model whose latency was not measured, as LightGBM's is not, is a horizontal line.
    """
    if any(row.get("rmse") for row in rows):
        key, title = "rmse", "test RMSE"
    else:
        key, title = "auc", "test AUC, with its 95% interval"
    for row in rows:
        if (value := row.get(key)) is None:
            continue
        if "latency_ms" not in row:
            axes.axhline(value, color="C1", linestyle="--")
            axes.text(0.01, value, row["model"], color="C1", va="bottom", transform=axes.get_yaxis_transform())
            continue
        latency = row["latency_ms"]
        low, high = row["auc_interval"] or (value, value)
        axes.vlines(latency, low, high, color="0.8")
        axes.plot(latency, value, "o", color="C0")
        axes.annotate(row["model"], (latency, value), xytext=(5, 3), textcoords="offset points")
    axes.set(xscale="log", xlabel="ms in the network for 100 candidates", ylabel=title)
    axes.xaxis.set_major_formatter(_log_tick)
    axes.xaxis.set_minor_formatter(_log_tick)


def _log_tick(value: float, _position: float) -> str:
    """Label only the ticks that start with 1, 2 or 5, so that a logarithmic axis stays readable."""
    return f"{value:g}" if f"{value:e}"[0] in "125" else ""
