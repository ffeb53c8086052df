"""`rankd check`: report on the data's health, before any training."""

import resource
import sys
from typing import Any

import numpy as np
import polars as pl

from rankd.clock import system_clock
from rankd.features.schema import HASHED_TYPES, Field
from rankd.features.times import format_time
from rankd.features.vocabulary import Vocabulary
from rankd_training.config import Config
from rankd_training.io.columns import Index, ParsedColumn
from rankd_training.io.event_tables import EventTable
from rankd_training.io.leaks import aggregate_leak_reason, leak_reason
from rankd_training.models.scorer import Scorer
from rankd_training.samples.batches import Batches
from rankd_training.samples.data_files import DataFiles, read_log
from rankd_training.samples.dataset import Samples, build_samples
from rankd_training.samples.file_source import FileSource
from rankd_training.samples.schemas import model_schema
from rankd_training.samples.splits import check_updated_at, split, untested_labels
from rankd_training.samples.statistics import count_ids, fit_schema

_INTERVALS = 12  # the log's time is cut into this many, to show how the label rate drifts
_SAMPLE_ROWS = 200_000  # leaks are looked for in the first rows
# Training holds this many copies of each weight: itself, Adam's two moments, averages, the best epoch's, the export's.
_TABLE_COPIES = 8
_NETWORK_COPIES = 16
_WORKING_MB = 450  # for a batch's activations, and for the exporter


def check(config: Config, name: str | None = None) -> dict[str, Any]:
    """Prepare the data as training would, and return what `rankd check --json` prints."""
    log = read_log(config)
    name = config.model_name(name)
    if log.events is None:
        raise config.error("data.events is needed for a check.")
    schema = model_schema(config, name, log.events.roles.columns)
    samples = build_samples(FileSource(log), schema, config.negatives.count, system_clock())
    parts = split(samples)
    schema = fit_schema(schema, samples, parts.train)
    check_updated_at(log, schema, samples, parts.train)
    ids, _ = count_ids(schema, samples, parts.train)
    batches = Batches(samples, schema, Vocabulary(ids, schema.reserved_rows))
    held_out = np.concatenate([parts.validation, parts.test])
    fields = [_field_report(batches, field, held_out) for field in schema.fields]
    memory_mb = _training_memory_mb(Scorer(schema, config.models[name]), len(ids))
    result = {
        "model": name,
        "rows": len(log.events.table),
        "label_rate": float(samples.targets[:, 0].mean()),
        "fields": fields,
        "rows_without": _rows_without_record(log, log.events),
        "over_time": _label_rate_over_time(samples),
        "leaks": _leaks(log, log.events),
        "values": len(ids),
        "memory_mb": memory_mb,
    }
    return result | {"warnings": [*log.warnings(), *untested_labels(samples, parts), *_warnings(result)]}


def _field_report(batches: Batches, field: Field, held_out: Index) -> dict[str, Any]:
    """Give a field's share of missing values, and the share of its held-out values that training never saw."""
    missing = _missing_rate(batches.samples, field)
    unknown = batches.unknown_rate(field, held_out) if field.type in HASHED_TYPES else None
    return {"name": field.name, "side": field.side, "type": field.type, "missing": missing, "unknown": unknown}


def _missing_rate(samples: Samples, field: Field) -> float:
    codes = samples.codes(field, np.arange(len(samples)))
    return float((~ParsedColumn(samples.of(field).parsed, codes).present).mean())


def _training_memory_mb(scorer: Scorer, vocabulary_size: int) -> int:
    """Estimate training's peak of memory: what this process has needed so far, plus the model and its working space."""
    table_floats = vocabulary_size * len(scorer.depths)
    network_floats = sum(parameter.numel() for parameter in scorer.parameters())
    floats = _TABLE_COPIES * table_floats + _NETWORK_COPIES * network_floats
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return round(peak_mb + 4 * floats / 1e6 + _WORKING_MB)


def _rows_without_record(log: DataFiles, events: EventTable) -> dict[str, int]:
    """Count the events whose user the users' file lacks, and those whose item the items' file lacks."""
    return {
        kind: int((~events.roles[kind].cast(pl.String).is_in(file.keys.implode())).sum())
        for kind, file in log.catalogues.items()
        if kind in events
    }


def _label_rate_over_time(samples: Samples) -> list[dict[str, Any]]:
    if not samples.timed:
        return []
    start = samples.times[0]
    length = (samples.times[-1] - start) // _INTERVALS + 1
    rows = samples.rows.select(start=(pl.col("time") - start) // length * length + start, label=samples.targets[:, 0])
    found = rows.group_by("start").agg(rows=pl.len(), label_rate=pl.mean("label")).sort("start").to_dicts()
    return [interval | {"start": format_time(interval["start"])} for interval in found]


def _leaks(log: DataFiles, events: EventTable) -> dict[str, str]:
    """Return the reason for each feature that may leak the label."""
    data = log.config.data
    labels = events.roles["label"].head(_SAMPLE_ROWS) if data.label else None
    reasons: dict[str, str | None] = {}
    for field in log.config.fields:
        if field.name in events.table and field.name not in (data.user_id, data.item_id):
            reasons[field.name] = leak_reason(events.table.frame[field.name].head(_SAMPLE_ROWS), labels)
    for kind, file in log.catalogues.items():
        for field in log.config.fields:
            if field.side == kind and field.name in file.table and file.updated_at is None:
                reasons[field.name] = aggregate_leak_reason(field.name)
    return {name: reason for name, reason in reasons.items() if reason}


def _warnings(result: dict[str, Any]) -> list[str]:
    """Put the findings that need the user's attention into words."""
    found = [f'"{name}" may leak: {reason}.' for name, reason in result["leaks"].items()]
    found += [f"{n:,} events have no row in the {kind}s' file." for kind, n in result["rows_without"].items() if n]
    for field in result["fields"]:
        if field["missing"] > 0.9:
            found.append(f'"{field["name"]}" is missing in {field["missing"]:.0%} of the rows.')
    overall = result["label_rate"]
    for interval in result["over_time"]:
        rate = interval["label_rate"]
        expected_positives = interval["rows"] * overall
        if expected_positives > 40 and not overall / 2 < rate < overall * 2:
            found.append(f"From {interval['start']} the label rate is {rate:.4f}; overall, {overall:.4f}.")
    return found
