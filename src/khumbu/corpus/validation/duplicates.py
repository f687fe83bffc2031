"""Detection of audio that is duplicated across splits, which would leak evaluation data."""

import os
import re
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from khumbu.audio.io import Samples, read_audio, resample_audio
from khumbu.base.errors import UserError
from khumbu.corpus.validation.audio_stats import UtteranceInfo

_MAX_OVERLAP_SECONDS = 0.25
"""Adjacent segments may overlap by this duration without being duplicates."""
_MAX_CODEC_DELAY_SECONDS = 0.2
_MAX_EQUAL_TRANSCRIPTS = 8
"""Waveform comparison is slow, so it is skipped for a transcript with more indexed occurrences than this."""
_MIN_COPY_CORRELATION = 0.85
_WINDOW_SECONDS = 1.0
_BAND_LIMITED_SAMPLE_RATE = 4000
_CORRELATION_SAMPLE_RATE = 16000
_NON_WORD = re.compile(r"\W+")


class IndexEntry(NamedTuple):
    """An utterance in an `AudioIndex`, with its split."""

    split: str
    utterance: UtteranceInfo


def _read_window(utterance: UtteranceInfo, offset: float, duration: float) -> Samples:
    """Return `duration` seconds of audio, starting `offset` seconds into the utterance, low-pass filtered at 2 kHz.

    Lossy codecs preserve that band. The result is oversampled so that an integer lag aligns two copies accurately.
    """
    channels = utterance.channels if len(utterance.channels) == 1 else None
    samples, sample_rate = read_audio(Path(str(utterance.audio_path)), utterance.start + offset, duration, channels)
    band_limited_samples = resample_audio(samples, sample_rate, _BAND_LIMITED_SAMPLE_RATE)
    return resample_audio(band_limited_samples, _BAND_LIMITED_SAMPLE_RATE, _CORRELATION_SAMPLE_RATE)


def compute_peak_correlation(first: UtteranceInfo, second: UtteranceInfo) -> float:
    """Return the peak absolute normalized cross-correlation of the two utterances' central second, from 0 to 1.

    Lags of up to _MAX_CODEC_DELAY_SECONDS are searched. The result is 0 if either utterance cannot be read.
    """
    duration = min(first.duration, second.duration)
    window_seconds = min(_WINDOW_SECONDS, 0.6 * duration)
    offset = (duration - window_seconds) / 2
    margin = min(offset, _MAX_CODEC_DELAY_SECONDS)
    try:
        window = _read_window(first, offset, window_seconds).astype("f8")
        context = _read_window(second, offset - margin, window_seconds + 2 * margin).astype("f8")
    except UserError:
        return 0
    if not 0 < len(window) <= len(context):
        return 0
    window -= window.mean()
    context -= context.mean()
    fft_size = 1 << len(context).bit_length()
    cross_correlation = np.fft.irfft(np.fft.rfft(context, fft_size) * np.fft.rfft(window, fft_size).conj())
    cumulative_energy = np.concatenate([[0], np.cumsum(context**2)])
    energies = cumulative_energy[len(window) :] - cumulative_energy[: -len(window)]
    norms = np.sqrt(energies * (window @ window) + 1e-12)
    return float(np.max(np.abs(cross_correlation[: len(energies)]) / norms))


def _hash_transcript(text: str) -> int:
    return hash(_NON_WORD.sub("", text.casefold()))


def _get_file_identity(path: str) -> tuple[int, int] | str:
    """Return a key that is equal for all links to a file."""
    try:
        file_status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return path
    return file_status.st_dev, file_status.st_ino


class AudioIndex:
    """An index of the utterances of the evaluation splits, keyed by fingerprint, by file and by transcript."""

    def __init__(self) -> None:
        self._entries: list[IndexEntry] = []
        self._by_fingerprint: dict[int, dict[str, IndexEntry]] = defaultdict(dict)
        self._by_file: dict[object, list[tuple[float, int]]] = defaultdict(list)
        """The sorted (start in seconds, index into `_entries`) pairs of each file."""
        self._by_transcript: dict[int, list[IndexEntry]] = defaultdict(list)
        self._max_duration = 0.0
        self._get_file_identity = lru_cache(maxsize=1)(_get_file_identity)

    def add_utterance(self, split: str, utterance: UtteranceInfo) -> None:
        """Add `utterance` of `split` to the index."""
        entry = IndexEntry(split, utterance)
        self._max_duration = max(self._max_duration, utterance.duration)
        if utterance.audio_stats and not utterance.audio_stats.is_silent:
            self._by_fingerprint[utterance.audio_stats.fingerprint][split] = entry
            self._by_transcript[_hash_transcript(utterance.text)].append(entry)
        if utterance.audio_path:
            file_identity = self._get_file_identity(utterance.audio_path)
            insort(self._by_file[file_identity], (utterance.start, len(self._entries)))
        self._entries.append(entry)

    def _find_overlaps(self, utterance: UtteranceInfo) -> Iterator[IndexEntry]:
        """Yield the entries that overlap `utterance` in the same channel of the same file."""
        if not utterance.audio_path:
            return
        segment_starts = self._by_file.get(self._get_file_identity(utterance.audio_path), [])
        end = utterance.start + utterance.duration
        first_index = bisect_left(segment_starts, (utterance.start - self._max_duration,))
        end_index = bisect_left(segment_starts, (end,))
        for _, entry_index in segment_starts[first_index:end_index]:
            candidate = self._entries[entry_index].utterance
            overlap_seconds = min(end, candidate.start + candidate.duration) - max(utterance.start, candidate.start)
            if overlap_seconds > _MAX_OVERLAP_SECONDS and not set(utterance.channels).isdisjoint(candidate.channels):
                yield self._entries[entry_index]

    def _find_transcoded_copies(self, split: str, utterance: UtteranceInfo) -> Iterator[IndexEntry]:
        """Yield the entries outside `split` that have the same transcript and a highly correlated waveform."""
        entries = self._by_transcript.get(_hash_transcript(utterance.text), [])
        if len(entries) > _MAX_EQUAL_TRANSCRIPTS:
            return
        for entry in entries:
            candidate = entry.utterance
            has_similar_duration = abs(utterance.duration - candidate.duration) <= _MAX_CODEC_DELAY_SECONDS
            has_different_speaker = utterance.speaker and candidate.speaker and utterance.speaker != candidate.speaker
            if entry.split == split or not has_similar_duration or has_different_speaker:
                continue
            if compute_peak_correlation(utterance, candidate) > _MIN_COPY_CORRELATION:
                yield entry

    def find_duplicates(self, split: str, utterance: UtteranceInfo) -> list[IndexEntry]:
        """Return the entries outside `split` that are identical, overlapping or transcoded copies of `utterance`."""
        if not self._entries:
            return []
        entries = list(self._find_overlaps(utterance))
        if utterance.audio_stats:
            entries += self._by_fingerprint.get(utterance.audio_stats.fingerprint, {}).values()
        entries = [entry for entry in entries if entry.split != split]
        if not entries and utterance.audio_stats and not utterance.audio_stats.is_silent:
            entries += self._find_transcoded_copies(split, utterance)
        return entries
