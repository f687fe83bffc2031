"""Incremental segmentation of a recording into speech segments of at most MAX_SEGMENT_SECONDS."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from khumbu.audio.io import Samples
from khumbu.audio.levels import strip_digital_silence
from khumbu.audio.trimming import (
    MARGIN_SECONDS,
    SampleSpan,
    refine_span,
    remove_silent_edges,
    trim_single_utterance,
)
from khumbu.audio.vad import detect_speech_spans

MAX_SEGMENT_SECONDS = 30
OVERLAP_SECONDS = 4
"""The overlap of two consecutive segments if the speech has no pause at which to split it."""
_BUFFER_SECONDS = 150
"""The duration of audio that is buffered for each run of the VAD."""
_LOOKAHEAD_SECONDS = MAX_SEGMENT_SECONDS + 2
"""Speech that starts within this duration of the buffer's end may continue in unread blocks, so it is deferred."""
_LONG_PAUSE_SECONDS = 0.5
"""A pause of at least this duration always ends a segment."""
_SHORT_PAUSE_SECONDS = 0.12
"""A pause of at least this duration may end a segment that would otherwise exceed MAX_SEGMENT_SECONDS."""
_UTTERANCE_PAUSE_SECONDS = 2
"""The minimum pause that ends a segment if all of a recording's speech is within MAX_SEGMENT_SECONDS."""


class Segment(NamedTuple):
    """A contiguous part of a recording that is decoded as one utterance."""

    start: float
    """The offset in the recording, in seconds."""
    samples: Samples
    overlaps_previous: bool = False
    """Whether the first OVERLAP_SECONDS of this segment are also the end of the previous segment."""
    language_sample: Samples | None = None
    """Speech from the same recording, from which Whisper detects the language."""


class _SplitPoint(NamedTuple):
    """A candidate end of a segment. The candidate with the highest score is used."""

    score: float
    segment_end: int
    span_count: int
    """The number of speech spans that the segment contains."""


def _find_split_point(
    speech_spans: list[SampleSpan], segment_start: int, sample_count: int, sample_rate: int
) -> _SplitPoint | None:
    """Return the best pause within MAX_SEGMENT_SECONDS of index `segment_start`, or None if there is no pause."""
    margin_samples = round(MARGIN_SECONDS * sample_rate)
    max_segment_end = segment_start + MAX_SEGMENT_SECONDS * sample_rate
    candidates = []
    for span_count, (_, span_end) in enumerate(speech_spans, 1):
        next_span_start = speech_spans[span_count][0] if span_count < len(speech_spans) else np.inf
        pause_samples = next_span_start - span_end
        segment_end = int(min(span_end + min(margin_samples, pause_samples / 2), sample_count))
        if segment_end > max_segment_end:
            break
        if pause_samples >= _LONG_PAUSE_SECONDS * sample_rate:
            return _SplitPoint(0.0, segment_end, span_count)
        if pause_samples >= _SHORT_PAUSE_SECONDS * sample_rate:
            # A long pause is the most reliable boundary, and a late one minimizes the number of segments.
            score = min(pause_samples / sample_rate, 1) * (segment_end - segment_start)
            candidates.append(_SplitPoint(score, segment_end, span_count))
    return max(candidates, default=None)


def _select_next_segment(
    speech_spans: list[SampleSpan], sample_count: int, sample_rate: int
) -> tuple[SampleSpan, list[SampleSpan]]:
    """Return the span of the first segment in a buffer of `sample_count` samples, and the remaining speech spans.

    If there is no pause at which to split, the remaining spans start inside the segment, so the next one overlaps it.
    """
    margin_samples = round(MARGIN_SECONDS * sample_rate)
    segment_start = max(0, speech_spans[0][0] - margin_samples)
    split_point = _find_split_point(speech_spans, segment_start, sample_count, sample_rate)
    if split_point is None:
        segment_end = segment_start + MAX_SEGMENT_SECONDS * sample_rate
        remaining_spans = [
            (max(start, segment_end), end) for start, end in speech_spans if end + margin_samples > segment_end
        ]
        overlap_start = segment_end - OVERLAP_SECONDS * sample_rate
        _, next_span_end = remaining_spans[0]
        remaining_spans[0] = (overlap_start + margin_samples, max(segment_end, next_span_end))
        return (segment_start, segment_end), remaining_spans

    segment_end = split_point.segment_end
    remaining_spans = speech_spans[split_point.span_count :]
    if remaining_spans:
        next_span_start, next_span_end = remaining_spans[0]
        remaining_spans[0] = (max(next_span_start, segment_end + margin_samples), next_span_end)
    return (segment_start, segment_end), remaining_spans


def _merge_into_utterances(samples: Samples, sample_rate: int, speech_spans: list[SampleSpan]) -> list[SampleSpan]:
    """Merge `speech_spans` that are less than _UTTERANCE_PAUSE_SECONDS apart, and refine the resulting endpoints."""
    utterance_spans: list[SampleSpan] = []
    for start, end in speech_spans:
        if utterance_spans and start - utterance_spans[-1][1] < _UTTERANCE_PAUSE_SECONDS * sample_rate:
            start = utterance_spans.pop()[0]
        utterance_spans.append((start, end))
    return [refine_span(samples, sample_rate, span) for span in utterance_spans]


def _segment_short_recording(samples: Samples, sample_rate: int) -> tuple[list[SampleSpan], bool]:
    """Return the utterance spans and True if all speech is within MAX_SEGMENT_SECONDS, else VAD spans and False."""
    signal_start, signal_end = strip_digital_silence(samples)
    signal = samples[signal_start:signal_end]
    max_segment_samples = MAX_SEGMENT_SECONDS * sample_rate
    if 0 < len(signal) <= max_segment_samples:
        utterance_span = trim_single_utterance(signal, sample_rate, _UTTERANCE_PAUSE_SECONDS)
        if utterance_span:
            start, end = utterance_span
            return [(signal_start + start, signal_start + end)], True

    spans = detect_speech_spans(signal, sample_rate)
    if not spans:
        return [], True
    utterance_spans = _merge_into_utterances(signal, sample_rate, spans)
    is_within_limit = utterance_spans[-1][1] - utterance_spans[0][0] <= max_segment_samples
    if is_within_limit:
        spans = utterance_spans
    return [(signal_start + start, signal_start + end) for start, end in spans], is_within_limit


def _fill_buffer(buffer: Samples, blocks: Iterator[Samples], sample_rate: int) -> tuple[Samples, bool]:
    """Return `buffer` extended from `blocks` to at least _BUFFER_SECONDS, and whether `blocks` is exhausted."""
    buffered_blocks = [buffer]
    sample_count = len(buffer)
    while sample_count < _BUFFER_SECONDS * sample_rate:
        block = next(blocks, None)
        if block is None:
            return np.concatenate(buffered_blocks), True
        buffered_blocks.append(block)
        sample_count += len(block)
    return np.concatenate(buffered_blocks), False


def split_into_segments(blocks: Iterable[Samples], sample_rate: int, use_vad: bool = True) -> Iterator[Segment]:
    """Yield the speech segments of a recording, reading its consecutive `(sample_count,)` `blocks` as needed.

    If `use_vad` is false, all audio is treated as speech. Segments are not packed to the maximum duration: Whisper
    computes a full window for each, but it omits words from a window that contains several utterances.
    """
    block_iterator = iter(blocks)
    overlap_samples = OVERLAP_SECONDS * sample_rate
    buffer: Samples = np.zeros(0, "f4")
    buffer_offset = 0
    is_exhausted = False
    overlaps_previous = False
    while not is_exhausted:
        buffer, is_exhausted = _fill_buffer(buffer, block_iterator, sample_rate)
        is_complete_recording = is_exhausted and buffer_offset == 0
        if not use_vad:
            if is_complete_recording and len(buffer) <= MAX_SEGMENT_SECONDS * sample_rate:
                yield Segment(0, buffer)
                return
            speech_spans = [(0, len(buffer))]
        elif is_complete_recording:
            speech_spans, is_within_limit = _segment_short_recording(buffer, sample_rate)
            if is_within_limit:
                for start, end in speech_spans:
                    yield Segment(start / sample_rate, buffer[start:end])
                return
        else:
            speech_spans = detect_speech_spans(buffer, sample_rate)
        if overlaps_previous:  # The overlap is speech, even if the VAD does not detect it without its left context.
            later_spans = [(start, end) for start, end in speech_spans if end > overlap_samples]
            speech_spans = [(0, overlap_samples), *later_spans]

        lookahead_start = np.inf if is_exhausted else len(buffer) - _LOOKAHEAD_SECONDS * sample_rate
        consumed_sample_count = 0
        while speech_spans and speech_spans[0][0] < lookahead_start:
            (start, end), speech_spans = _select_next_segment(speech_spans, len(buffer), sample_rate)
            overlaps_next = bool(speech_spans) and speech_spans[0][0] < end
            consumed_sample_count = end - overlap_samples if overlaps_next else end
            if use_vad and not overlaps_previous and not overlaps_next:
                start, end = remove_silent_edges(buffer, start, end)
            yield Segment((buffer_offset + start) / sample_rate, buffer[start:end].copy(), overlaps_previous)
            overlaps_previous = overlaps_next

        if not overlaps_previous and not is_exhausted:  # Discard non-speech up to one second before the lookahead.
            consumed_sample_count = max(consumed_sample_count, int(lookahead_start) - sample_rate)
        buffer = buffer[consumed_sample_count:]
        buffer_offset += consumed_sample_count
