"""Forced alignment: computes the start and end time of each word and token of a known transcript."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from khumbu.audio.segmentation import OVERLAP_SECONDS, Segment
from khumbu.base.arrays import Array
from khumbu.base.errors import UserError
from khumbu.inference.alignment.word_boundaries import compute_energy_mask, refine_word_boundaries
from khumbu.inference.alignment.word_tokens import tokenize_words
from khumbu.inference.audio_input import AudioInput
from khumbu.inference.batch_encoder import BatchEncoder, ProgressCallback
from khumbu.inference.transcript import LocatedWord, Span, compute_word_spans
from khumbu.models.directory import LoadedModel
from khumbu.models.model import Model
from khumbu.search.viterbi import (
    ViterbiAlignment,
    compute_viterbi_alignment,
    make_ctc_emission_scorer,
    make_transducer_emission_scorer,
)
from khumbu.text.segmentation import Word, join_words, split_words
from khumbu.text.tags import remove_tags
from khumbu.text.tokenizer import Tokenizer

_MIN_LOGIT = -1e4
"""Logits are clamped to this value, so that they are finite in fp16."""


@dataclass(frozen=True)
class Alignment:
    """The result of forced alignment. Times are in seconds from the start of the audio."""

    text: str
    words: list[Span]
    """The words in their original form. One that the tokenizer cannot encode has confidence 0, and spans the gap
    between its neighbours."""
    tokens: list[Span]
    score: float
    """The log-probability of the alignment minus that of the best unconstrained CTC path, per token. The maximum is 0.
    Nothing is subtracted for a transducer."""
    seconds: float
    """The end time of the last speech segment."""


class _EncodedSegment(NamedTuple):
    """The model output for one segment. `start` and `end` are in seconds."""

    start: float
    end: float
    logits: Tensor
    """`(frames, vocabulary)` CTC log-probabilities or acoustic logits of the additive joiner, in fp16 on the CPU."""
    energy_mask: Array
    overlaps_previous: bool


def _select_alignment_head(model: Model) -> str:
    """Return the `head` of `Model.compute_search_input` whose output is aligned."""
    if model.ctc is not None:
        return "ctc"
    return "hmm_tokens" if model.hmm is not None else "simple"


def _concatenate_logits(segments: Sequence[_EncodedSegment], frame_seconds: float) -> tuple[Tensor, Array]:
    """Return the `(frames, vocabulary)` logits of all segments, and the `(frames,)` start times in seconds.

    Overlapping segments are joined at the midpoint of their overlap.
    """
    half_overlap_seconds = OVERLAP_SECONDS / 2
    segment_logits = []
    segment_times = []
    for segment, next_segment in zip(segments, [*segments[1:], None], strict=True):
        start_frame = round(half_overlap_seconds / frame_seconds) if segment.overlaps_previous else 0
        end_frame = None
        if next_segment is not None and next_segment.overlaps_previous:
            end_frame = round((next_segment.start + half_overlap_seconds - segment.start) / frame_seconds)
        logits = segment.logits[start_frame:end_frame]
        frame_indices = start_frame + np.arange(len(logits))
        segment_logits.append(logits)
        segment_times.append(segment.start + frame_seconds * frame_indices)
    return torch.cat(segment_logits), np.concatenate(segment_times)


def _compute_token_spans(
    tokens: Sequence[int], path: ViterbiAlignment, frame_times: Array, frame_seconds: float, tokenizer: Tokenizer
) -> list[Span]:
    starts = frame_times[path.first_frames].round(3).tolist()
    ends = (frame_times[path.last_frames] + frame_seconds).round(3).tolist()
    confidences = np.exp(path.log_probs).round(4).tolist()
    return [
        Span(tokenizer.format_token(token), start, end, confidence)
        for token, start, end, confidence in zip(tokens, starts, ends, confidences, strict=True)
    ]


def _insert_unaligned_words(words: Sequence[Word], aligned_spans: Mapping[int, Span]) -> list[Span]:
    """Return a span for each of `words`. `aligned_spans` contains those of the aligned words, keyed by word index.

    Any other word spans the gap before the next aligned word, or has zero duration if it contains no letter or digit.
    """
    remaining_spans = list(aligned_spans.values())[::-1]
    spans: list[Span] = []
    for index, word in enumerate(words):
        if index in aligned_spans:
            spans.append(remaining_spans.pop())
            continue
        if spans:
            start = spans[-1].end
        elif remaining_spans:
            start = remaining_spans[-1].start
        else:
            start = 0
        is_spoken = any(map(str.isalnum, word.text))
        end = remaining_spans[-1].start if remaining_spans and is_spoken else start
        spans.append(Span(word.text, start, end, 0, word.joined))
    return spans


def _extend_token_spans(
    token_spans: Sequence[Span], located_words: Iterable[LocatedWord], word_spans: Iterable[Span]
) -> list[Span]:
    """Return the spans of the tokens that belong to words, each extended to the next token or to the word boundary."""
    extended_spans: dict[int, Span] = {}
    for (_, first_token, last_token), word in zip(located_words, word_spans, strict=True):
        later_tokens = token_spans[first_token + 1 : last_token + 1]
        inner_boundaries = [min(max(token.start, word.start), word.end) for token in later_tokens]
        boundaries = [word.start, *inner_boundaries, word.end]
        for index, (start, end) in enumerate(pairwise(boundaries), first_token):
            if index in extended_spans:  # The previous word shares this token.
                start = extended_spans[index].start
            extended_spans[index] = replace(token_spans[index], start=start, end=end)
    return list(extended_spans.values())


@torch.no_grad()
def _align_text(loaded_model: LoadedModel, segments: Sequence[_EncodedSegment], text: str) -> Alignment | UserError:
    """Align `text` to the segments of one recording. A failure is returned, so that other inputs can continue."""
    model = loaded_model.model
    tokenizer = loaded_model.tokenizer
    frame_seconds = model.encoder.frame_seconds
    words = split_words(remove_tags(text))
    tokens, located_words = tokenize_words(words, tokenizer, loaded_model.text_normalization)
    if not segments:
        if words:
            return UserError("The audio contains no speech.")
        return Alignment(text="", words=[], tokens=[], score=0, seconds=0)

    logits, frame_times = _concatenate_logits(segments, frame_seconds)
    uses_transducer = _select_alignment_head(model) == "simple"
    if uses_transducer:
        assert model.transducer is not None
        scorer = make_transducer_emission_scorer(model.transducer, logits, tokens, tokenizer.blank_id)
        unconstrained_score = 0.0
    else:
        scorer = make_ctc_emission_scorer(logits, tokens, tokenizer.blank_id)
        unconstrained_score = float(logits.amax(1).double().sum())
    path = compute_viterbi_alignment(scorer, len(logits), tokens, not uses_transducer)
    if path is None:
        return UserError(
            f"The {len(words)} words of the text do not fit in the {len(logits)} frames of speech. "
            "Check that the text is the transcript of this audio."
        )

    token_spans = _compute_token_spans(tokens, path, frame_times, frame_seconds, tokenizer)
    word_spans = compute_word_spans(list(located_words.values()), token_spans)
    segment_masks = [(segment.start, segment.energy_mask) for segment in segments]
    word_spans = refine_word_boundaries(word_spans, segment_masks)
    aligned_spans = dict(zip(located_words, word_spans, strict=True))
    score_per_token = min(0, path.score - unconstrained_score) / max(1, len(tokens))
    return Alignment(
        text=join_words(words),
        words=_insert_unaligned_words(words, aligned_spans),
        tokens=_extend_token_spans(token_spans, located_words.values(), word_spans),
        score=round(score_per_token, 4),
        seconds=segments[-1].end,
    )


def _encode_segments(batch_encoder: BatchEncoder, segments: Sequence[Segment]) -> list[_EncodedSegment]:
    head = _select_alignment_head(batch_encoder.loaded_model.model)
    segment_logits = batch_encoder.encode_segments(segments, [head])[head]
    sample_rate = batch_encoder.sample_rate
    return [
        _EncodedSegment(
            start=segment.start,
            end=segment.start + len(segment.samples) / sample_rate,
            logits=logits.cpu().half().clamp(min=_MIN_LOGIT),
            energy_mask=compute_energy_mask(segment.samples, sample_rate),
            overlaps_previous=segment.overlaps_previous,
        )
        for segment, logits in zip(segments, segment_logits, strict=True)
    ]


def compute_alignments(
    batch_encoder: BatchEncoder,
    audio_text_pairs: Sequence[tuple[AudioInput, str]],
    progress_callback: ProgressCallback | None = None,
) -> Iterator[Alignment | UserError]:
    """Yield the alignment of each `(audio, text)` pair in order, or the `UserError` that prevented it."""
    loaded_model = batch_encoder.loaded_model
    inputs = [audio for audio, _ in audio_text_pairs]
    if loaded_model.model.heads == ["attention"]:
        raise UserError("Alignment needs a ctc, rnnt or hmm head. For English, use facebook/wav2vec2-base-960h.")
    encode_block = partial(_encode_segments, batch_encoder)
    results = batch_encoder.map_segments_by_input(inputs, encode_block, vad=True, progress_callback=progress_callback)
    for input_index, segments_or_error in results:
        if isinstance(segments_or_error, UserError):
            yield segments_or_error
        else:
            _, text = audio_text_pairs[input_index]
            yield _align_text(loaded_model, segments_or_error, text)
