"""Opening a bundle: nothing is returned until its hashes and its probes' scores are right."""

import logging
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rankd.bundles.graph import Graph, gap
from rankd.bundles.manifest import (
    EMBEDDINGS,
    EXPLAINING,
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

TOLERANCE: dict[Precision, float] = {"float32": 1e-4, "int8": 0.01}


def _mapped(path: Path) -> Any:
    return np.asarray(np.load(path, mmap_mode="r"))


class Bundle:
    def __init__(self, folder: Path, *, allow_int8: bool = True, threads: int = 1) -> None:
        self.version = folder.name
        self.manifest = read_manifest(folder)
        self.schema = self.manifest.features
        self.precision: Precision = self.manifest.precision if allow_int8 else "float32"
        try:
            check_files(folder, self.manifest)
            ids, table = _mapped(folder / VOCABULARY), _mapped(folder / EMBEDDINGS)
            rows = len(table)
            if not np.isfinite(table.sum()):  # the probes meet only a few rows
                raise BrokenBundle(f"{folder}: its embeddings hold NaN.")
            if places := self.manifest.places:
                table = NarrowTable(table, _mapped(folder / ROW_STARTS), np.array(places), self.schema.reserved_rows)
                rows = len(table.starts) - 1
            self.formula = Formula(self.manifest.formula, [head.name for head in self.schema.heads])
            self.vocabulary = Vocabulary(ids, self.schema.reserved_rows)
            if rows != len(ids) + self.schema.reserved_rows:
                raise BrokenBundle(f"{folder}: the embeddings do not match the vocabulary and the schema.")
            self.graph = Graph(folder / GRAPHS[self.precision], table, threads, fused=self.precision == "int8")
            if self.precision == "int8" and not self._passes(folder):
                log.warning("%s: int8 scores are off on this processor; using float32.", folder)
                self.precision = "float32"
                self.graph = Graph(folder / GRAPHS["float32"], table, threads)
            if not self._passes(folder):
                raise BrokenBundle(f"{folder}: its probe requests do not get the scores that it recorded.")
            self._table, self._explaining = table, (folder / EXPLAINING).read_bytes() if self.manifest.explains else b""
            self.encoder = RequestEncoder(self.schema, self.vocabulary)
            blank = self.encoder.blank()  # the probes are encoded already, and so say nothing of the schema
            if lacking := self.graph.inputs - blank.keys():
                raise BrokenBundle(f"{folder}: its graph reads {', '.join(sorted(lacking))}, which its schema lacks.")
            self.graph.heads(blank)
        except BrokenBundle:
            raise
        except Exception as error:  # onnxruntime's errors have no narrower base
            raise BrokenBundle(f"{folder} cannot be opened: {error}") from None

    @cached_property
    def explaining(self) -> Graph:
        """Opened when it is first needed."""
        return Graph(self._explaining, self._table)

    def _passes(self, folder: Path) -> bool:
        """Score the probes, which also warms the session up."""
        probes: dict[str, Inputs] = defaultdict(dict)
        with np.load(folder / PROBES) as arrays:
            for key, array in arrays.items():
                probe, name = key.split("/")
                probes[probe][name] = array
        for probe in probes.values():
            heads = self.graph.heads({name: array for name, array in probe.items() if name not in GRAPHS})
            if not gap(heads, probe[self.precision]) <= TOLERANCE[self.precision]:  # false for NaN
                return False
        return bool(probes)
