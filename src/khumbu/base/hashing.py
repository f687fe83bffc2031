"""Hashes of values, files and directories, for change detection. A hash is the first 16 hex digits of a SHA-256."""

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

_JSON_ENCODER = json.JSONEncoder(sort_keys=True, default=str)
_HASH_LENGTH = 16
_MAX_HASHED_FILE_BYTES = 16 << 20


def compute_file_hash(path: Path) -> str:
    """Return the hash of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_HASH_LENGTH]


def _iterate_json_chunks(value: Any) -> Iterator[str]:
    """Yield the JSON encoding of `value` in chunks. An iterator is encoded lazily, as a list."""
    is_list_with_iterator = isinstance(value, list) and any(isinstance(item, Iterator) for item in value)
    if isinstance(value, Iterator) or is_list_with_iterator:
        yield "["
        for index, item in enumerate(value):
            if index > 0:
                yield ", "
            yield from _iterate_json_chunks(item)
        yield "]"
    else:
        yield _JSON_ENCODER.encode(value)


def compute_value_hash(value: Any) -> str:
    """Return the hash of a JSON-serializable value. An iterator hashes like a list, but is never materialized."""
    digest = hashlib.sha256()
    for chunk in _iterate_json_chunks(value):
        digest.update(chunk.encode())
    return digest.hexdigest()[:_HASH_LENGTH]


def compute_path_fingerprint(path: Path) -> str:
    """Return the content hash of a file up to 16 MiB, or the size and modification time of a larger file.

    For any other path, return `compute_tree_fingerprint([path])`.
    """
    if not path.is_file():
        return compute_tree_fingerprint([path])
    file_stat = path.stat()
    if file_stat.st_size <= _MAX_HASHED_FILE_BYTES:
        return compute_file_hash(path)
    return f"{file_stat.st_size} {file_stat.st_mtime_ns}"


def compute_tree_fingerprint(roots: Iterable[Path], excluded_directories: Collection[Path] = ()) -> str:
    """Return a hash of the paths, sizes and modification times of all files under the directories `roots`.

    Hidden entries, unreadable directories and `excluded_directories` are skipped. Symbolic links are followed.
    """
    digest = hashlib.sha256()
    visited_directories = {str(path.resolve()) for path in excluded_directories}
    pending_directories = [str(root.resolve()) for root in roots if root.is_dir()]
    while pending_directories:
        directory = pending_directories.pop()
        if directory in visited_directories or not os.access(directory, os.R_OK | os.X_OK):
            continue
        visited_directories.add(directory)
        for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                pending_directories.append(os.path.realpath(entry.path) if entry.is_symlink() else entry.path)
            elif entry.is_file():
                file_stat = entry.stat()
                digest.update(os.fsencode(f"{entry.path} {file_stat.st_size} {file_stat.st_mtime_ns}\n"))
    return digest.hexdigest()[:_HASH_LENGTH]
