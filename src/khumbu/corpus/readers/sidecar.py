"""Reader for audio files with sidecar transcripts: files in the same directory that have the same stem."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from khumbu.audio.io import AUDIO_SUFFIXES
from khumbu.base.errors import UserError
from khumbu.base.files import read_numbered_lines
from khumbu.corpus.clips import Clip, ParseError, ReadOptions, SourceRows
from khumbu.corpus.readers.directory_roles import DirectoryRoles, assign_directory_roles
from khumbu.corpus.readers.labels import extract_spoken_text, has_wordlike_stem, starts_with_id
from khumbu.corpus.readers.timed import read_subtitles, read_text_grid
from khumbu.corpus.readers.traversal import DirectoryContents, get_suffix, has_audio_content, has_audio_suffix

TIMED_TRANSCRIPT_SUFFIXES = (".srt", ".vtt", ".textgrid")
PLAIN_TRANSCRIPT_SUFFIXES = (".txt", ".lab")
_TRANSCRIPT_SUFFIXES = TIMED_TRANSCRIPT_SUFFIXES + PLAIN_TRANSCRIPT_SUFFIXES
_NON_TRANSCRIPT_STEM = re.compile(r"readme|licen[cs]e|copying|notes?|requirements")


class FileGroup(NamedTuple):
    """The files of one directory that share a stem, such as `talk.wav`, `talk.srt` and `talk.en.srt`."""

    audio_names: list[str]
    """Copies of one recording, sorted by format in the order of AUDIO_SUFFIXES. The first is used."""
    transcript_names: list[str]


def _get_stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def group_files(directory: DirectoryContents) -> list[FileGroup]:
    """Return each recording with its transcripts, and then the transcripts that have no recording."""
    audio_names = defaultdict(list)
    other_names = defaultdict(list)
    transcript_names = []
    for name in directory.file_names:
        if has_audio_suffix(name):
            audio_names[_get_stem(name)].append(name)
        elif get_suffix(name) in _TRANSCRIPT_SUFFIXES:
            transcript_names.append(name)
        else:
            other_names[_get_stem(name)].append(name)
    groups = {}
    for stem, names in audio_names.items():
        sorted_names = sorted(names, key=lambda name: AUDIO_SUFFIXES.index(get_suffix(name)))
        groups[stem] = FileGroup(sorted_names, [])
    stems_by_casefold = {stem.casefold(): stem for stem in groups}
    for name in transcript_names:
        stem = _get_stem(name)
        if stem not in audio_names:
            base_stem = stem.rpartition(".")[0]  # `talk` for `talk.en.srt` or `talk.wav.txt`.
            stem = stems_by_casefold.get(stem.casefold()) or stems_by_casefold.get(base_stem.casefold()) or stem
        if stem not in groups:
            if _NON_TRANSCRIPT_STEM.fullmatch(stem.lower()):
                continue
            detected_audio_names = [
                other_name for other_name in other_names[stem] if has_audio_content(directory.path / other_name)
            ]
            groups[stem] = FileGroup(detected_audio_names, [])
        groups[stem].transcript_names.append(name)
    return list(groups.values())


def _select_transcripts(names: list[str], audio_name: str) -> list[str]:
    """Return the best-ranked of `names`: timed before plain transcripts, then those with exactly the audio's stem."""

    def get_rank(name: str) -> tuple[int, bool]:
        return _TRANSCRIPT_SUFFIXES.index(get_suffix(name)), _get_stem(name) != _get_stem(audio_name)

    if len(names) < 2:
        return names
    best_rank = min(map(get_rank, names))
    return [name for name in names if get_rank(name) == best_rank]


def _read_lines(path: Path) -> list[str]:
    return [line for _, line in read_numbered_lines(path)]


class _DirectoryReader:
    """Reads the file groups of one directory, whose clips get the split and the default speaker in `roles`."""

    def __init__(
        self, directory: Path, groups: Sequence[FileGroup], roles: DirectoryRoles, read_options: ReadOptions
    ) -> None:
        self._directory = directory
        self._groups = groups
        self._roles = roles
        self._read_options = read_options
        self._all_have_ids: bool | None = None

    def _check_all_have_ids(self) -> bool:
        """Return whether every plain transcript starts with its stem, and most continue with other words."""
        paths = [self._directory / name for group in self._groups for name in group.transcript_names]
        word_counts = []
        for path in paths:
            if path.suffix.lower() not in PLAIN_TRANSCRIPT_SUFFIXES:
                continue
            lines = _read_lines(path)
            if not starts_with_id(path, lines):
                return False
            word_counts.append(len(lines[0].split()))
        return 2 * sum(word_count > 1 for word_count in word_counts) > len(word_counts)

    def _has_id(self, path: Path, lines: list[str]) -> bool:
        """Return whether the first word of `lines` is the utterance id rather than a spoken word."""
        if not starts_with_id(path, lines):
            return False
        first_word, *other_words = lines[0].split()
        if not has_wordlike_stem(path) or first_word != path.stem:
            return True
        if self._all_have_ids is None:
            self._all_have_ids = self._check_all_have_ids()
        if other_words and not self._all_have_ids:
            reason = f'"{first_word}" is kept as a spoken word. Remove it if it is the id.'
            self._read_options.report_notice(str(path), "possible label", reason)
        return self._all_have_ids

    def _read_transcript(self, audio_path: str, path: Path) -> Iterator[Clip]:
        self._read_options.record_dependency(path)
        report_notice = self._read_options.report_notice
        split, speaker = self._roles
        suffix = path.suffix.lower()
        if suffix in PLAIN_TRANSCRIPT_SUFFIXES:
            lines = _read_lines(path)
            text = extract_spoken_text(path, lines, self._has_id(path, lines), report_notice)
            yield Clip(str(path), audio_path, text, speaker=speaker, split=split)
            return
        if suffix == ".textgrid":
            tier_name = self._read_options.columns.get("text")
            segments = read_text_grid(path, tier_name, report_notice)
        else:
            segments = read_subtitles(path, report_notice)
        for segment in segments:
            yield Clip(
                segment.location,
                audio_path,
                segment.text,
                speaker=segment.speaker or speaker,
                split=split,
                start=segment.start,
                end=segment.end,
            )

    def read_group(self, group: FileGroup) -> SourceRows:
        """Yield the rows for the preferred audio file and transcript of `group`, and report its other files."""
        audio_name = group.audio_names[0] if group.audio_names else _get_stem(group.transcript_names[0]) + ".wav"
        audio_path = f"{self._directory}/{audio_name}"
        for name in group.audio_names[1:]:
            reason = f"is assumed to be a copy of {audio_name}."
            self._read_options.report_notice(f"{self._directory}/{name}", "unused audio", reason)
        selected_names = _select_transcripts(group.transcript_names, audio_name)
        if len(selected_names) > 1:
            reason = f"its transcript could be {' or '.join(selected_names)}. Remove all but one."
            yield ParseError(audio_path, reason)
            return
        if not selected_names:
            yield Clip(audio_path, audio_path, None, speaker=self._roles.speaker, split=self._roles.split)
            return
        for name in group.transcript_names:
            if name != selected_names[0]:
                reason = f"{selected_names[0]} is used."
                self._read_options.report_notice(f"{self._directory}/{name}", "unused transcript", reason)
        try:
            yield from self._read_transcript(audio_path, self._directory / selected_names[0])
        except UserError as error:
            location, _, reason = str(error).partition(": ")
            yield ParseError(location, reason)


def read_file_groups(
    root: Path, groups_by_directory: dict[Path, list[FileGroup]], read_options: ReadOptions
) -> SourceRows:
    """Yield the rows of all file groups, with splits and speakers inferred from the directory names under `root`."""
    parts_by_directory = {path: path.relative_to(root).parts for path in groups_by_directory}
    roles = assign_directory_roles(root, list(parts_by_directory.values()), read_options.report_notice)
    for path, groups in groups_by_directory.items():
        reader = _DirectoryReader(path, groups, roles[parts_by_directory[path]], read_options)
        for group in groups:
            yield from reader.read_group(group)


def read_recording(path: Path, read_options: ReadOptions) -> SourceRows:
    """Yield the rows of one recording. `path` is its audio file or its timed transcript."""
    directory = path.parent.resolve()
    read_options.record_dependency(directory)
    file_names = sorted(entry.name for entry in directory.iterdir())
    groups = group_files(DirectoryContents(directory, file_names))
    reader = _DirectoryReader(directory, groups, DirectoryRoles(None, None), read_options)
    for group in groups:
        if path.name in group.audio_names:
            yield from reader.read_group(group._replace(audio_names=[path.name]))
        elif path.name in group.transcript_names:
            yield from reader.read_group(group._replace(transcript_names=[path.name]))
