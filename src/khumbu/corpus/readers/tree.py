"""Reader for a directory tree. Each audio file and table in it is either imported or reported in a notice."""

import os
from functools import lru_cache
from pathlib import Path

from khumbu.base.errors import UserError, format_truncated_list
from khumbu.corpus.clips import AudioCommand, Clip, ReadOptions, SourceRows, parse_split_name
from khumbu.corpus.readers.commands import find_command_files
from khumbu.corpus.readers.listings import Listing, find_listings, find_tables, has_header, read_table
from khumbu.corpus.readers.sidecar import FileGroup, group_files, read_file_groups
from khumbu.corpus.readers.traversal import DirectoryContents, has_audio_suffix, walk_directories


def _has_transcribed_audio(groups: list[FileGroup]) -> bool:
    return any(group.audio_names and group.transcript_names for group in groups)


class _UnlistedAudio:
    """The audio files of a tree that no listing has referenced so far."""

    def __init__(self, directories: list[DirectoryContents]) -> None:
        self._resolve_path = lru_cache(maxsize=1 << 16)(os.path.realpath)
        self._names_by_directory: dict[str, set[str]] = {}
        for directory in directories:
            if audio_names := set(filter(has_audio_suffix, directory.file_names)):
                self._names_by_directory[self._resolve_path(str(directory.path))] = audio_names

    def mark_listed(self, audio: str | AudioCommand) -> None:
        """Remove the file `audio`, or the files in its command line, from the unlisted files."""
        if not self._names_by_directory:
            return
        paths = find_command_files(audio) if isinstance(audio, AudioCommand) else [audio]
        for path in paths:
            directory, _, file_name = path.rpartition("/")
            if "\0" in directory:  # `realpath` raises ValueError for a NUL character.
                continue
            if audio_names := self._names_by_directory.get(self._resolve_path(directory)):
                audio_names.discard(file_name)

    def get_names(self, directory: Path) -> set[str]:
        """Return the unlisted audio file names in `directory`. The set is not a copy, and callers may update it."""
        return self._names_by_directory.get(self._resolve_path(str(directory)), set())


class _DirectoryTreeReader:
    """Reads the listings under `root`, and the audio with sidecar transcripts that no listing covers."""

    def __init__(self, root: Path, read_options: ReadOptions) -> None:
        self._root = root
        self._read_options = read_options
        self._directories = list(walk_directories(root, skip_recipes=True))
        self._tables = {directory.path: find_tables(directory) for directory in self._directories}
        for directory in self._directories:
            read_options.record_dependency(directory.path)
            if directory.error:
                read_options.report_notice(str(directory.path), "unreadable directory", f"{directory.error}.")

    def _get_directory_split(self, path: Path) -> str | None:
        return next(filter(None, map(parse_split_name, path.relative_to(self._root).parts)), None)

    def _find_outermost_listings(self) -> dict[Path, list[Listing]]:
        """Return the listings by directory. Subdirectories of these, such as Kaldi's split4/, are not searched."""
        listings_by_directory: dict[Path, list[Listing]] = {}
        for directory in self._directories:
            path = directory.path
            split = self._get_directory_split(path)
            is_import_output = {"cuts.jsonl.gz", "report.json"} <= set(directory.file_names)
            if is_import_output and path != self._root and not split:
                continue
            if listings_by_directory.keys() & path.parents:
                continue
            if listings := find_listings(directory, self._tables[path], self._read_options):
                listings_by_directory[path] = [listing._replace(split=listing.split or split) for listing in listings]
        if len(listings_by_directory) > 1 and not all(map(self._get_directory_split, listings_by_directory)):
            names = format_truncated_list(str(path.relative_to(self._root)) for path in listings_by_directory)
            raise UserError(f"{self._root}: contains several corpora, {names}. Specify one, or each as a source.")
        return listings_by_directory

    def _find_only_table(self) -> list[Listing]:
        """Return the root's only table as a listing, regardless of its name. Raise UserError if several qualify."""
        tables = self._tables[self._root]
        if len(tables) > 1:
            tables = [path for path in tables if has_header(path, self._read_options)] or tables
        if len(tables) > 1:
            names = format_truncated_list(path.name for path in tables)
            raise UserError(f"{self._root}: contains the tables {names}. Specify one, or each as a source.")
        return [Listing(read_table, path, None) for path in tables]

    def _report_unused_files(self, listings: list[Listing]) -> None:
        used_paths = {listing.path for listing in listings}
        used_paths |= {path.with_name(path.name.replace("supervisions", "recordings")) for path in used_paths}
        for directory in self._directories:
            if "wav.scp" in directory.file_names and directory.path not in used_paths:
                self._read_options.report_notice(
                    str(directory.path), "unused table", "this Kaldi directory is not read."
                )
            for path in self._tables[directory.path]:
                if path not in used_paths and path.suffix != ".json":
                    reason = "is not read. To read it, specify it as a source."
                    self._read_options.report_notice(str(path), "unused table", reason)

    def _select_unlisted_groups(
        self, directory: Path, groups: list[FileGroup], unlisted_audio: _UnlistedAudio
    ) -> list[FileGroup]:
        """Return the groups to import from a directory that no listing covers."""
        unlisted_names = unlisted_audio.get_names(directory)
        unlisted_groups = [group for group in groups if unlisted_names.issuperset(group.audio_names)]
        if not _has_transcribed_audio(unlisted_groups):
            return []
        unlisted_names.difference_update(name for group in unlisted_groups for name in group.audio_names)
        return unlisted_groups

    def read_rows(self) -> SourceRows:
        """Yield the rows of the listings, then those of the sidecar transcripts, and report unused files."""
        listings_by_directory = self._find_outermost_listings()
        listings = [listing for listings in listings_by_directory.values() for listing in listings]
        groups_by_directory = {}
        # A listing disables sidecar transcripts in its subtree, and a listing with a split disables them everywhere.
        if not any(listing.split for listing in listings):
            for directory in self._directories:
                if not listings_by_directory.keys() & {directory.path, *directory.path.parents}:
                    groups_by_directory[directory.path] = group_files(directory)
        has_sidecar_transcripts = any(map(_has_transcribed_audio, groups_by_directory.values()))
        if not listings and not has_sidecar_transcripts:
            listings = self._find_only_table()
        self._report_unused_files(listings)
        unlisted_audio = _UnlistedAudio(self._directories if listings else [])
        for listing in listings:
            self._read_options.record_dependency(listing.path)
            for row in listing.reader(listing.path, self._read_options, listing.split):
                if isinstance(row, Clip):
                    unlisted_audio.mark_listed(row.audio)
                yield row
        selected_groups = self._select_all_groups(groups_by_directory, unlisted_audio, listings)
        yield from read_file_groups(self._root, selected_groups, self._read_options)
        for directory in self._directories:
            for name in sorted(unlisted_audio.get_names(directory.path)):
                location = f"{directory.path}/{name}"
                self._read_options.report_notice(location, "unused audio", "no table or manifest lists it.")

    def _select_all_groups(
        self, groups_by_directory: dict[Path, list[FileGroup]], unlisted_audio: _UnlistedAudio, listings: list[Listing]
    ) -> dict[Path, list[FileGroup]]:
        """Return the groups to import by directory, omitting directories without audio and audio in `listings`."""
        selected_groups = {}
        for directory, groups in groups_by_directory.items():
            if not any(group.audio_names for group in groups):
                if not listings:
                    self._report_unused_transcripts(directory, groups)
                continue
            if listings:
                groups = self._select_unlisted_groups(directory, groups, unlisted_audio)
            if groups:
                selected_groups[directory] = groups
        return selected_groups

    def _report_unused_transcripts(self, directory: Path, groups: list[FileGroup]) -> None:
        for group in groups:
            for name in group.transcript_names:
                location = f"{directory}/{name}"
                self._read_options.report_notice(location, "unused transcript", "its directory contains no audio.")


def read_directory_tree(root: Path, read_options: ReadOptions) -> SourceRows:
    """Yield the rows of all listings and sidecar transcripts under `root`."""
    yield from _DirectoryTreeReader(root.resolve(), read_options).read_rows()
