"""The report's charts, as inline SVG."""

import io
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

_STYLE: Any = {"svg.fonttype": "none", "text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
_STYLE |= {"axes.prop_cycle": cycler(linestyle=["-", "--", ":"]) * matplotlib.rcParams["axes.prop_cycle"]}
_MOST_POINTS, _LEAST_ROWS = 200, 200


def drawn(draw: Callable[[Axes], object], height: float = 3.4, path: Path | None = None) -> str:
    """As SVG, or into a file. Users' text stays text: it is escaped, and never read as a formula."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts will have it
        draw(axes := (figure := Figure(figsize=(9, 6) if path else (5.6, height), layout="constrained")).subplots())
        if len(labels := axes.get_legend_handles_labels()[1]) > 1:
            axes.legend(frameon=False, fontsize="small" if len(labels) < 7 else "xx-small", ncols=1 + len(labels) // 9)
        figure.savefig(path or (text := io.StringIO()), format=None if path else "svg")
    return "" if path else "<svg" + text.getvalue().partition("<svg")[2]


def learning(axes: Axes, runs: Sequence[ModelResults], key: str, title: str) -> None:
    for run in runs:
        axes.plot(range(1, len(run.epochs) + 1), [epoch[key] for epoch in run.epochs], marker=".", label=run.name)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="epoch", ylabel=title)


def calibration(axes: Axes, runs: Sequence[ModelResults]) -> None:
    for run in runs:
        tenths = run.rows.group_by(tenth=(pl.col("score").rank("ordinal") - 1) * 10 // pl.len()).agg(
            pl.mean("score", "label")
        )
        axes.plot(*tenths.sort("tenth").select("score", "label"), marker=".", label=run.name)
    low, high = axes.get_xlim()
    axes.plot([low, high], [low, high], color="0.7", linestyle=":", zorder=0)
    axes.set(xlabel="mean score, in tenths of the rows", ylabel="mean label")


def by_hour(axes: Axes, runs: Sequence[ModelResults], key: str, title: str) -> None:
    """Hours are joined where there would be too many, or too few rows in each."""
    for run in runs:
        hours = np.ptp(run.rows["time"].to_numpy()) // HOUR + 1
        step = HOUR * int(-(-hours // min(_MOST_POINTS, max(1, len(run.rows) // _LEAST_ROWS))))
        parts = sorted(run.rows.group_by(start=pl.col("time") // step * step), key=lambda part: part[0])
        values = [dict(measure(rows, requests=False, regression=run.regression))[key] for _, rows in parts]
        axes.plot(
            np.array([start for (start,), _ in parts], "datetime64[ms]"),
            np.array(values, float),
            marker=".",
            label=run.name,
        )
        axes.set(xlabel=f"UTC, in steps of {step // HOUR} h", ylabel=title)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))


def importance(axes: Axes, run: ModelResults) -> None:
    names, falls = zip(*list(run.importance.items())[:30], strict=True)
    axes.barh(range(len(names)), falls, tick_label=[name if len(name) < 40 else f"{name[:38]}…" for name in names])
    axes.invert_yaxis()
    axes.set(xlabel=f"fall in {'R² / 2' if run.regression else 'AUC'} when rows swap it")


def against_latency(axes: Axes, rows: Sequence[Mapping[str, Any]]) -> None:
    """From the rows of a comparison."""
    key, title = (
        ("rmse", "test RMSE") if any(row.get("rmse") for row in rows) else ("auc", "test AUC, with its 95% interval")
    )
    for row in (row for row in rows if row.get(key) is not None):
        if "latency_ms" not in row:
            axes.axhline(row[key], color="C1", linestyle="--")
            axes.text(0.01, row[key], row["model"], color="C1", va="bottom", transform=axes.get_yaxis_transform())
            continue
        point = row["latency_ms"], row[key]
        axes.vlines(point[0], *row["auc_interval"] or (point[1],) * 2, color="0.8")
        axes.plot(*point, "o", color="C0")
        axes.annotate(row["model"], point, xytext=(5, 3), textcoords="offset points")
    axes.set(xscale="log", xlabel="ms in the network for 100 candidates", ylabel=title)
    for setting in (axes.xaxis.set_major_formatter, axes.xaxis.set_minor_formatter):
        setting(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "125" else "")
