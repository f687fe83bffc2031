"""Loading of n-gram LMs by path. An ARPA file is compiled once, and stored in the user's cache directory."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

from khumbu.base.errors import UserError
from khumbu.base.files import get_cache_directory
from khumbu.base.hashing import compute_file_hash, compute_value_hash
from khumbu.lm.arpa_reader import read_arpa
from khumbu.lm.ngram import NGRAM_FORMAT_VERSION, NgramModel
from khumbu.lm.storage import ArrayAllocator

log = logging.getLogger(__name__)

_LOG_THRESHOLD_BYTES = 30_000_000
"""Compilation is logged for files above this size, because it takes a noticeable time."""


def compile_arpa(path: Path, allocator: ArrayAllocator | None = None) -> NgramModel:
    """Compile the ARPA file at `path` without caching, and set the model's `source_hash` to the hash of the file."""
    if path.is_file() and path.stat().st_size > _LOG_THRESHOLD_BYTES:
        log.info("Compiling %s (%.0f MB).", path, path.stat().st_size / 1e6)
    model = read_arpa(path, allocator)
    return replace(model, source_hash=compute_file_hash(path))


def load_ngram(path: Path) -> NgramModel:
    """Load the n-gram LM at `path`: a compiled LM directory, or an ARPA file that may be gzipped.

    The cache entry of an ARPA file is replaced when the file's size, mtime or ctime changes.
    """
    if path.is_dir():
        return NgramModel.load(path)
    if not path.is_file():
        raise UserError(f"{path}: no such LM. Specify an ARPA file, or create one with `khumbu lm train`.")
    file_stat = path.stat()
    lm_cache_directory = get_cache_directory() / "lm"
    versions_directory = lm_cache_directory / compute_value_hash(path.resolve())
    version_hash = compute_value_hash(
        [NGRAM_FORMAT_VERSION, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns]
    )
    compiled_directory = versions_directory / version_hash
    if not compiled_directory.exists():
        model = compile_arpa(path)
        for stale_directory in set(versions_directory.glob("[!.]*")) - {compiled_directory}:
            shutil.rmtree(stale_directory, ignore_errors=True)
        try:
            model.save(compiled_directory)
        except OSError as error:
            log.warning(
                "Cannot cache the compiled LM in %s: %s. Set XDG_CACHE_HOME.", lm_cache_directory, error.strerror
            )
            return model
    return NgramModel.load(compiled_directory)
