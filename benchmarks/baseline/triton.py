"""A model for Triton's Python backend. Requests bring their tensors ready-made, so it reads no store and no JSON."""

import os

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton

USER, ITEM = [f"u{k}" for k in range(12)], ["item", "cat", *(f"a{k}" for k in range(6))]


class TritonPythonModel:
    def initialize(self, _):
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(os.environ["MODEL"], options, providers=["CPUExecutionProvider"])
        self.wants_history = any(found.name == "hist_item" for found in self.session.get_inputs())

    def execute(self, requests):
        return [triton.InferenceResponse([triton.Tensor("scores", self.scores(request))]) for request in requests]

    def scores(self, request):
        user, items = (triton.get_input_tensor_by_name(request, name).as_numpy() for name in ("user", "items"))
        feed = dict(zip(USER + ITEM, [*user[: len(USER), None].repeat(items.shape[1], 1), *items], strict=True))
        if self.wants_history:
            feed["hist_item"], feed["hist_cat"] = np.tile(user[len(USER) :].reshape(2, 1, -1), (1, items.shape[1], 1))
        return self.session.run(None, feed)[0].ravel()
