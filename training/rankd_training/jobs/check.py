"""`rankd check`: the data's health, before any training."""

import resource
import sys
from typing import Any

import numpy as np
import polars as pl

from rankd.clock import system_clock
from rankd.features.schema import HASHED, Field
from rankd.features.times import format_time
from rankd.features.vocabulary import Vocabulary
from rankd_training.config import Config
from rankd_training.io.columns import ParsedColumn
from rankd_training.io.data_files import DataFiles, read_log
from rankd_training.io.leaks import leak, total_of_outcomes
from rankd_training.models.scorer import Scorer
from rankd_training.samples.batches import Batches
from rankd_training.samples.dataset import Samples, build_samples
from rankd_training.samples.file_source import FileSource
from rankd_training.samples.schemas import model_schema
from rankd_training.samples.splits import check_versions, split, untested_labels
from rankd_training.samples.statistics import count_ids, fit_schema

_STRETCHES, _SAMPLE = 12, 200_000
_TABLE_COPIES, _NETWORK_COPIES = 8, 16  # weights, Adam's two moments, averages, the best epoch's, and the export's
_WORKING_MB = 450  # a batch's activations, and the exporter


def check(config: Config, name: str | None = None) -> dict[str, Any]:
    """Returns what `rankd check --json` prints. Unknown values are those of the held-out rows that training lacks."""
    log, name = read_log(config), config.model_name(name)
    if log.events is None:
        raise config.error("data.events is needed for a check.")
    schema = model_schema(config, name, log.events.roles.columns)
    parts = split(samples := build_samples(FileSource(log), schema, config.negatives.count, system_clock()))
    schema, held = fit_schema(schema, samples, parts.train), np.concatenate([parts.validation, parts.test])
    check_versions(log, schema, samples, parts.train)
    ids, _ = count_ids(schema, samples, parts.train)
    batches = Batches(samples, schema, Vocabulary(ids, schema.reserved_rows))
    fields = [
        {"name": field.name, "side": field.side, "type": field.type, "missing": _missing(samples, field)}
        | {"unknown": batches.unknown_rate(field, held) if field.type in HASHED else None}
        for field in schema.fields
    ]
    scorer = Scorer(schema, config.models[name])
    floats = _TABLE_COPIES * len(ids) * len(scorer.depths) + _NETWORK_COPIES * sum(
        p.numel() for p in scorer.parameters()
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    without = {
        kind: int((~log.events.roles[kind].cast(pl.String).is_in(file.keys.implode())).sum())
        for kind, file in log.catalogues.items()
        if kind in log.events
    }
    result = {"model": name, "rows": len(log.events.table), "label_rate": float(samples.targets[:, 0].mean())}
    result |= {"fields": fields, "rows_without": without, "over_time": _over_time(samples), "leaks": _leaks(log)}
    return result | {
        "values": len(ids),
        "memory_mb": round(peak + 4 * floats / 1e6 + _WORKING_MB),
        "warnings": [*log.warnings(), *untested_labels(samples, parts), *_warnings(result)],
    }


def _missing(samples: Samples, field: Field) -> float:
    return float(
        (~ParsedColumn(samples.of(field).parsed, samples.codes(field, np.arange(len(samples)))).present).mean()
    )


def _over_time(samples: Samples) -> list[dict[str, Any]]:
    if not samples.timed:
        return []
    start, length = samples.times[0], (samples.times[-1] - samples.times[0]) // _STRETCHES + 1
    rows = samples.rows.select(start=(pl.col("time") - start) // length * length + start, label=samples.targets[:, 0])
    found = rows.group_by("start").agg(rows=pl.len(), label_rate=pl.mean("label")).sort("start").to_dicts()
    return [stretch | {"start": format_time(stretch["start"])} for stretch in found]


def _leaks(log: DataFiles) -> dict[str, str]:
    events, data = log.events, log.config.data
    assert events is not None
    names = [f.name for f in log.config.fields if f.name in events.table and f.name not in (data.user_id, data.item_id)]
    labels = events.roles["label"].head(_SAMPLE) if data.label else None
    found = {name: leak(events.table.frame[name].head(_SAMPLE), labels) for name in names}
    for kind, file in log.catalogues.items():
        own = (f.name for f in log.config.fields if f.side == kind and f.name in file.table and file.updated_at is None)
        found |= {name: total_of_outcomes(name) for name in own}
    return {name: reason for name, reason in found.items() if reason}


def _warnings(result: dict[str, Any]) -> list[str]:
    found = [f'"{name}" may leak: {reason}.' for name, reason in result["leaks"].items()]
    found += [f"{n:,} events have no row in the {kind}s' file." for kind, n in result["rows_without"].items() if n]
    found += [
        f'"{f["name"]}" is missing in {f["missing"]:.0%} of the rows.' for f in result["fields"] if f["missing"] > 0.9
    ]
    usual = result["label_rate"]
    for stretch in result["over_time"]:
        if stretch["rows"] * usual > 40 and not usual / 2 < stretch["label_rate"] < usual * 2:
            found.append(
                f"From {stretch['start']} the label rate is {stretch['label_rate']:.4f}; overall, {usual:.4f}."
            )
    return found
