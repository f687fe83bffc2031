"""Recognition results with word and token timestamps. All times are in seconds from the start of the audio."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from khumbu.search.hypothesis import Hypothesis
from khumbu.text.segmentation import Word, contains_unspaced_script, join_words, split_words
from khumbu.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Span:
    """A word or a token, with its start and end time in seconds."""

    text: str
    start: float
    end: float
    confidence: float
    """For a token, its probability at the emitting frame. For a word, the minimum over its tokens."""
    joined: bool = False
    """Whether a word follows the previous one without a space, as in Chinese."""


class LocatedWord(NamedTuple):
    """A word with the indices of its first and last token, both inclusive."""

    word: Word
    first_token: int
    last_token: int


def join_spans(words: Iterable[Span]) -> str:
    """Return the text of `words`, separated by spaces except where a word is `joined`."""
    return join_words(Word(word.text, word.joined) for word in words)


def compute_word_spans(words: Sequence[LocatedWord], tokens: Sequence[Span]) -> list[Span]:
    """Return each word's span from those of its tokens. Consecutive words that share a token get equal durations."""
    groups: list[list[LocatedWord]] = []
    for located_word in words:
        if groups and located_word.first_token <= groups[-1][-1].last_token:
            groups[-1].append(located_word)
        else:
            groups.append([located_word])
    spans = []
    for group in groups:
        group_start = tokens[group[0].first_token].start
        group_end = tokens[group[-1].last_token].end
        word_duration = (group_end - group_start) / len(group)
        for index, (word, first_token, last_token) in enumerate(group):
            confidence = min(token.confidence for token in tokens[first_token : last_token + 1])
            word_start = round(group_start + index * word_duration, 3)
            word_end = round(group_start + (index + 1) * word_duration, 3)
            spans.append(Span(word.text, word_start, word_end, confidence, word.joined))
    return spans


def _locate_words(hypothesis: Hypothesis, tokenizer: Tokenizer) -> Iterator[LocatedWord]:
    """Yield each word with its token range. A space-delimited field in a script without spaces is split further."""
    field_ranges = hypothesis.locate_words(tokenizer)
    for field, (first_token, last_token) in zip(hypothesis.text.split(), field_ranges, strict=True):
        if not contains_unspaced_script(field):
            yield LocatedWord(Word(field), first_token, last_token)
            continue
        words = split_words(field)
        field_tokens = hypothesis.tokens[first_token : last_token + 1]
        word_ranges = tokenizer.locate_substrings(field_tokens, [word.text for word in words])
        for word, (first_offset, last_offset) in zip(words, word_ranges, strict=True):
            yield LocatedWord(word, first_token + first_offset, first_token + last_offset)


@dataclass(frozen=True)
class Alternative:
    """An entry of an n-best list. `score` is the hypothesis's log-domain score, including the LM terms."""

    text: str
    score: float


@dataclass(frozen=True)
class FrameTiming:
    """Maps the encoder frame indices of a segment to times in the recording. All fields are in seconds."""

    frame_seconds: float
    start: float = 0
    end: float = math.inf

    def frame_to_seconds(self, frame_index: int) -> float:
        """Return the start time of a frame, clamped to `end` and rounded to milliseconds."""
        return round(min(self.start + frame_index * self.frame_seconds, self.end), 3)


def _compute_token_spans(hypothesis: Hypothesis, tokenizer: Tokenizer, timing: FrameTiming) -> list[Span]:
    last_frames = hypothesis.last_frames or hypothesis.first_frames
    emissions = zip(hypothesis.tokens, hypothesis.first_frames, last_frames, hypothesis.log_probs, strict=True)
    spans = []
    for token, first_frame, last_frame, log_prob in emissions:
        start = timing.frame_to_seconds(first_frame)
        end = timing.frame_to_seconds(last_frame + 1)
        confidence = round(math.exp(log_prob), 4)
        spans.append(Span(tokenizer.format_token(token), start, end, confidence))
    return spans


@dataclass(frozen=True)
class Transcript:
    """The recognized text of an input, with word and token timestamps and an n-best list."""

    text: str
    words: list[Span]
    tokens: list[Span]
    nbest: list[Alternative]
    """Alternatives with distinct texts, best first. The first one's text is `text`."""
    language: str | None = None
    """For Whisper, the language code that was specified or detected."""

    def __str__(self) -> str:
        return self.text

    @classmethod
    def from_hypotheses(cls, hypotheses: list[Hypothesis], tokenizer: Tokenizer, timing: FrameTiming) -> "Transcript":
        """Build a transcript from `hypotheses`, sorted best first. The timestamps are those of the best one."""
        best_hypothesis = hypotheses[0]
        tokens = _compute_token_spans(best_hypothesis, tokenizer, timing)
        alternatives: dict[str, Alternative] = {}
        for hypothesis in hypotheses:
            alternatives.setdefault(hypothesis.text, Alternative(hypothesis.text, round(hypothesis.score, 4)))
        located_words = list(_locate_words(best_hypothesis, tokenizer))
        words = compute_word_spans(located_words, tokens)
        return cls(best_hypothesis.text, words, tokens, list(alternatives.values()), best_hypothesis.language)
