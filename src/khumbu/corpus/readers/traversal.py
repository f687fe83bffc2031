"""Directory tree traversal and audio file detection, for corpus import and for `khumbu transcribe`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from khumbu.audio.ffmpeg import probe_duration
from khumbu.audio.io import AUDIO_SUFFIXES

_SYSTEM_DIRECTORIES = ("__MACOSX", "$RECYCLE.BIN", "RECYCLER", "System Volume Information", "@eaDir", "lost+found")
_AUDIO_SUFFIXES = frozenset(AUDIO_SUFFIXES)


class DirectoryContents(NamedTuple):
    """The sorted names of the visible files in one directory."""

    path: Path
    """The path under the traversal root, with symbolic links unresolved."""
    file_names: list[str]
    error: str | None = None
    """The operating system's error message if the directory cannot be listed."""


def get_suffix(name: str) -> str:
    """Return the lowercase suffix of the file name `name`, including the dot. This is faster than `Path.suffix`."""
    stem, dot, suffix = name.rpartition(".")
    return dot + suffix.lower() if stem else ""


def has_audio_suffix(name: str) -> bool:
    """Return whether the file name `name` ends with one of AUDIO_SUFFIXES, in any letter case."""
    return get_suffix(name) in _AUDIO_SUFFIXES


def has_audio_content(path: Path) -> bool:
    """Return whether FFmpeg finds an audio track in a file whose suffix does not identify it."""
    return path.is_file() and probe_duration(path) is not None


def _list_directory(path: Path) -> tuple[list[str], list[str]]:
    """Return the sorted names of the visible subdirectories, including `.khumbu`, and of the visible files."""
    directory_names = list[str]()
    file_names = list[str]()
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.name == ".khumbu" or not (entry.name.startswith(".") or entry.name in _SYSTEM_DIRECTORIES):
                is_directory = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112
                if is_directory:
                    directory_names.append(entry.name)
                elif entry.name != ".khumbu":
                    file_names.append(entry.name)
    return sorted(directory_names), sorted(file_names)


def walk_directories(root: Path, skip_recipes: bool = False) -> Iterator[DirectoryContents]:
    """Yield `root` and its subdirectories in sorted order, following symbolic links to each directory once.

    Hidden entries and operating systems' trash directories are skipped, and with `skip_recipes` so are khumbu's
    recipe and work directories below `root`.
    """
    real_root = root.resolve()
    visited_paths = set()
    pending_paths = [root]
    while pending_paths:
        path = pending_paths.pop()
        real_path = path.resolve()
        if real_path in visited_paths or (path != root and real_path in real_root.parents):
            continue
        visited_paths.add(real_path)
        try:
            directory_names, file_names = _list_directory(path)
        except OSError as error:
            yield DirectoryContents(path, [], error.strerror)
            continue
        is_recipe = ".khumbu" in directory_names or {"cmd.sh", "run.sh"} <= set(file_names)
        if skip_recipes and is_recipe and path != root:
            continue
        yield DirectoryContents(path, file_names)
        skipped_names = {".khumbu"}
        if skip_recipes and ".khumbu" in directory_names:
            skipped_names |= {"data", "exp"}  # The outputs of a run whose work directory is `root`.
        pending_paths += [path / name for name in reversed(directory_names) if name not in skipped_names]
