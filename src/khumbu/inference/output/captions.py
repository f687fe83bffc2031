"""Groups timed words into phrases, for subtitles or for training utterances."""

import unicodedata
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from khumbu.inference.transcript import LocatedWord, Span, compute_word_spans, join_spans
from khumbu.text.segmentation import Word, split_words

MAX_LINE_COLUMNS = 42
_MAX_CAPTION_SECONDS = 7
_MIN_CAPTION_SECONDS = 1
_MIN_PAUSE_SECONDS = 0.8
"""A pause of at least this duration always starts a new caption."""
_END_PADDING_SECONDS = 0.4
"""A caption is displayed this long after its last word, unless the next caption starts earlier."""
_PUNCTUATION_PAUSE_SECONDS = dict.fromkeys(".?!。？！।؟។።", 0.6) | dict.fromkeys(",;:、，", 0.25)
"""The pause duration that each punctuation mark is equivalent to when a split point is selected."""
_CLOSING_MARKS = "\"'”’»)）」』"
_JOINED_PENALTY_SECONDS = 0.08
"""Favours a split at a space over a split between two characters, which may be inside a dictionary word."""
_BASE_PAUSE_SECONDS = 0.1
"""Added to every pause, so that the most balanced split is selected among words without pauses."""


class Caption(NamedTuple):
    """A subtitle cue of one or two lines. `start` and `end` are in seconds."""

    start: float
    end: float
    lines: list[str]


def _score_boundary(words: Sequence[Span], index: int) -> float:
    """Return the pause, in seconds, that the punctuation and spacing before `words[index]` are equivalent to."""
    last_character = words[index - 1].text.rstrip(_CLOSING_MARKS)[-1:]
    score = _PUNCTUATION_PAUSE_SECONDS.get(last_character, 0)
    if words[index].joined:
        score -= _JOINED_PENALTY_SECONDS
    return score


def _find_split_index(words: Sequence[Span], pauses: Sequence[float], start: int, end: int) -> int:
    """Return the best index at which to split `words[start:end]`. `pauses[i]` is the pause after `words[i]`."""

    def score_split(index: int) -> float:
        pause_seconds = _BASE_PAUSE_SECONDS + pauses[index - 1] + _score_boundary(words, index)
        shorter_part_length = min(index - start, end - index)
        return pause_seconds * shorter_part_length**0.5

    _, best_index = max((score_split(index), index) for index in range(start + 1, end))
    return best_index


def split_into_phrases(
    words: Sequence[Span], min_pause_seconds: float, is_within_limits: Callable[[Sequence[Span]], bool]
) -> list[Sequence[Span]]:
    """Split `words` at every pause of at least `min_pause_seconds`, then until each phrase `is_within_limits`.

    A phrase that exceeds the limits is split at a pause or punctuation mark near its middle, down to single words.
    """
    if not words:
        return []
    pauses = [next_word.start - word.end for word, next_word in pairwise(words)]
    pause_indices = [index for index, pause in enumerate(pauses, 1) if pause >= min_pause_seconds]
    range_stack = list(pairwise([0, *pause_indices, len(words)]))[::-1]
    phrases = []
    while range_stack:
        start, end = range_stack.pop()
        if end - start == 1 or is_within_limits(words[start:end]):
            phrases.append(words[start:end])
            continue
        split_index = _find_split_index(words, pauses, start, end)
        range_stack.append((split_index, end))
        range_stack.append((start, split_index))
    return phrases


def _count_columns(text: str) -> int:
    """Return the display width of `text`, in which East Asian wide and fullwidth characters take two columns."""
    if text.isascii():
        return len(text)
    return len(text) + sum(unicodedata.east_asian_width(character) in "WF" for character in text)


def _break_lines(words: Sequence[Span]) -> list[str]:
    """Return the text as one line if it fits in `MAX_LINE_COLUMNS`, and otherwise as two lines of similar width."""
    text = join_spans(words)
    if _count_columns(text) <= MAX_LINE_COLUMNS or len(words) == 1:
        return [text]
    word_widths = (_count_columns(word.text) + (0 if word.joined else 1) for word in words)
    end_columns = list(accumulate(word_widths))
    break_index = min(range(1, len(words)), key=lambda index: abs(2 * end_columns[index - 1] - end_columns[-1]))
    return [join_spans(words[:break_index]), join_spans(words[break_index:])]


def _split_span_into_words(span: Span) -> list[Span]:
    """Split a span into words of equal duration. A span that an API user constructs may contain several words."""
    first_word, *other_words = split_words(span.text) or [Word(span.text)]
    if not other_words:
        return [span]
    words = [first_word._replace(joined=span.joined), *other_words]
    return compute_word_spans([LocatedWord(word, 0, 0) for word in words], [span])


def _fits_caption(words: Sequence[Span]) -> bool:
    if words[-1].end - words[0].start > _MAX_CAPTION_SECONDS:
        return False
    return max(map(_count_columns, _break_lines(words))) <= MAX_LINE_COLUMNS


def build_captions(words: Sequence[Span]) -> list[Caption]:
    """Group timed `words` into non-overlapping captions of at most two lines of `MAX_LINE_COLUMNS` columns."""
    single_words = [word for span in words for word in _split_span_into_words(span)]
    phrases = split_into_phrases(single_words, _MIN_PAUSE_SECONDS, _fits_caption)
    next_starts = [*(phrase[0].start for phrase in phrases[1:]), float("inf")]
    captions = []
    for phrase, next_start in zip(phrases, next_starts, strict=False):
        start = phrase[0].start
        padded_end = max(phrase[-1].end + _END_PADDING_SECONDS, start + _MIN_CAPTION_SECONDS)
        captions.append(Caption(start, min(padded_end, next_start), _break_lines(phrase)))
    return captions
