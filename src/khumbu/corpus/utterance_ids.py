"""Assignment of unique utterance ids, and ordering of clips so that each recording is opened once."""

import logging
import os
import pickle
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from khumbu.base.errors import UserError
from khumbu.corpus.clips import Clip, ParseError, ReadOptions, get_split_role
from khumbu.corpus.readers.detection import read_source

log = logging.getLogger(__name__)

_CLIPS_PER_BLOCK = 1000
_UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")
_LOGGED_NOTICE_KINDS = ("unused column", "open segments", "unused row", "unused audio", "channel numbering")


def make_utterance_id(name: str) -> str:
    """Return the file name `name` with whitespace replaced by `_`, and bytes that are not UTF-8 percent-encoded."""
    utterance_id = "_".join(name.split())
    if utterance_id.isascii():
        return utterance_id
    return _UNDECODABLE_BYTE.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", utterance_id)


def hash_span(clip: Clip) -> int:
    """Return a hash of the clip's audio source, start, end and channel. It is valid only within this process."""
    return hash((clip.audio, clip.start, clip.end, clip.channel))


def _make_base_id(clip: Clip) -> str:
    """Return the clip's explicit id, or else its file stem, followed for a segment by its start and end in ms."""
    if clip.id is not None:
        return "_".join(clip.id.split())
    file_name = str(clip.audio).rpartition("/")[2]
    stem = make_utterance_id(os.path.splitext(file_name)[0])  # noqa: PTH122
    if not clip.is_segment:
        return stem
    end_text = "end" if clip.end is None else f"{round(1000 * clip.end):08d}"
    return f"{stem}-{round(1000 * clip.start):08d}-{end_text}"


def find_repeated_values(values: Any) -> set[int]:
    """Return the integers that occur more than once in the one-dimensional array `values`."""
    unique_values, occurrence_counts = np.unique(values, return_counts=True)
    return set(unique_values[occurrence_counts > 1].tolist())


class _ClipSpool:
    """A buffer of clips. Complete recordings are spooled to disk, and segments stay in memory to be sorted."""

    def __init__(self) -> None:
        self._file = TemporaryFile()  # noqa: SIM115
        self._block_count = 0
        self._pending_block = list[tuple[Any, ...]]()
        self._segments = list[Clip]()

    def add_clip(self, clip: Clip) -> None:
        if clip.is_segment:
            self._segments.append(clip)
            return
        self._pending_block.append(tuple(clip))
        if len(self._pending_block) == _CLIPS_PER_BLOCK:
            pickle.dump(self._pending_block, self._file)
            self._pending_block = []
            self._block_count += 1

    def drain_clips(self) -> Iterator[Clip]:
        """Yield the complete recordings in insertion order, then the segments sorted by recording and start time."""
        with self._file as file:
            file.seek(0)
            for _ in range(self._block_count):
                yield from map(Clip._make, pickle.load(file))
        yield from map(Clip._make, self._pending_block)
        yield from sorted(self._segments, key=lambda clip: (str(clip.audio), clip.start))


class UtteranceIdAssigner:
    """Buffers all clips of a source and assigns their ids, in the order that validation requires: test, dev, train."""

    def __init__(self, clips: Iterable[Clip]) -> None:
        self._spools = {role: _ClipSpool() for role in ("test", "dev", "train")}
        self._common_directory = None
        """The longest common directory of the audio of all clips that have no explicit id."""
        id_hashes = array("q")
        audio_hashes = array("q")
        span_hashes = array("q")
        previous_directory = None
        for clip in clips:
            role = get_split_role(clip.split) if clip.split else "train"
            self._spools[role].add_clip(clip)
            span_hashes.append(hash_span(clip))
            id_hashes.append(hash(_make_base_id(clip)))
            audio_hashes.append(hash(clip.audio))
            if clip.id is None:
                directory = str(clip.audio).rpartition("/")[0] or "/"
                if directory != previous_directory:
                    self._common_directory = os.path.commonpath([self._common_directory or directory, directory])
                    previous_directory = directory
        self.clip_count = len(id_hashes)
        self._repeated_id_hashes = find_repeated_values(id_hashes)
        self.repeated_span_hashes = find_repeated_values(span_hashes)
        """The values of `hash_span` that occur for several clips."""
        id_audio_pairs = np.array([id_hashes, audio_hashes]).reshape(2, -1)
        has_repeated_id = np.isin(id_audio_pairs[0], list(self._repeated_id_hashes))
        unique_pairs = np.unique(id_audio_pairs[:, has_repeated_id], axis=1)
        self._colliding_id_hashes = find_repeated_values(unique_pairs[0])
        """The hashes of the base ids that occur with more than one audio source."""

    def assign_ids(self) -> Iterator[tuple[Clip, str | None]]:
        """Yield each clip with its id set, and the location of an earlier clip with the same id, or None.

        Repeated ids that were derived from file names are disambiguated by a directory prefix and a channel suffix.
        """
        first_locations: dict[str, str] = {}
        for spool in self._spools.values():
            for clip in spool.drain_clips():
                utterance_id = _make_base_id(clip)
                if hash(utterance_id) not in self._repeated_id_hashes:
                    yield clip._replace(id=utterance_id), None
                    continue
                if clip.id is None and hash(utterance_id) in self._colliding_id_hashes:
                    directory_names = str(clip.audio).removeprefix(self._common_directory or "").split("/")[:-1]
                    prefixes = [make_utterance_id(name) for name in directory_names if name]
                    utterance_id = "-".join([*prefixes, utterance_id])
                if clip.id is None and clip.channel is not None:
                    utterance_id += f"-ch{clip.channel}"
                yield clip._replace(id=utterance_id), first_locations.get(utterance_id)
                first_locations.setdefault(utterance_id, clip.location)


def _require_clip(row: Clip | ParseError) -> Clip:
    if isinstance(row, ParseError):
        raise UserError(f"{row.location}: {row.reason}")
    return row


def read_clips_with_ids(source: Path, read_options: ReadOptions) -> Iterator[Clip]:
    """Yield the clips of `source` with the ids that an import would assign, without probing their audio.

    Raise UserError at the first parse error or duplicate id. The first notice of each relevant kind is logged.
    """
    unreported_kinds = set(_LOGGED_NOTICE_KINDS)

    def log_notice(location: str, kind: str, reason: str) -> None:
        if kind in unreported_kinds:
            unreported_kinds.remove(kind)
            log.warning("%s: %s", location, reason)

    rows = read_source(source, replace(read_options, report_notice=log_notice))
    for clip, duplicate_location in UtteranceIdAssigner(map(_require_clip, rows)).assign_ids():
        if duplicate_location:
            raise UserError(
                f'{clip.location}: the id "{clip.id}" is already used at {duplicate_location}. Make the ids unique.'
            )
        yield clip
