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
from rankd.bundles.graph import Graph
from rankd.bundles.manifest import EMBEDDINGS, GRAPHS, MANIFEST, PROBES, VOCABULARY, Manifest, Precision, file_hash
from rankd.errors import RankdError
from rankd.features.encoder import Inputs
from rankd_training.data.columns import Index
from rankd_training.evaluate.metrics import auc
from rankd_training.export.int8 import quantise
from rankd_training.export.onnx_graph import to_onnx
from rankd_training.export.probes import probe_requests
from rankd_training.fit.dropout import Dropout
from rankd_training.fit.stage import tensors
from rankd_training.fit.trainer import Diverged, Trainer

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
    graphs: dict[Precision, onnx.ModelProto] = {"float32": to_onnx(trainer.scorer, probes[0])}
    exact = _open(graphs["float32"], table)
    with torch.no_grad():
        expected = {"float32": [trainer.scorer(torch.from_numpy(table), tensors(p)).numpy() for p in probes]}
    if not all(np.isfinite(array).all() for array in (table, *expected["float32"])):
        raise Diverged("The model gives NaN scores; nothing was published.")
    for probe, scores in zip(probes, expected["float32"], strict=True):
        if not (gap := np.abs(exact.scores(probe) - scores).max()) <= EXPORT_TOLERANCE:
            raise RankdError(
                f"The ONNX graph differs from torch by {gap:.2g} at shape {scores.shape}; nothing was published."
            )
    trial = None
    if small := quantise(graphs["float32"], table, _range_batches(trainer, validation)):
        quick = _open(small, table)
        trial = _judge(trainer, validation, exact, quick)
        if trial["served"]:
            graphs["int8"], expected["int8"] = small, [quick.scores(probe) for probe in probes]
    for precision, graph in graphs.items():
        onnx.save(graph, folder / GRAPHS[precision])
    np.save(folder / EMBEDDINGS, table)
    np.save(folder / VOCABULARY, trainer.table.vocabulary.ids)
    _write_probes(folder, probes, expected)
    manifest = Manifest(
        type=trainer.config.type,
        features=trainer.schema,
        precision="int8" if "int8" in graphs else "float32",
        settings=trainer.config.model_dump(),
        files={path.name: file_hash(path) for path in sorted(folder.iterdir())},
        **facts | {"metrics": facts["metrics"] | {"int8": trial}},
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
    return Bundle(folder, threads=torch.get_num_threads())


def _open(graph: onnx.ModelProto, table: NDArray[np.float32]) -> Graph:
    return Graph(graph.SerializeToString(), table, torch.get_num_threads())


def _range_batches(trainer: Trainer, groups: Index) -> Iterator[Inputs]:
    """Rows to take int8's ranges from. Some are all strangers: that is rare in a log, and common on a bad day."""
    random = np.random.default_rng(0)
    strangers = Dropout(trainer.schema, dict.fromkeys(trainer.schema.fields, 0.7), 0.5)
    for k, batch in enumerate(islice(trainer.batches.of(groups, 256, random), _RANGE_BATCHES)):
        yield batch.inputs
        if k % 4 == 0:
            yield strangers(batch.inputs, random)


def _judge(trainer: Trainer, groups: Index, exact: Graph, quick: Graph) -> Int8Trial:
    groups = groups[:: 1 + int(trainer.samples.sizes[groups].sum()) // _JUDGED_ROWS]
    labels = trainer.samples.labels[trainer.samples.rows_of(groups)]
    full, rounded = (trainer.batches.score(groups, graph.scores, 256) for graph in (exact, quick))
    before, after = auc(labels, full), auc(labels, rounded)
    cost = None if before is None or after is None else before - after
    change = float(np.abs(full - rounded).mean())
    return Int8Trial(auc_cost=cost, mean_score_change=change, served=cost is not None and cost <= INT8_AUC_COST)


def _write_probes(folder: Path, probes: list[Inputs], scores: dict[str, list[NDArray[np.float32]]]) -> None:
    arrays: dict[str, Any] = {}
    for k, probe in enumerate(probes):
        entries = probe | {precision: found[k] for precision, found in scores.items()}
        arrays |= {f"{k}/{name}": array for name, array in entries.items()}
    np.savez(folder / PROBES, **arrays)
