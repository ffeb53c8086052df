"""Opening a model bundle, checking it, and scoring with it."""

import logging
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.bundles.graph import Graph, max_difference
from rankd.bundles.manifest import (
    EMBEDDINGS,
    EXPLAIN_GRAPH,
    GRAPHS,
    PROBES,
    ROW_STARTS,
    VOCABULARY,
    BrokenBundle,
    Precision,
    check_files,
    read_manifest,
)
from rankd.bundles.narrow import NarrowTable
from rankd.features.encoder import Inputs, RequestEncoder
from rankd.features.formula import Formula
from rankd.features.vocabulary import Vocabulary

log = logging.getLogger("rankd")

TOLERANCE: dict[Precision, float] = {"float32": 1e-4, "int8": 0.01}  # of a probe's scores from those recorded


class Prediction(NamedTuple):
    """What a model says of some candidates, which are usually shaped [B, N]: B requests with N candidates each."""

    heads: NDArray[np.float32]  # […, H]: the prediction for each label
    scores: NDArray[np.float32]  # […]: the ranking score


class Bundle:
    """One model version, opened and ready to score.

    Opening it checks its files' hashes and scores its probes: sample requests whose scores were recorded at export.
    If anything is wrong, that raises BrokenBundle, so a damaged model never serves.
    """

    def __init__(self, folder: Path, *, allow_int8: bool = True, threads: int = 1) -> None:
        self.version = folder.name
        self.manifest = read_manifest(folder)
        self.schema = self.manifest.features
        self.precision: Precision = self.manifest.precision if allow_int8 else "float32"
        try:
            check_files(folder, self.manifest)
            self.vocabulary = Vocabulary(_memory_map(folder / VOCABULARY), self.schema.reserved_rows)
            self._table = self._open_table(folder)
            self.formula = Formula(self.manifest.formula, [head.name for head in self.schema.heads])
            self.graph = self._open_graph(folder, threads)
            # It is read now, since the folder may have been removed by the time that an explanation is asked for.
            self._explain_onnx = (folder / EXPLAIN_GRAPH).read_bytes() if self.manifest.explains else b""
            self.encoder = RequestEncoder(self.schema, self.vocabulary)
            self._check_schema(folder)
        except BrokenBundle:
            raise
        except Exception as error:  # onnxruntime's errors have no narrower base
            raise BrokenBundle(f"{folder} cannot be opened: {error}") from None

    def predict(self, inputs: Inputs) -> Prediction:
        """Run the network, and combine its heads by the score formula. Serving and `rankd score` both score here."""
        heads = self.graph.heads(inputs)
        return Prediction(heads, self.formula(heads))

    @cached_property
    def explain_graph(self) -> Graph:
        """The part of the network that gives field weights and attention. It is opened when it is first needed."""
        return Graph(self._explain_onnx, self._table)

    def _open_table(self, folder: Path) -> NDArray[np.float32] | NarrowTable:
        values: NDArray[np.float32] = _memory_map(folder / EMBEDDINGS)
        if not np.isfinite(values.sum()):  # the probes read only a few rows, and so would not notice
            raise BrokenBundle(f"{folder}: its embeddings hold NaN.")
        narrow = None
        if places := self.manifest.places:
            narrow = NarrowTable(values, _memory_map(folder / ROW_STARTS), np.array(places), self.schema.reserved_rows)
        rows = len(values) if narrow is None else len(narrow.starts) - 1
        if rows != len(self.vocabulary) + self.schema.reserved_rows:
            raise BrokenBundle(f"{folder}: the embeddings do not match the vocabulary and the schema.")
        return values if narrow is None else narrow

    def _open_graph(self, folder: Path, threads: int) -> Graph:
        """Open a graph that passes the probes. If the int8 one does not, `precision` falls back to float32."""
        if self.precision == "int8":
            graph = Graph(folder / GRAPHS["int8"], self._table, threads, fused=True)
            if self._passes_probes(graph, folder):
                return graph
            log.warning("%s: int8 scores are off on this processor; using float32.", folder)
            self.precision = "float32"
        graph = Graph(folder / GRAPHS["float32"], self._table, threads)
        if not self._passes_probes(graph, folder):
            raise BrokenBundle(f"{folder}: its probe requests do not get the scores that it recorded.")
        return graph

    def _passes_probes(self, graph: Graph, folder: Path) -> bool:
        """Say whether the graph gives the probes their recorded scores. This also warms it up for traffic."""
        probes: dict[str, Inputs] = defaultdict(dict)
        with np.load(folder / PROBES) as arrays:
            for key, array in arrays.items():
                number, name = key.split("/")
                probes[number][name] = array
        for probe in probes.values():
            heads = graph.heads({name: array for name, array in probe.items() if name not in GRAPHS})
            if not max_difference(heads, probe[self.precision]) <= TOLERANCE[self.precision]:  # NaN fails too
                return False
        return bool(probes)

    def _check_schema(self, folder: Path) -> None:
        """Check that the graph takes what the encoder makes. The probes are stored encoded, and so cannot show it."""
        blank = self.encoder.blank()
        if lacking := self.graph.inputs - blank.keys():
            raise BrokenBundle(f"{folder}: its graph reads {', '.join(sorted(lacking))}, which its schema lacks.")
        self.graph.heads(blank)


def _memory_map(path: Path) -> Any:
    """Map an array's file, so that all workers share one copy of it."""
    return np.asarray(np.load(path, mmap_mode="r"))
