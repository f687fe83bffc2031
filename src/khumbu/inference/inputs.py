"""Expands a command's input paths (audio files, directories and corpora) into utterances with unique ids."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from khumbu.base.errors import UserError, format_truncated_list
from khumbu.corpus.clips import ReadOptions
from khumbu.corpus.cuts import Cut
from khumbu.corpus.readers.traversal import get_suffix, has_audio_content, has_audio_suffix, walk_directories
from khumbu.corpus.utterance_ids import make_utterance_id, read_clips_with_ids
from khumbu.inference.audio_input import AudioExcerpt, AudioInput

log = logging.getLogger(__name__)

_MANIFEST_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".ods", ".jsonl", ".json", ".scp")
_TRANSCRIPT_SUFFIXES = (".txt", ".lab", ".srt", ".vtt", ".ctm", ".textgrid")
_NON_AUDIO_SUFFIXES = (*_MANIFEST_SUFFIXES, *_TRANSCRIPT_SUFFIXES, ".md", ".jpg", ".png", ".pdf")


class InputUtterance(NamedTuple):
    """An audio input with its utterance id, and its transcript if the corpus provides one."""

    id: str
    audio: AudioInput
    text: str | None = None


def read_corpus_utterances(source: Path, read_options: ReadOptions) -> Iterator[InputUtterance]:
    """Yield the utterances of the corpus at `source`. Audio that is the output of a shell command is rejected."""
    for clip in read_clips_with_ids(source, read_options):
        if not isinstance(clip.audio, str):
            raise UserError(
                f"{clip.location}: the audio comes from a command. Use `khumbu data import --allow-commands`."
            )
        audio = Cut(clip.cut) if clip.cut else AudioExcerpt(Path(clip.audio), clip.start, clip.end, clip.channel)
        yield InputUtterance(str(clip.id), audio, clip.text)


def _is_corpus(path: Path) -> bool:
    if path.is_dir():
        return (path / "wav.scp").exists() or any(path.glob("*cuts*.jsonl*"))
    uncompressed_name = path.name.lower().removesuffix(".gz")
    return Path(uncompressed_name).suffix in _MANIFEST_SUFFIXES


def _find_audio_files(root: Path) -> list[Path]:
    """Return the audio files under `root`. A file with an unknown suffix is identified by its content."""
    audio_paths = []
    skipped_paths = []
    for directory in walk_directories(root):
        if directory.error:
            # An unreadable directory is reported later as one failed input, like an unreadable file.
            audio_paths.append(directory.path)
        for file_name in directory.file_names:
            path = directory.path / file_name
            if get_suffix(file_name) in _NON_AUDIO_SUFFIXES:
                continue
            if has_audio_suffix(file_name) or has_audio_content(path):
                audio_paths.append(path)
            else:
                skipped_paths.append(path)
    if skipped_paths:
        log.info("Skipped files that contain no audio: %s.", format_truncated_list(map(str, skipped_paths)))
    if not audio_paths:
        raise UserError(f"{root}: contains no audio files. Check the path.")
    return sorted(audio_paths)


def _make_file_utterances(paths: Iterable[Path]) -> list[InputUtterance]:
    """Return an utterance for each distinct file, with the file's stem as its id.

    Colliding ids are prefixed with the directories below the common parent. If they still collide, the file's suffix is
    appended.
    """
    original_paths = {Path(os.path.normpath(path.absolute())): path for path in paths}
    if not original_paths:
        return []
    common_directory = Path(os.path.commonpath([path.parent for path in original_paths]))
    id_by_path = {path: make_utterance_id(path.stem) for path in original_paths}
    for include_suffix in False, True:
        id_counts = Counter(utterance_id.casefold() for utterance_id in id_by_path.values())
        colliding_paths = [path for path, utterance_id in id_by_path.items() if id_counts[utterance_id.casefold()] > 1]
        for path in colliding_paths:
            directory_names = path.parent.relative_to(common_directory).parts
            file_name = path.name if include_suffix else path.stem
            id_by_path[path] = make_utterance_id("-".join([*directory_names, file_name]))
    return [InputUtterance(id_by_path[path], original_path) for path, original_path in original_paths.items()]


def _deduplicate_ids(utterances: Sequence[InputUtterance]) -> list[InputUtterance]:
    """Append the first unused suffix of -2, -3, ... to each repeated id. Ids are compared case-insensitively."""
    reserved_ids = {utterance.id.casefold() for utterance in utterances}
    assigned_ids: set[str] = set()
    unique_utterances = []
    for utterance in utterances:
        unique_id = utterance.id
        if unique_id.casefold() in assigned_ids:
            suffix_number = 2
            while f"{utterance.id}-{suffix_number}".casefold() in reserved_ids:
                suffix_number += 1
            unique_id = f"{utterance.id}-{suffix_number}"
        unique_utterances.append(utterance._replace(id=unique_id))
        assigned_ids.add(unique_id.casefold())
        reserved_ids.add(unique_id.casefold())
    return unique_utterances


def collect_input_utterances(input_paths: Sequence[Path], read_options: ReadOptions) -> list[InputUtterance]:
    """Return the utterances of the audio files, directories and corpora in `input_paths`, with those of corpora last.

    The ids are unique even on a case-insensitive file system.
    """
    audio_paths: list[Path] = []
    corpus_utterances: list[InputUtterance] = []
    for path in input_paths:
        if _is_corpus(path):
            corpus_utterances += read_corpus_utterances(path, read_options)
        elif path.is_dir():
            audio_paths += _find_audio_files(path)
        else:
            audio_paths.append(path)
    utterances = _make_file_utterances(audio_paths) + corpus_utterances
    if not utterances:
        raise UserError(f"{input_paths[0]}: lists no audio. See docs/corpora.md for the supported formats.")
    return _deduplicate_ids(utterances)
