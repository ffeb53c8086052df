"""This module writes a trained model as a bundle.

The float32 graph must give torch's scores, or nothing is written. An int8 graph is added if it ranks as well.
"""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from rankd.bundles.bundle import Bundle
from rankd.bundles.graph import Graph, max_difference
from rankd.bundles.manifest import (
    EMBEDDINGS,
    EXPLAIN_GRAPH,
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

EXPORT_TOLERANCE = 1e-5  # the largest difference between the float32 graph's scores and torch's
INT8_AUC_COST = 0.0005  # the most AUC that int8 may lose on any head and still be served
_TRIAL_ROWS = 200_000  # int8 is compared with float32 on at most about this many rows
_CALIBRATION_BATCHES = 16
_BATCH_ROWS = 256


class Int8Trial(TypedDict):
    """The result of comparing the int8 graph with the float32 one, as the manifest's metrics record it."""

    auc_cost: float | None  # the loss of the head that loses most; None if no head can be measured on these rows
    mean_score_change: float
    served: bool


class _ExportedGraph(NamedTuple):
    """A graph that goes into the bundle, with the scores [B, N, H] that it must give for each probe."""

    model: onnx.ModelProto
    probe_scores: list[NDArray[np.float32]]


def write_bundle(trainer: Trainer, validation: Index, folder: Path, facts: dict[str, Any]) -> Bundle:
    """Write the trainer's model to `folder`, and return the bundle, opened as a worker will open it.

    The `validation` groups supply the probes, and calibrate and judge int8. `facts` holds the manifest's fields that
    only the caller knows, such as `created_at`, `probabilities` and `metrics`.
    """
    table = trainer.whole_table().numpy()
    probes = probe_requests(trainer, validation)

    float_model, explaining_model = to_onnx(trainer.scorer, probes[0])
    float_graph = _open(float_model, table)
    torch_scores = _torch_scores(trainer, table, probes)
    _check_against_torch(float_graph, probes, torch_scores)
    graphs: dict[Precision, _ExportedGraph] = {"float32": _ExportedGraph(float_model, torch_scores)}

    trial = None
    if int8_model := quantise(float_model, table, _calibration_batches(trainer, validation)):
        int8_graph = _open(int8_model, table, fused=True)
        trial = _try_int8(trainer, validation, float_graph, int8_graph)
        if trial["served"]:
            graphs["int8"] = _ExportedGraph(int8_model, [int8_graph.heads(probe) for probe in probes])

    for precision, graph in graphs.items():
        onnx.save(graph.model, folder / GRAPHS[precision])
    if explaining_model:
        onnx.save(explaining_model, folder / EXPLAIN_GRAPH)
    places = _write_table(folder, table, trainer)
    np.save(folder / VOCABULARY, trainer.table.vocabulary.ids)
    _write_probes(folder, probes, graphs)
    manifest = Manifest(
        type=trainer.config.type,
        features=trainer.schema,
        precision="int8" if "int8" in graphs else "float32",
        formula=trainer.config.score,
        places=places,
        explains={name: list(point.labels) for name, point in explained(trainer.scorer).items()},
        settings=trainer.config.model_dump(),
        files={path.name: file_hash(path) for path in sorted(folder.iterdir())},
        **facts | {"metrics": facts["metrics"] | {"int8": trial}},
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
    return Bundle(folder, threads=torch.get_num_threads())


def _open(model: onnx.ModelProto, table: NDArray[np.float32], *, fused: bool = False) -> Graph:
    return Graph(model.SerializeToString(), table, torch.get_num_threads(), fused=fused)


def _torch_scores(trainer: Trainer, table: NDArray[np.float32], probes: list[Inputs]) -> list[NDArray[np.float32]]:
    """Score the probes in torch, and refuse a model whose table or scores are not finite."""
    with torch.no_grad():
        scores = [trainer.scorer(torch.from_numpy(table), tensors(probe)).numpy() for probe in probes]
    if not all(np.isfinite(array).all() for array in (table, *scores)):
        raise Diverged("The model gives NaN scores; nothing was published.")
    return scores


def _check_against_torch(graph: Graph, probes: list[Inputs], torch_scores: list[NDArray[np.float32]]) -> None:
    for probe, expected in zip(probes, torch_scores, strict=True):
        difference = max_difference(graph.heads(probe), expected)
        if not difference <= EXPORT_TOLERANCE:  # written so that NaN fails too
            raise RankdError(
                f"The ONNX graph differs from torch by {difference:.2g} at shape {expected.shape[:2]}; "
                "nothing was published."
            )


def _calibration_batches(trainer: Trainer, groups: Index) -> Iterator[Inputs]:
    """Yield the batches from which quantisation learns the range of each layer's input.

    Every fourth batch is repeated as a cold start, with most ids unknown. Such requests are rare in a log and common
    on a bad day, so the ranges must cover them.
    """
    random = np.random.default_rng(0)
    cold_start = FeatureDropout(trainer.schema, dict.fromkeys(trainer.schema.fields, 0.7), 0.5)
    for k, batch in enumerate(islice(trainer.batches.of(groups, _BATCH_ROWS, random), _CALIBRATION_BATCHES)):
        yield batch.inputs
        if k % 4 == 0:
            yield cold_start(batch.inputs, random)


def _try_int8(trainer: Trainer, groups: Index, float_graph: Graph, int8_graph: Graph) -> Int8Trial:
    """Score the same rows with both graphs, and decide whether int8 ranks well enough to be served."""
    stride = 1 + int(trainer.samples.sizes[groups].sum()) // _TRIAL_ROWS
    groups = groups[::stride]
    labels = trainer.samples.targets[trainer.samples.rows_of(groups)]
    float_scores = trainer.batches.heads(groups, float_graph.heads, _BATCH_ROWS)
    int8_scores = trainer.batches.heads(groups, int8_graph.heads, _BATCH_ROWS)
    before = quality(trainer.schema.heads, labels, float_scores)
    after = quality(trainer.schema.heads, labels, int8_scores)
    cost = max((before[name] - after[name] for name in before), default=None)
    change = float(np.abs(float_scores - int8_scores).mean())
    return Int8Trial(auc_cost=cost, mean_score_change=change, served=cost is not None and cost <= INT8_AUC_COST)


def _write_table(folder: Path, table: NDArray[np.float32], trainer: Trainer) -> list[int] | None:
    """Write the embedding table. Return the manifest's `places`, or None if every row has its full width.

    Under `embedding_mb`, a row keeps only the columns whose depth (their index within an embedding) is less than the
    row's width. The columns are then sorted by depth, which makes the kept ones a prefix of each row, and those
    prefixes are stored end to end. `places` gives each column's index in such a stored row.
    """
    # The trainer's table lacks the key column and the reserved rows. Neither is ever cut.
    depths = np.pad(trainer.table.depths, (0, table.shape[1] - len(trainer.table.depths)), constant_values=-1)
    widths = np.pad(trainer.table.widths.numpy(), ((trainer.schema.reserved_rows, 0), (0, 0)), constant_values=np.inf)
    if widths.min() > depths.max():
        np.save(folder / EMBEDDINGS, table)
        return None
    by_depth = np.argsort(depths, kind="stable")
    kept = depths[by_depth] < widths
    row_starts = np.append(0, kept.sum(axis=1).cumsum())
    np.save(folder / EMBEDDINGS, table[:, by_depth][kept])
    np.save(folder / ROW_STARTS, row_starts.astype(np.min_scalar_type(row_starts[-1])))
    return list(np.argsort(by_depth).tolist())


def _write_probes(folder: Path, probes: list[Inputs], graphs: dict[Precision, _ExportedGraph]) -> None:
    """Store probe k's inputs as `k/<input>`, and its expected scores as `k/<precision>`."""
    arrays: dict[str, Any] = {}
    for k, probe in enumerate(probes):
        arrays |= {f"{k}/{name}": array for name, array in probe.items()}
        arrays |= {f"{k}/{precision}": graph.probe_scores[k] for precision, graph in graphs.items()}
    np.savez(folder / PROBES, **arrays)
