"""Running an ONNX graph."""

from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from rankd.bundles.narrow import NarrowTable
from rankd.features.encoder import Inputs

TABLE, SCORES = "table", "scores"
EMBEDDED = "embedded."  # before the name of an input of rows: those rows of the table

onnxruntime.disable_telemetry_events()  # for a program that imported onnxruntime before rankd


class Graph:
    """A network with its embedding table, which is an input: the graph reads the mapped file without a copy."""

    def __init__(
        self, source: Path | bytes, table: NDArray[np.float32] | NarrowTable, threads: int = 1, *, fused: bool = False
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads  # the default takes every core and ignores a container's quota
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_mem_pattern = False  # it keeps a plan for every shape that it has seen
        options.log_severity_level = 3
        if fused:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        names = [found.name for found in self._session.get_inputs()]
        self._embedded = {name: name.removeprefix(EMBEDDED) for name in names if name.startswith(EMBEDDED)}
        self._table, self.inputs = table, set(names) - {TABLE, *self._embedded}

    def heads(self, inputs: Inputs) -> NDArray[np.float32]:
        """[B, N, H]."""
        return self.run([SCORES], inputs)[0]

    def run(self, outputs: list[str], inputs: Inputs) -> list[NDArray[np.float32]]:
        table, inputs = self._table.local(inputs) if isinstance(self._table, NarrowTable) else (self._table, inputs)
        feed = {TABLE: table, **inputs}
        for name, rows in self._embedded.items():
            feed[name] = table.take(inputs[rows], 0)
        found: list[NDArray[np.float32]] = self._session.run(outputs, feed)
        return found


def gap(found: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
    """The largest difference of heads [B, N, H], relative for a head with values over 1. NaN if either has one."""
    return float((np.abs(found - expected) / np.abs(expected).max(axis=(0, 1), initial=1)).max())
