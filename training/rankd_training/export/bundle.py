"""Writing a trained model as a bundle, and checking it."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from rankd.bundles.bundle import Bundle
from rankd.bundles.graph import Graph, gap
from rankd.bundles.manifest import (
    EMBEDDINGS,
    EXPLAINING,
    GRAPHS,
    MANIFEST,
    PROBES,
    ROW_STARTS,
    VOCABULARY,
    Manifest,
    Precision,
    file_hash,
)
from rankd.errors import RankdError
from rankd.features.encoder import Inputs
from rankd_training.evaluate.metrics import quality
from rankd_training.export.int8 import quantise
from rankd_training.export.onnx_graph import explained, to_onnx
from rankd_training.export.probes import probe_requests
from rankd_training.fit.dropout import FeatureDropout
from rankd_training.fit.stage import tensors
from rankd_training.fit.trainer import Diverged, Trainer
from rankd_training.io.columns import Index

EXPORT_TOLERANCE = 1e-5
INT8_AUC_COST = 0.0005
_JUDGED_ROWS = 200_000
_RANGE_BATCHES = 16


class Int8Trial(TypedDict):
    auc_cost: float | None
    mean_score_change: float
    served: bool


def write_bundle(trainer: Trainer, validation: Index, folder: Path, facts: dict[str, Any]) -> Bundle:
    """Returns it opened, as a worker will. `facts` are the manifest's `created_at`, `probabilities` and `metrics`."""
    table, probes = trainer.whole_table().numpy(), probe_requests(trainer, validation)
    whole, explaining = to_onnx(trainer.scorer, probes[0])
    graphs: dict[Precision, onnx.ModelProto] = {"float32": whole}
    exact = _open(graphs["float32"], table)
    with torch.no_grad():
        expected = {"float32": [trainer.scorer(torch.from_numpy(table), tensors(p)).numpy() for p in probes]}
    if not all(np.isfinite(array).all() for array in (table, *expected["float32"])):
        raise Diverged("The model gives NaN scores; nothing was published.")
    for probe, scores in zip(probes, expected["float32"], strict=True):
        if not (found := gap(exact.heads(probe), scores)) <= EXPORT_TOLERANCE:
            raise RankdError(
                f"The ONNX graph differs from torch by {found:.2g} at shape {scores.shape[:2]}; nothing was published."
            )
    trial = None
    if small := quantise(graphs["float32"], table, _range_batches(trainer, validation)):
        quick = _open(small, table, fused=True)
        trial = _judge(trainer, validation, exact, quick)
        if trial["served"]:
            graphs["int8"], expected["int8"] = small, [quick.heads(probe) for probe in probes]
    for precision, graph in graphs.items():
        onnx.save(graph, folder / GRAPHS[precision])
    if explaining:
        onnx.save(explaining, folder / EXPLAINING)
    places = _write_table(folder, table, trainer)
    np.save(folder / VOCABULARY, trainer.table.vocabulary.ids)
    _write_probes(folder, probes, expected)
    manifest = Manifest(
        type=trainer.config.type,
        features=trainer.schema,
        precision="int8" if "int8" in graphs else "float32",
        formula=trainer.config.score,
        places=places,
        explains={name: list(tap.labels) for name, tap in explained(trainer.scorer).items()},
        settings=trainer.config.model_dump(),
        files={path.name: file_hash(path) for path in sorted(folder.iterdir())},
        **facts | {"metrics": facts["metrics"] | {"int8": trial}},
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
    return Bundle(folder, threads=torch.get_num_threads())


def _write_table(folder: Path, table: NDArray[np.float32], trainer: Trainer) -> list[int] | None:
    """If some rows are narrow, each is stored up to its depth, and the result is each column's place in such a row."""
    depths = np.pad(trainer.table.depths, (0, table.shape[1] - len(trainer.table.depths)), constant_values=-1)
    widths = np.pad(trainer.table.widths.numpy(), ((trainer.schema.reserved_rows, 0), (0, 0)), constant_values=np.inf)
    if widths.min() > depths.max():
        np.save(folder / EMBEDDINGS, table)
        return None
    order = np.argsort(depths, kind="stable")
    kept = depths[order] < widths
    starts = np.append(0, kept.sum(axis=1).cumsum())
    np.save(folder / EMBEDDINGS, table[:, order][kept])
    np.save(folder / ROW_STARTS, starts.astype(np.min_scalar_type(starts[-1])))
    return list(np.argsort(order).tolist())


def _open(graph: onnx.ModelProto, table: NDArray[np.float32], *, fused: bool = False) -> Graph:
    return Graph(graph.SerializeToString(), table, torch.get_num_threads(), fused=fused)


def _range_batches(trainer: Trainer, groups: Index) -> Iterator[Inputs]:
    """Rows to take int8's ranges from. Some are all strangers: that is rare in a log, and common on a bad day."""
    random = np.random.default_rng(0)
    strangers = FeatureDropout(trainer.schema, dict.fromkeys(trainer.schema.fields, 0.7), 0.5)
    for k, batch in enumerate(islice(trainer.batches.of(groups, 256, random), _RANGE_BATCHES)):
        yield batch.inputs
        if k % 4 == 0:
            yield strangers(batch.inputs, random)


def _judge(trainer: Trainer, groups: Index, exact: Graph, quick: Graph) -> Int8Trial:
    groups = groups[:: 1 + int(trainer.samples.sizes[groups].sum()) // _JUDGED_ROWS]
    labels = trainer.samples.targets[trainer.samples.rows_of(groups)]
    full, rounded = (trainer.batches.heads(groups, graph.heads, 256) for graph in (exact, quick))
    before, after = (quality(trainer.schema.heads, labels, heads) for heads in (full, rounded))
    cost = max((before[name] - after[name] for name in before), default=None)
    change = float(np.abs(full - rounded).mean())
    return Int8Trial(auc_cost=cost, mean_score_change=change, served=cost is not None and cost <= INT8_AUC_COST)


def _write_probes(folder: Path, probes: list[Inputs], scores: dict[str, list[NDArray[np.float32]]]) -> None:
    arrays: dict[str, Any] = {}
    for k, probe in enumerate(probes):
        entries = probe | {precision: found[k] for precision, found in scores.items()}
        arrays |= {f"{k}/{name}": array for name, array in entries.items()}
    np.savez(folder / PROBES, **arrays)
