"""File I/O: reading input files with user-facing errors, and writing output files atomically."""

import gzip
import io
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

from khumbu.base.errors import UserError

TEMPORARY_PREFIX = ".khumbu-unfinished-"
"""The name prefix of a file or directory that is being written or deleted."""
MAX_LINE_CHARACTERS = 1 << 24


@contextmanager
def open_input(path: Path, mode: str = "rt") -> Iterator[IO[Any]]:
    """Open `path` for reading, with gzip if its suffix is `.gz`. Text is UTF-8, with or without a BOM.

    Decoding errors, gzip errors and OS errors for `path` are raised as `UserError`.
    """
    open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
    encoding = "utf-8-sig" if "t" in mode else None
    try:
        with open_file(path, mode, encoding=encoding) as file:
            yield file
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: is not a complete gzip file ({error}). Copy or download it again.") from error
    except OSError as error:
        if str(error.filename) != str(path):
            raise
        raise UserError(f"{path}: {error.strerror}. Check the path.") from error


def read_numbered_lines(path: Path, strip: bool = True) -> Iterator[tuple[int, str]]:
    """Yield the 1-based line number and the text of each non-blank line.

    `strip` removes leading and trailing whitespace. Without it, only the newline is removed.
    """
    with open_input(path) as file:
        lines = iter(partial(file.readline, MAX_LINE_CHARACTERS), "")
        for line_number, line in enumerate(lines, 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{path}:{line_number}: the line exceeds the limit of {MAX_LINE_CHARACTERS:,} characters. Split it."
                )
            if "\0" in line:
                raise UserError(f"{path}:{line_number}: is not UTF-8 text (it contains a NUL byte). Save it as UTF-8.")
            if stripped_line := line.strip():
                yield line_number, stripped_line if strip else line.rstrip("\n")


def _make_temporary_path(path: Path) -> Path:
    """Return a unique temporary path in the parent directory of `path`, which is created if it is missing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f"{TEMPORARY_PREFIX}{uuid4().hex[:8]}.{path.name[-40:]}")


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces `path` if the block raises no exception."""
    temporary_path = _make_temporary_path(path)
    try:
        yield temporary_path
        replace_path(temporary_path, path)
    finally:
        remove_path(temporary_path)


@contextmanager
def open_atomic(path: Path, mode: str = "wt") -> Iterator[IO[Any]]:
    """Open `path` for an atomic write, with gzip if its suffix is `.gz`. Text is UTF-8."""
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as raw_file:
        file: Any = raw_file
        if path.suffix.lower() == ".gz":
            # The header has no file name and no timestamp, so that equal content gives byte-identical files.
            file = gzip.GzipFile(filename="", mode="wb", compresslevel=3, fileobj=raw_file, mtime=0)
        if "t" in mode:
            file = io.TextIOWrapper(file, "utf-8")
        with file:
            yield file


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically."""
    with open_atomic(path) as file:
        file.write(text)


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as indented JSON."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    """Return the parsed content of a JSON file. Raise `UserError` if it is unreadable or invalid."""
    with open_input(path) as file:
        text = file.read()
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: is not valid JSON ({error}). Restore or remove it.") from error


def check_format_version(path: Path, format_version: int, max_supported_version: int) -> None:
    """Raise `UserError` if `format_version`, read from `path`, is newer than `max_supported_version`."""
    if format_version > max_supported_version:
        raise UserError(
            f"{path}: has format {format_version}, but this release supports formats up to {max_supported_version}. "
            "Upgrade khumbu."
        )


def replace_path(source: Path, target: Path) -> None:
    """Rename the file or directory `source` to `target`. An existing `target` is deleted only after the rename."""
    if source.is_dir() and target.exists():
        backup_path = target.rename(_make_temporary_path(target))
        source.rename(target)
        remove_path(backup_path)
    else:
        source.replace(target)


def remove_path(path: Path) -> None:
    """Delete a file, symbolic link or directory, if it exists.

    A directory is first renamed to a temporary path, so that a killed process never leaves `path` partially deleted.
    """
    if path.is_dir() and not path.is_symlink():
        if not path.name.startswith(TEMPORARY_PREFIX):
            path = path.rename(_make_temporary_path(path))
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Hard-link `source` to `target`, or copy it if linking fails. The file must never be modified in place."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def get_cache_directory() -> Path:
    """Return khumbu's directory under XDG_CACHE_HOME, which defaults to `~/.cache`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "khumbu"


def escape_spreadsheet_cell(text: str) -> str:
    """Return `text` as a single line, prefixed with `'` if a spreadsheet would parse it as a formula or quoted cell."""
    line = " ".join(text.split())
    if line.startswith(("=", "+", "-", "@", '"')):
        return "'" + line
    return line
