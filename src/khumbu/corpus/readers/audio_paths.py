"""Resolution of the audio paths in a table to files on disk."""

import os
import re
import unicodedata
from functools import cache, lru_cache
from pathlib import Path

from khumbu.audio.io import AUDIO_SUFFIXES
from khumbu.corpus.clips import ReadOptions

_AUDIO_SUBDIRECTORIES = ("", "clips", "wavs", "wav", "audio", "audios", "audio_files", "recordings")
"""The subdirectories of the table's directory that are searched. The empty name is that directory itself."""
_WINDOWS_ROOT = re.compile(r"[A-Za-z]:[\\/]|\\\\")


def _normalize_name(name: str) -> str:
    """Return a key that is independent of letter case and Unicode normalization form."""
    return unicodedata.normalize("NFC", name).casefold()


def _index_directory(directory: Path) -> dict[str, list[str]]:
    """Return the entry names of `directory`, keyed by normalized name, and for audio files also by normalized stem."""
    names_by_key: dict[str, list[str]] = {}
    if not (os.access(directory, os.R_OK) and directory.is_dir()):
        return names_by_key
    for name in os.listdir(directory):  # noqa: PTH208
        names_by_key.setdefault(_normalize_name(name), []).append(name)
        stem, dot, suffix = name.rpartition(".")
        if dot + suffix.lower() in AUDIO_SUFFIXES:
            names_by_key.setdefault(_normalize_name(stem), []).append(name)
    return names_by_key


class AudioPathResolver:
    """Maps the audio paths in a table to absolute paths.

    A relative path is resolved against `table_directory` and its conventional audio subdirectories, or else against
    the nearest ancestor that contains the path's directory. Letter case, Unicode normalization form and a missing
    audio suffix are tolerated.
    """

    def __init__(self, table_directory: Path, read_options: ReadOptions) -> None:
        self._table_directory = table_directory.absolute()
        self._read_options = read_options
        self._declared_paths: dict[str, str] = {}
        """The normalized Windows path in the table, keyed by the file that it was resolved to."""
        self._get_candidate_directories = lru_cache(maxsize=4096)(self._find_candidate_directories)
        self._record_directory_dependency = cache(read_options.record_dependency)
        self._get_directory_index = lru_cache(maxsize=64)(_index_directory)

    def _find_entry(self, directory: Path, name: str) -> Path | None:
        """Return `directory/name` if it exists, or else the only entry with the same normalized name, or None."""
        self._read_options.record_target(directory / name)
        if os.path.lexists(directory / name):
            return directory / name
        matching_names = self._get_directory_index(directory).get(_normalize_name(name), [])
        if len(matching_names) != 1:
            return None
        self._read_options.record_target(directory / matching_names[0])
        return directory / matching_names[0]

    def _resolve_components(self, base_directory: Path, components: list[str]) -> Path | None:
        """Apply `_find_entry` to each component in turn, starting at `base_directory`. Return None if one fails."""
        path = base_directory
        for component in components:
            entry_path = self._find_entry(path, component)
            if entry_path is None:
                return None
            path = entry_path
        return path

    def _resolve_windows_directory(self, directory: str, components: list[str]) -> Path | None:
        """Resolve a path from another computer to its longest suffix that exists under the table's directory."""
        candidates = (
            self._resolve_components(self._table_directory, components[start_index:])
            for start_index in range(1, len(components) + 1)
        )
        resolved_directory = next(filter(None, candidates), None)
        reason = f"{directory} is resolved to {resolved_directory}."
        self._read_options.report_notice(str(self._table_directory), "resolved path", reason)
        return resolved_directory

    def _resolve_relative_directory(self, components: list[str]) -> list[Path | None]:
        """Resolve `components` against each of _AUDIO_SUBDIRECTORIES, or if all fail, against the nearest ancestor."""
        candidates = []
        for subdirectory in _AUDIO_SUBDIRECTORIES:
            prefixed_components = [subdirectory, *components] if subdirectory else components
            candidates.append(self._resolve_components(self._table_directory, prefixed_components))
        if any(candidates) or not components:
            return candidates
        ancestor_candidates = (self._resolve_components(parent, components) for parent in self._table_directory.parents)
        return [next(filter(None, ancestor_candidates), None)]

    def _find_candidate_directories(self, directory: str) -> list[str]:
        """Return the real paths that the directory part of a declared path may refer to, the most likely first."""
        components = [component for component in re.split(r"[\\/]", directory) if component]
        if _WINDOWS_ROOT.match(directory):
            candidates = [self._resolve_windows_directory(directory, components)]
        elif directory.startswith(("/", "~/")):
            expanded_directory = os.path.expanduser(directory)  # noqa: PTH111
            self._read_options.record_target(expanded_directory)
            candidates = [Path(expanded_directory)]
        else:
            candidates = self._resolve_relative_directory(components)
        return list(dict.fromkeys(os.path.realpath(candidate) for candidate in candidates if candidate))

    def _check_unique_resolution(self, resolved_path: str, declared_path: str) -> None:
        """Raise ValueError if a different declared path has already been resolved to `resolved_path`."""
        normalized_path = _normalize_name(declared_path.replace("\\", "/"))
        earlier_path = self._declared_paths.setdefault(resolved_path, normalized_path)
        if earlier_path != normalized_path:
            raise ValueError(f"{declared_path} and {earlier_path} both resolve to {resolved_path}. Correct the paths.")

    def __call__(self, path: str) -> str:
        """Return the absolute path of the file that `path` refers to. Raise ValueError if `path` is ambiguous.

        If no file matches, the result is `path` joined to the table's directory.
        """
        name_start = max(path.rfind("/"), path.rfind("\\")) + 1
        directories = self._get_candidate_directories(path[:name_start])
        file_name = path[name_start:]
        matching_paths = []
        for directory in directories:
            # Constructing Path objects would take longer than parsing the rest of the row.
            candidate_path = f"{directory}/{file_name}"
            if os.path.isfile(candidate_path):  # noqa: PTH113
                matching_paths.append(candidate_path)
        if not matching_paths:
            for directory in directories:
                matching_names = self._get_directory_index(Path(directory)).get(_normalize_name(file_name), [])
                matching_paths += [f"{directory}/{name}" for name in matching_names]
        if not matching_paths:
            for directory in directories:  # The file may be added later, under any name that would match.
                self._record_directory_dependency(directory)
            return str(self._table_directory / path)
        if len(matching_paths) > 1 and not os.path.isfile(self._table_directory / path):  # noqa: PTH113
            raise ValueError(f"{path} could be {' or '.join(matching_paths)}. Write the complete path.")
        if _WINDOWS_ROOT.match(path):
            self._check_unique_resolution(matching_paths[0], path)
        return matching_paths[0]
