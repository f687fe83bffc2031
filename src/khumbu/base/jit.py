"""Decorators that JIT-compile Numba kernels, which release the GIL and are cached on disk."""

import fcntl
import logging
import os
import tempfile
import time
import zlib
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import IO, Any, NamedTuple, TypeVar, cast

import numba
import numpy as np
from llvmlite import binding
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from khumbu.base.arrays import Array
from khumbu.base.files import get_cache_directory
from khumbu.base.paths import PACKAGE_DIRECTORY

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])
to_int64: Callable[[Any], int] = numba.int64  # type: ignore[assignment]
"""Casts an integer to int64 inside a kernel, so that a callee is not recompiled for each integer type."""

_LOCK_TIMEOUT_SECONDS = 120
_numba_config: Any = numba.config


@cache
def _get_kernel_cache_directory() -> Path:
    """Create and return the directory for compiled kernels, in the first writable location.

    Numba invalidates a kernel only when the file that defines it changes, so after an update it would keep calling
    stale code from other files. The directory name therefore contains a checksum of the packages whose kernels are
    called across files. The checksum also covers the CPU model and features, so that heterogeneous nodes never share a
    cache. There are several candidate locations because an installation may be read-only.
    """
    source_paths = sorted(
        path for package in ("ops", "lm", "search") for path in (PACKAGE_DIRECTORY / package).rglob("*.py")
    )
    source_code = b"".join(map(Path.read_bytes, source_paths))
    cpu_description = binding.get_host_cpu_name() + binding.get_host_cpu_features().flatten()
    checksum = zlib.crc32(source_code + cpu_description.encode())
    parent_directories = _numba_config.CACHE_DIR, PACKAGE_DIRECTORY / "__pycache__", get_cache_directory()
    for parent_directory in filter(None, parent_directories):
        directory = Path(parent_directory, f"kernels-{checksum:08x}")
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            if os.access(directory, os.W_OK):
                return directory
    return Path(tempfile.mkdtemp(prefix="khumbu-kernels-"))


@cache
def _log_compilation_once() -> None:
    log.info("Compiling kernels for this machine, which takes several seconds. They are cached for later runs.")


class _LockingFunctionCache(FunctionCache):
    """A Numba cache with a file lock: on a cache miss, one process compiles the kernel while the others wait.

    A cache hit takes no lock.
    """

    _lock_file: IO[str] | None = None

    def _read_cached_overload(self, signature: Any, context: Any) -> Any:
        """Return the cached overload for `signature`, or None.

        Numba's `load_overload` first imports the entire compiler, which takes 0.5 s. A cached kernel needs only the
        runtime.
        """
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)

    def load_overload(self, signature: Any, context: Any) -> Any:
        overload = self._read_cached_overload(signature, context)
        if overload is not None:
            return overload
        self._acquire_lock()
        overload = self._read_cached_overload(signature, context)
        if overload is not None:
            self._release_lock()
        else:
            _log_compilation_once()
        return overload

    def save_overload(self, signature: Any, data: Any) -> None:
        with suppress(OSError):  # If the disk is full, the kernel is recompiled in the next run.
            super().save_overload(signature, data)
        self._release_lock()

    def _acquire_lock(self) -> None:
        """Wait for the kernel's lock. After a timeout, or if locking is unsupported, continue without it."""
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        with suppress(OSError):
            if self._lock_file is None:
                lock_path = Path(self.cache_path, f"{self._impl.filename_base}.lock")
                self._lock_file = lock_path.open("a")
            while time.monotonic() < deadline and not _try_lock(self._lock_file):
                time.sleep(0.1)

    def _release_lock(self) -> None:
        if self._lock_file:
            self._lock_file.close()
            self._lock_file = None


def _try_lock(file: IO[str]) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _compile_with_cache(function: F, **options: Any) -> F:
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", **options)(function)
    original_cache_directory = _numba_config.CACHE_DIR
    _numba_config.CACHE_DIR = str(_get_kernel_cache_directory())
    try:
        dispatcher._cache = _LockingFunctionCache(function)
    finally:
        _numba_config.CACHE_DIR = original_cache_directory
    return cast(F, dispatcher)


def compile_kernel(function: F) -> F:
    """JIT-compile `function`, which must not allocate arrays.

    Numba's runtime (NRT) is disabled, because its reference counting would cost more than the computation whenever
    one small kernel passes its arrays to another.
    """
    return _compile_with_cache(function, _nrt=False)


def compile_vector_kernel(function: F) -> F:
    """JIT-compile `function` like `compile_kernel`, but allow floating-point reassociation, so that loops can use SIMD.

    NaN and infinity keep their IEEE 754 semantics.
    """
    return _compile_with_cache(function, _nrt=False, fastmath={"contract", "reassoc", "nsz"})


class ParallelKernel(NamedTuple):
    """The serial and multithreaded variants of a kernel, each compiled on its first call.

    `serial` does not use OpenMP, so it also works in a forked process.
    """

    serial: Callable[..., None]
    parallel: Callable[..., None]


def compile_parallel_kernel(function: Any) -> ParallelKernel:
    """JIT-compile a function with `prange` loops, for `khumbu.ops.cpu.launch_kernel`."""
    function_copy = FunctionType(function.__code__, function.__globals__)
    function_copy.__qualname__ = f"{function.__qualname__}_parallel"  # Numba's cache is keyed by the qualified name.
    return ParallelKernel(compile_kernel(function), _compile_with_cache(function_copy, parallel=True))


def pack_strings(strings: Collection[bytes]) -> tuple[Array, Array]:
    """Return `(data, offsets)` for kernels, where string `i` is `data[offsets[i] : offsets[i + 1]]`.

    `data` is the uint8 concatenation of `strings`, and `offsets` has shape `(len(strings) + 1,)`.
    """
    data = np.frombuffer(b"".join(strings), np.uint8)
    offsets = np.cumsum([0, *map(len, strings)])
    return data, offsets
