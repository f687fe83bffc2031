"""Merges the hypotheses of a recording's segments, which may overlap, into one transcript."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from khumbu.audio.segmentation import OVERLAP_SECONDS
from khumbu.inference.transcript import Alternative, FrameTiming, Span, Transcript, join_spans
from khumbu.search.hypothesis import Hypothesis
from khumbu.text.segmentation import split_words
from khumbu.text.tokenizer import Tokenizer

_MAX_TIME_DIFFERENCE_SECONDS = 0.3
"""Equal tokens of two overlapping segments match only if their emission times differ by at most this."""
_TIME_DIFFERENCE_WEIGHT = 10
"""The cost of a match's time difference, relative to that of its distance from the midpoint of the overlap."""
_EDGE_MARGIN_SECONDS = 0.5
"""Tokens this close to either end of the overlap are not matched."""


class DecodedSegment(NamedTuple):
    """The n-best list of one segment, best first, with the segment's position in the recording."""

    hypotheses: list[Hypothesis]
    timing: FrameTiming
    overlaps_previous: bool


class _TimedTokens(NamedTuple):
    """The tokens of a segment's best hypothesis, with their emission times in seconds."""

    tokens: list[int]
    times: list[float]
    word_start_indices: list[int]
    can_split_words: bool
    """False for a lexicon search, since a part of a pronunciation has no text."""


class _MergePoint(NamedTuple):
    """The merged transcript takes the left segment's `tokens[:left_end]` and the right one's `tokens[right_start:]`."""

    left_end: int
    right_start: int


class _TokenMatch(NamedTuple):
    """A candidate merge point. The field order is the sort order, in which the best candidate is the minimum."""

    is_inside_word: bool
    cost: float
    merge_point: _MergePoint


def _get_timed_tokens(segment: DecodedSegment, tokenizer: Tokenizer) -> _TimedTokens:
    hypothesis = segment.hypotheses[0]
    times = [segment.timing.frame_to_seconds(frame) for frame in hypothesis.first_frames]
    word_ranges = hypothesis.locate_words(tokenizer)
    word_start_indices = [first_token for first_token, _ in word_ranges]
    return _TimedTokens(hypothesis.tokens, times, word_start_indices, can_split_words=hypothesis.word_spans is None)


def _find_indices_in_overlap(times: Sequence[float], midpoint: float) -> list[int]:
    max_distance = OVERLAP_SECONDS / 2 - _EDGE_MARGIN_SECONDS
    return [index for index, time in enumerate(times) if abs(time - midpoint) < max_distance]


def _find_token_matches(
    left: _TimedTokens, right: _TimedTokens, midpoint: float, tokenizer: Tokenizer
) -> list[_TokenMatch]:
    """Return the pairs of equal tokens that both segments emit at about the same time inside their overlap."""
    right_indices = _find_indices_in_overlap(right.times, midpoint)
    matches = []
    for left_index in _find_indices_in_overlap(left.times, midpoint):
        token = left.tokens[left_index]
        if "\ufffd" in tokenizer.token_texts[token]:  # The token contains an incomplete UTF-8 character.
            continue
        for right_index in right_indices:
            time_difference = abs(left.times[left_index] - right.times[right_index])
            if right.tokens[right_index] != token or time_difference > _MAX_TIME_DIFFERENCE_SECONDS:
                continue
            is_inside_word = left_index not in left.word_start_indices or right_index not in right.word_start_indices
            if is_inside_word and not left.can_split_words:
                continue
            cost = _TIME_DIFFERENCE_WEIGHT * time_difference + abs(left.times[left_index] - midpoint)
            matches.append(_TokenMatch(is_inside_word, cost, _MergePoint(left_index, right_index)))
    return matches


def _find_split_index(timed_tokens: _TimedTokens, split_time: float) -> int:
    """Return the index of the first word start at or after `split_time`, or the token count if there is none.

    A hypothesis of at most two words, as in a script without spaces, can be split at any token.
    """
    token_count = len(timed_tokens.times)
    candidate_indices: Sequence[int] = timed_tokens.word_start_indices
    if len(candidate_indices) <= 2 and timed_tokens.can_split_words:
        candidate_indices = range(token_count)
    return next((index for index in candidate_indices if timed_tokens.times[index] >= split_time), token_count)


def _find_merge_point(left: DecodedSegment, right: DecodedSegment, tokenizer: Tokenizer) -> _MergePoint:
    """Return the token indices at which the transcript switches from `left` to the overlapping segment `right`.

    The switch is at a token that both segments emit at about the same time, so that no token is lost or duplicated. A
    word start is preferred, and then a token far from the segments' edges, where the audio of words is truncated. If no
    tokens match, the switch is at the midpoint of the overlap.
    """
    midpoint = right.timing.start + OVERLAP_SECONDS / 2
    left_tokens = _get_timed_tokens(left, tokenizer)
    right_tokens = _get_timed_tokens(right, tokenizer)
    matches = _find_token_matches(left_tokens, right_tokens, midpoint, tokenizer)
    if matches:
        return min(matches).merge_point
    return _MergePoint(_find_split_index(left_tokens, midpoint), _find_split_index(right_tokens, midpoint))


def _slice_hypothesis(hypothesis: Hypothesis, start: int, end: int, tokenizer: Tokenizer) -> Hypothesis:
    """Return `hypothesis` restricted to `tokens[start:end]`. A word that crosses either bound is truncated."""
    word_ranges = hypothesis.locate_words(tokenizer)
    words = []
    for word, (first_token, last_token) in zip(hypothesis.text.split(), word_ranges, strict=True):
        if first_token >= end or last_token < start:
            continue
        if start <= first_token and last_token < end:
            words.append(word)
        else:
            remaining_tokens = hypothesis.tokens[max(start, first_token) : min(last_token + 1, end)]
            words.append(tokenizer.decode(remaining_tokens))
    word_spans = None
    if hypothesis.word_spans is not None:
        word_spans = [(first - start, last - start) for first, last in word_ranges if start <= first < end]
    return replace(
        hypothesis,
        word_spans=word_spans,
        text=" ".join(words),
        tokens=hypothesis.tokens[start:end],
        first_frames=hypothesis.first_frames[start:end],
        log_probs=hypothesis.log_probs[start:end],
        last_frames=None if hypothesis.last_frames is None else hypothesis.last_frames[start:end],
    )


def _concatenate_words(left: Span, right: Span) -> list[Span]:
    """Join two spans without a space between them: the halves of one word, or two words of a script without spaces."""
    text = left.text + right.text
    if len(split_words(text)) > 1:
        return [left, replace(right, joined=True)]
    return [replace(left, text=text, end=right.end, confidence=min(left.confidence, right.confidence))]


def _is_inside_word(hypothesis: Hypothesis, token_index: int, tokenizer: Tokenizer) -> bool:
    """Return whether a split before `tokens[token_index]` would divide a word."""
    word_ranges = hypothesis.locate_words(tokenizer)
    return any(first_token < token_index <= last_token for first_token, last_token in word_ranges)


def merge_segment_transcripts(segments: Iterable[DecodedSegment], tokenizer: Tokenizer) -> Transcript:
    """Return the transcript of a recording from its decoded `segments`, which are in time order.

    The n-best list is preserved only if there is one segment. The language is the most frequent one among the segments.
    """
    segment_transcripts: list[Transcript] = []
    words: list[Span] = []
    start_index = 0
    starts_inside_word = False
    remaining_segments = iter(segments)
    segment = next(remaining_segments, None)
    while segment is not None:
        next_segment = next(remaining_segments, None)
        if next_segment is None and not segment_transcripts:
            return Transcript.from_hypotheses(segment.hypotheses, tokenizer, segment.timing)

        hypothesis = segment.hypotheses[0]
        if next_segment is not None and next_segment.overlaps_previous:
            merge_point = _find_merge_point(segment, next_segment, tokenizer)
        else:
            merge_point = _MergePoint(left_end=len(hypothesis.tokens), right_start=0)
        sliced_hypothesis = _slice_hypothesis(hypothesis, start_index, merge_point.left_end, tokenizer)
        transcript = Transcript.from_hypotheses([sliced_hypothesis], tokenizer, segment.timing)
        segment_transcripts.append(transcript)

        new_words = transcript.words
        if starts_inside_word and words and new_words:
            words[-1:] = _concatenate_words(words[-1], new_words[0])
            new_words = new_words[1:]
        words += new_words

        starts_inside_word = _is_inside_word(hypothesis, merge_point.left_end, tokenizer)
        start_index = merge_point.right_start
        segment = next_segment

    text = join_spans(words)
    tokens = [token for transcript in segment_transcripts for token in transcript.tokens]
    score = sum(transcript.nbest[0].score for transcript in segment_transcripts)
    language_counts = Counter(transcript.language for transcript in segment_transcripts)
    language = max(language_counts, key=language_counts.__getitem__, default=None)
    return Transcript(text, words, tokens, [Alternative(text, score)], language)
