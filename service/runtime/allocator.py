"""Tuning of glibc's allocator. With another C library, these functions do nothing."""

import ctypes

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
MAX_REUSED_BYTES = 32 * 2**20  # a larger allocation gets its own mapping
MAX_IDLE_BYTES = 64 * 2**20
_libc = ctypes.CDLL(None)


def enable_buffer_reuse() -> None:
    """Keep freed image buffers for the next request. Page faults cost as much as decoding."""
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, MAX_REUSED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, MAX_IDLE_BYTES)


def release_free_memory() -> None:
    """Return free heap pages to the kernel, after a large request or a model load."""
    if malloc_trim := getattr(_libc, "malloc_trim", None):
        malloc_trim(0)
