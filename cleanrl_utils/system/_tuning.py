"""Settings of the allocator and of OpenMP that matter when a CPU does the learning."""

import ctypes
import functools
import os
import platform
from collections.abc import Callable


def keep_freed_memory(largest: int = 32 << 20, most: int = 256 << 20) -> None:
    """Stop glibc from handing activations back after each update, only to fault them in again.

    It keeps blocks of up to `largest` bytes, and up to `most` bytes at the top of the heap.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold, m_arena_max = -1, -3, -8
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_threshold, largest)
        libc.mallopt(m_trim_threshold, most)
        libc.mallopt(m_arena_max, 1)  # or each thread would hold on to freed memory of its own


def rest_idle_threads() -> None:
    """After a piece of work, torch's threads spin for a while on cores that others could use."""
    if pause := _openmp_pause():
        pause(1)  # omp_pause_soft


@functools.cache
def _openmp_pause() -> Callable[[int], int] | None:
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all
    except (OSError, AttributeError):  # torch was built with another OpenMP, or an older one
        return None
