"""Where memory comes from and goes back to. The first touch of a page costs more than most work on it."""

import ctypes
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LIBC = ctypes.CDLL(None)
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # of glibc's mallopt


def release_memory() -> None:
    """glibc keeps what was freed in the middle of its heap."""
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)


def keep_freed_memory() -> None:
    """Or glibc would hand each training step's tensors back to the system, and the next step would fault them in."""
    if setting := getattr(_LIBC, "mallopt", None):
        setting(_MMAP_THRESHOLD, 32 * 2**20)
        setting(_TRIM_THRESHOLD, 512 * 2**20)


def sparse_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """In small pages. numpy asks for huge ones, and the first write to each holds the core for milliseconds."""
    if dtype.hasobject or not (size := math.prod(shape) * dtype.itemsize):
        return np.zeros(shape, dtype)
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype).reshape(shape)
