"""Running a model's ONNX graph with onnxruntime."""

from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from rankd.bundles.narrow import NarrowTable
from rankd.features.encoder import Inputs

TABLE = "table"  # the input that takes the embedding table
SCORES = "scores"  # the output that gives the heads
EMBEDDED = "embedded."  # the input "embedded.x" takes the table's rows for the row numbers in the input "x"

onnxruntime.disable_telemetry_events()  # in case the program imported onnxruntime before rankd


class Graph:
    """A network and its embedding table. The table is an input, so the graph reads the mapped file without a copy."""

    def __init__(
        self, source: Path | bytes, table: NDArray[np.float32] | NarrowTable, threads: int = 1, *, fused: bool = False
    ) -> None:
        """`fused` says that the export has optimised the graph already, so that onnxruntime must leave it as it is."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads  # the default takes every core and ignores a container's quota
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_mem_pattern = False  # it keeps a plan for every shape that it has seen
        options.log_severity_level = 3
        if fused:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        names = [node.name for node in self._session.get_inputs()]
        self._embedded = {name: name.removeprefix(EMBEDDED) for name in names if name.startswith(EMBEDDED)}
        self._table = table
        self.inputs = set(names) - {TABLE, *self._embedded}  # the names that the caller must supply

    def heads(self, inputs: Inputs) -> NDArray[np.float32]:
        """Predict each of the H heads for B requests with N candidates each, as [B, N, H]."""
        return self.run([SCORES], inputs)[0]

    def run(self, outputs: list[str], inputs: Inputs) -> list[NDArray[np.float32]]:
        """Compute the named outputs."""
        table = self._table
        if isinstance(table, NarrowTable):
            table, inputs = table.expand(inputs)
        feed = {TABLE: table, **inputs}
        for name, rows in self._embedded.items():
            feed[name] = table.take(inputs[rows], 0)
        found: list[NDArray[np.float32]] = self._session.run(outputs, feed)
        return found


def max_difference(found: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
    """The largest difference between two sets of heads [B, N, H], or NaN if either holds one.

    It is a relative difference for a head with values over 1, such as a regression's.
    """
    return float((np.abs(found - expected) / np.abs(expected).max(axis=(0, 1), initial=1)).max())
