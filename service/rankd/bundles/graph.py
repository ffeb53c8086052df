"""Running an ONNX graph."""

from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from rankd.features.encoder import Inputs

TABLE, SCORES = "table", "scores"

onnxruntime.disable_telemetry_events()


def open_session(source: Path | bytes, threads: int = 1) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads  # the default takes every core and ignores a container's quota
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_mem_pattern = False  # it keeps a plan for every shape that it has seen
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


class Graph:
    """A network with its embedding table, which is an input: the graph reads the mapped file without a copy."""

    def __init__(self, source: Path | bytes, table: NDArray[np.float32], threads: int = 1) -> None:
        self._session = open_session(source, threads)
        self._table = table

    def scores(self, inputs: Inputs) -> NDArray[np.float32]:
        """Scores [B, N]."""
        scores: NDArray[np.float32] = self._session.run([SCORES], {TABLE: self._table, **inputs})[0]
        return scores
