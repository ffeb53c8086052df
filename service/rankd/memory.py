"""Measuring free memory and tuning the allocator. A page fault costs more than most of the work done on that page."""

import ctypes
import math
import mmap
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LIBC = ctypes.CDLL(None)
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # parameter numbers of glibc's mallopt
_PROCESS, _CGROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")


def free_memory() -> int:
    """Return the bytes that this process may still allocate under the limits of the machine, cgroups and `ulimit`."""
    mapped = resident = data = 0
    with suppress(OSError):  # only Linux has the file
        pages = (_PROCESS / "statm").read_text().split()
        mapped, resident, data = (int(pages[k]) * mmap.PAGESIZE for k in (0, 1, 5))
    free = [limit - resident for limit in (os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, *_cgroup_limits())]
    for kind, used in ((resource.RLIMIT_AS, mapped), (resource.RLIMIT_DATA, data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free.append(limit - used)
    return max(0, min(free))


def _cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's control group and its ancestors, under cgroups v1 and v2."""
    with suppress(OSError):
        for line in (_PROCESS / "cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controller else "memory.max"
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # a group without a limit has no such file, or says "max"
                    yield int((_CGROUPS / controller / folder / name).read_text())


def release_memory() -> None:
    """Give freed memory back to the system. Left to itself, glibc keeps what was freed in the middle of its heap."""
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory.

    It would otherwise give each training step's tensors back to the system, and the next step would fault them in.
    """
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_TRIM_THRESHOLD, 512 * 2**20)


def lazy_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an array of zeros whose memory is allocated in small pages as it is written.

    `np.zeros` asks for huge pages, and the first write to each of those stalls the core for milliseconds.
    """
    if dtype.hasobject or not (size := math.prod(shape) * dtype.itemsize):
        return np.zeros(shape, dtype)
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype).reshape(shape)
