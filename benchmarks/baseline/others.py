"""python others.py DIR: the rest of Torch-RecHub's models that rankd has too, and onnxruntime's stock int8 of each.

Its AFM attends to the pooled pairs and so is another network; BST, EDCN and DeepFFM have no counterpart.
"""

import logging
import sys
import warnings
from pathlib import Path

import torch
from build import DIM, ITEM, USER, export, sparse
from onnxruntime.quantization import quantize_dynamic
from torch_rechub.basic.features import SequenceFeature
from torch_rechub.models.ranking import DCN, DIEN, AutoInt, DCNv2, DeepFM, WideDeep


class ServedDIEN(DIEN):
    """Without the auxiliary loss and the negatives that only it reads, which the exporter then leaves out."""

    def forward(self, x):
        return super().forward(x | {f"neg_{name}": x[f"hist_{name}"] for name in ITEM[:2]})[0]


def sequences(prefix):
    return [SequenceFeature(f"{prefix}_{f.name}", f.vocab_size, DIM, "concat", f.name, 0) for f in sparse(ITEM[:2])]


if __name__ == "__main__":
    warnings.filterwarnings("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    out, fields, mlp = Path(sys.argv[1]), sparse(USER + ITEM), {"dims": [400, 400, 400]}
    models = {
        "deepfm": DeepFM(fields, fields, mlp),
        "wide_deep": WideDeep(fields, fields, mlp),
        "dcn_1": DCN(fields, 3, mlp),
        "dcn": DCNv2(fields, 3, mlp, use_low_rank_mixture=False),
        "autoint": AutoInt(fields, [], num_layers=2, num_heads=2, mlp_params=mlp),
    }
    for name, model in models.items():
        export(model, USER + ITEM, out / f"{name}.onnx")
    dien = ServedDIEN(
        sparse(USER + ITEM[2:]), sequences("hist"), sequences("neg"), sparse(ITEM[:2]), {"dims": [200, 80]}
    )
    export(dien, [*USER, *ITEM, "hist_item", "hist_cat"], out / "dien.onnx")
    for name in ("fibinet", "din", "dien", *models):
        quantize_dynamic(out / f"{name}.onnx", out / f"{name}.int8.onnx", op_types_to_quantize=["MatMul", "Gemm"])
