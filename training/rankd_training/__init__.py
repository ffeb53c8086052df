"""Training for rankd, installed by the extra `rankd[train]`."""

from importlib import import_module
from typing import TYPE_CHECKING

import rankd  # noqa: F401  (it switches onnxruntime's telemetry off, before any module here imports that)

if TYPE_CHECKING:
    from rankd_training.jobs.frames import train_frames

__all__ = ["train_frames"]


def __getattr__(name: str) -> object:
    if name in __all__:  # lazily, so that importing a part does not import them all
        return getattr(import_module("rankd_training.jobs.frames"), name)
    raise AttributeError(f"module 'rankd_training' has no attribute {name!r}")
