"""Array allocators for compiling an n-gram LM: in memory, or in memory-mapped files under a memory budget."""

import mmap
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import DTypeLike

from khumbu.base.arrays import Array

_POLL_SECONDS = 0.005
_SORT_BYTES_PER_ROW = 64
# Fractions of the memory budget. The remainder is for the interpreter, the vocabulary and the small arrays.
_SORT_FRACTION = 0.25
_MAPPED_FRACTION = 0.35
_MAX_UNMAPPED_ARRAY_FRACTION = 1 / 128


class ArrayAllocator:
    """Allocates every array in memory, and lets each n-gram order be sorted as a single chunk."""

    max_chunk_rows = sys.maxsize
    """The maximum number of n-grams to process in one chunk."""

    def allocate(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return a zero-initialized array of `shape` and `dtype`."""
        return np.zeros(shape, dtype)


class _MemoryMappedAllocator(ArrayAllocator):
    """Backs large arrays with temporary files, whose pages can be evicted from the resident set at any time."""

    def __init__(self, directory: Path, budget_bytes: float) -> None:
        self.max_chunk_rows = max(1, int(_SORT_FRACTION * budget_bytes / _SORT_BYTES_PER_ROW))
        self._directory = directory
        self._budget_bytes = budget_bytes
        self._mappings = weakref.WeakSet[mmap.mmap]()
        self._lock = threading.Lock()

    def allocate(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if byte_count <= _MAX_UNMAPPED_ARRAY_FRACTION * self._budget_bytes:
            return super().allocate(shape, dtype)
        with TemporaryFile(dir=self._directory) as file:
            os.posix_fallocate(file.fileno(), 0, byte_count)  # A full disk raises OSError here, not SIGBUS later.
            mapping = mmap.mmap(file.fileno(), byte_count)
        with self._lock:
            self._mappings.add(mapping)
        return np.frombuffer(mapping, dtype).reshape(shape)

    def _release_pages(self) -> None:
        """Evict all mapped pages from the resident set. The data remains in the files, and is paged in on access."""
        with self._lock:
            for mapping in self._mappings:
                mapping.madvise(mmap.MADV_DONTNEED)

    def limit_mapped_pages(self, stop_event: threading.Event) -> None:
        """Release mapped pages whenever they exceed `_MAPPED_FRACTION` of the budget, until `stop_event` is set."""
        baseline_bytes = _read_file_backed_bytes()
        max_mapped_bytes = _MAPPED_FRACTION * self._budget_bytes
        while not stop_event.wait(_POLL_SECONDS):
            if self._mappings and _read_file_backed_bytes() - baseline_bytes > max_mapped_bytes:
                self._release_pages()


def _read_file_backed_bytes() -> int:
    """Return the size in bytes of the file-backed part of this process's resident set."""
    shared_page_count = int(Path("/proc/self/statm").read_text().split()[2])
    return shared_page_count * mmap.PAGESIZE


@contextmanager
def open_bounded_allocator(directory: Path, memory_gb: float) -> Iterator[ArrayAllocator]:
    """Yield an allocator that keeps the resident set within `memory_gb`, using temporary files in `directory`."""
    allocator = _MemoryMappedAllocator(directory, memory_gb * 1e9)
    stop_event = threading.Event()
    monitor_thread = threading.Thread(target=allocator.limit_mapped_pages, args=(stop_event,), daemon=True)
    monitor_thread.start()
    try:
        yield allocator
    finally:
        stop_event.set()
        monitor_thread.join()
