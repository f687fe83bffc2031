"""A record of the input files that a stage has read, which lets a later run detect that one of them has changed."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from khumbu.base.files import open_atomic, read_numbered_lines

INPUTS_FILE_NAME = "inputs.jsonl"
"""Each line is `[path, fingerprint]`: `[size, mtime_ns]`, null for a missing file, or the resolved path."""


def _get_file_fingerprint(path: str) -> list[int] | None:
    """Return `[size, mtime_ns]`, following symbolic links, or None if `path` cannot be accessed."""
    try:
        stat_result = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return [stat_result.st_size, stat_result.st_mtime_ns]


def _resolve_path(path: str) -> str:
    """Return the path with symbolic links resolved, or an empty string if it does not exist."""
    return os.path.realpath(path) if os.path.exists(path) else ""  # noqa: PTH110


class InputRecorder:
    """Writes the fingerprints of input paths to an open inputs.jsonl file."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._recorded_targets: set[str] = set()
        self._previous_path = ""

    def record_target(self, path: str | Path) -> None:
        """Record whether `path` exists and what it resolves to, but not its content."""
        # The path is not normalized, since collapsing `..` would bypass a symbolic link.
        absolute_path = os.path.join(os.getcwd(), path)  # noqa: PTH109, PTH118
        if absolute_path not in self._recorded_targets:
            self._recorded_targets.add(absolute_path)
            self._file.write(json.dumps([absolute_path, _resolve_path(absolute_path)]) + "\n")

    def record_file(self, path: str | Path) -> None:
        """Record the size and modification time of a file or directory, or its absence. Call this before reading it."""
        absolute_path = str(path)
        if not os.path.isabs(absolute_path):  # noqa: PTH117
            absolute_path = os.path.join(os.getcwd(), absolute_path)  # noqa: PTH109, PTH118
        if absolute_path == self._previous_path:
            return
        self._previous_path = absolute_path
        try:
            stat_result = os.lstat(absolute_path)
            is_link = stat.S_ISLNK(stat_result.st_mode)
            if is_link:
                fingerprint = _get_file_fingerprint(absolute_path)
            else:
                fingerprint = [stat_result.st_size, stat_result.st_mtime_ns]
        except (OSError, ValueError):
            is_link = False
            fingerprint = None
        self._file.write(json.dumps([absolute_path, fingerprint]) + "\n")
        # Copies can have equal sizes and modification times, so only the resolved path reveals a retargeted link.
        if is_link:
            self.record_target(absolute_path)
        parent_directory = absolute_path.rpartition("/")[0]
        if parent_directory not in self._recorded_targets:
            self.record_target(parent_directory)


@contextmanager
def record_inputs(directory: Path) -> Iterator[InputRecorder]:
    """Yield a recorder for `directory/inputs.jsonl`. Existing entries remain, as a script may run several imports."""
    inputs_path = directory / INPUTS_FILE_NAME
    with open_atomic(inputs_path) as file:
        if inputs_path.exists():
            file.writelines(line + "\n" for _, line in read_numbered_lines(inputs_path))
        yield InputRecorder(file)


def find_changed_input(directory: Path) -> str | None:
    """Return the first path in `directory/inputs.jsonl` whose fingerprint has changed, or None."""
    inputs_path = directory / INPUTS_FILE_NAME
    if not inputs_path.exists():
        return None
    for _, line in read_numbered_lines(inputs_path):
        path, recorded_fingerprint = json.loads(line)
        is_target_entry = isinstance(recorded_fingerprint, str)
        current_fingerprint = _resolve_path(path) if is_target_entry else _get_file_fingerprint(path)
        if current_fingerprint != recorded_fingerprint:
            return path
    return None
