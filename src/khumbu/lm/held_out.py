"""Detection of dev and test transcripts in LM training text, so that they can be removed to prevent data leakage."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from khumbu.text.scoring_normalizers import SCORING_NORMALIZERS
from khumbu.text.segmentation import contains_unspaced_script, split_words

WordSequence = tuple[str, ...]

MIN_CONTAINED_WORDS = 5
"""A line matches a transcript if one contains the other, and the shorter one has at least this many words."""
MIN_SHARED_WORDS = 8
"""A line matches a transcript if they share an n-gram of this order, which rarely happens by coincidence."""
_CHARACTERS_PER_WORD = 2
"""The factor for both thresholds in scripts without spaces, which are compared by character."""
_SENTENCE_BOUNDARY = re.compile(r"[.!?;|\t\"“”。！？；।؟]")


def _extract_words(text: str) -> WordSequence:
    """Return the words of `text`, ignoring case, punctuation, tags and spaces within unspaced scripts."""
    text = SCORING_NORMALIZERS["basic"](text)
    if contains_unspaced_script(text):
        return tuple(word.text for word in split_words(text))
    return tuple(text.split())


def _iterate_ngrams(words: Sequence[str], order: int) -> Iterator[WordSequence]:
    return zip(*(words[offset:] for offset in range(order)), strict=False)


def _get_length_scale(transcript: WordSequence) -> int:
    """Return the factor for `MIN_CONTAINED_WORDS` and `MIN_SHARED_WORDS` in the script of `transcript`."""
    return _CHARACTERS_PER_WORD if contains_unspaced_script("".join(transcript)) else 1


def _has_overlap(line: WordSequence, transcript: WordSequence) -> bool:
    """Return whether `line` matches `transcript` according to `MIN_CONTAINED_WORDS` or `MIN_SHARED_WORDS`."""
    length_scale = _get_length_scale(transcript)
    order = min(len(line), len(transcript), MIN_SHARED_WORDS * length_scale)
    if order < MIN_CONTAINED_WORDS * length_scale:
        return False
    transcript_ngrams = set(_iterate_ngrams(transcript, order))
    return not transcript_ngrams.isdisjoint(_iterate_ngrams(line, order))


class HeldOutText:
    """An index of the dev and test transcripts. `line in held_out` is true if a line of LM text would leak one."""

    def __init__(self, transcripts: Iterable[tuple[str, str]], training_texts: Iterable[str]) -> None:
        """Index `transcripts`, which are `(utterance_id, text)` pairs.

        A transcript with fewer than `MIN_SHARED_WORDS` words that is also in `training_texts` is a common phrase, and
        is not held out.
        """
        self._utterance_ids: set[str] = set()
        self._transcripts: set[WordSequence] = set()
        for utterance_id, text in transcripts:
            self._utterance_ids.add(utterance_id)
            self._transcripts.add(_extract_words(text))
        self._transcripts.discard(())
        for words in map(_extract_words, training_texts):
            if words in self._transcripts and len(words) < MIN_SHARED_WORDS * _get_length_scale(words):
                self._transcripts.remove(words)
        self._transcripts_by_ngram: dict[WordSequence, set[WordSequence]] = defaultdict(set)
        for words in self._transcripts:
            for ngram in _iterate_ngrams(words, MIN_CONTAINED_WORDS):
                self._transcripts_by_ngram[ngram].add(words)

    def _iterate_substrings(self, line: str) -> Iterator[str]:
        """Yield the substrings that may be a complete transcript: sentences, table cells and the text after an id."""
        sentences = _SENTENCE_BOUNDARY.split(line)
        if len(sentences) > 1:
            yield from sentences
        first_field, *remainder = line.split(maxsplit=1) or [""]
        if first_field in self._utterance_ids or any(map(str.isdigit, first_field)):
            yield from remainder
            yield line.rpartition(",")[2]

    def __contains__(self, line: str) -> bool:
        words = _extract_words(line)
        if words in self._transcripts:
            return True
        if any(_extract_words(substring) in self._transcripts for substring in self._iterate_substrings(line)):
            return True
        shared_ngrams = self._transcripts_by_ngram.keys() & _iterate_ngrams(words, MIN_CONTAINED_WORDS)
        candidates = {transcript for ngram in shared_ngrams for transcript in self._transcripts_by_ngram[ngram]}
        return any(_has_overlap(words, transcript) for transcript in candidates)
