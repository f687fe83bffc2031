"""The phone tokenizer, which is defined by a pronunciation lexicon."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from khumbu.base.arrays import Array
from khumbu.base.errors import UserError, format_truncated_list
from khumbu.base.files import read_json, read_numbered_lines, write_json, write_text
from khumbu.text.g2p import predict_pronunciations
from khumbu.text.scoring_normalizers import make_case_converter
from khumbu.text.tokenizer import SPECIAL_TOKENS, Tokenizer

log = logging.getLogger(__name__)

SILENCE_ID = 1
"""The token that represents silence in an HMM. It is `<sos/eos>`, which no pronunciation contains."""
_PAUSE_PROBABILITY = 0.125
"""The approximate fraction of word boundaries that have a pause, in read speech."""
_VARIANT_SUFFIX = re.compile(r"(?<=.)\(\d+\)$")
"""The suffix with which CMUdict numbers alternative pronunciations, as in `READ(2)`."""


class PhoneTokenizer(Tokenizer):
    """A tokenizer whose tokens are phones. Training and decoding need a graph, since pronunciations are not unique."""

    FILE_NAME = "lexicon.txt"
    BIGRAMS_FILE_NAME = "bigrams.json"

    def __init__(self, entries: Iterable[tuple[str, tuple[str, ...]]]) -> None:
        self._entries = sorted(set(entries))
        phones = sorted({phone for _, pronunciation in self._entries for phone in pronunciation})
        phone_ids = {phone: token for token, phone in enumerate(phones, len(SPECIAL_TOKENS))}
        special_token_texts = [""] * len(SPECIAL_TOKENS)
        phone_texts = [f" {phone}" for phone in phones]
        super().__init__([*SPECIAL_TOKENS, *phones], special_token_texts + phone_texts, blank_id=0, unknown_id=2)
        self.pronunciations: dict[str, list[list[int]]] = {}
        """The phone id sequences of each word."""
        for word, pronunciation in self._entries:
            self.pronunciations.setdefault(word, []).append([phone_ids[phone] for phone in pronunciation])
        self.match_case = make_case_converter(self.pronunciations)
        self.bigram_counts: Array | None = None
        """`(tokens, tokens)`: how often each token (column) follows each token (row) in the training text."""

    @classmethod
    def read_lexicon(cls, path: Path, required_words: Iterable[str] = ()) -> "PhoneTokenizer":
        """Read a lexicon of `WORD phone ...` lines, in Kaldi or CMUdict format.

        Its words are converted to the letter case of `required_words`. Those that it lacks get a pronunciation from
        G2P. It is an error if that fails, or if it lacks most of them.
        """
        required_words = set(required_words)
        match_case = make_case_converter(required_words)
        entries = []
        for line_number, line in read_numbered_lines(path):
            if line.startswith(";;;"):
                continue
            word, *phones = line.partition(" # ")[0].split()
            if not phones:
                raise UserError(f'{path}:{line_number}: "{word}" has no phones. Write `WORD phone phone ...`.')
            if re.fullmatch(r"\d*\.\d+", phones[0]):
                raise UserError(
                    f"{path}:{line_number}: {phones[0]} is a probability. Specify lexicon.txt, not lexiconp.txt."
                )
            word = _VARIANT_SUFFIX.sub("", word)
            word = match_case(unicodedata.normalize("NFC", word))
            entries.append((word, tuple(phones)))
        missing_words = sorted(required_words - {word for word, _ in entries})
        if missing_words and 2 * len(missing_words) <= len(required_words):
            predicted_pronunciations = predict_pronunciations(entries, missing_words)
            log.info("G2P added %d words that the lexicon lacks.", len(predicted_pronunciations))
            entries += predicted_pronunciations.items()
            missing_words = [word for word in missing_words if word not in predicted_pronunciations]
        if missing_words:
            raise UserError(
                f"{path}: has no pronunciation for {format_truncated_list(missing_words, 20)}. "
                "Add a `WORD phone phone ...` line for each word of the training transcripts."
            )
        return cls(entries)

    @classmethod
    def load(cls, path: Path) -> "PhoneTokenizer":
        """Load the lexicon that `save` wrote. It has no comments or variant suffixes, so every symbol is literal."""
        rows = (line.split() for _, line in read_numbered_lines(path))
        tokenizer = cls((word, tuple(phones)) for word, *phones in rows)
        bigrams_path = path.with_name(cls.BIGRAMS_FILE_NAME)
        if bigrams_path.exists():
            tokenizer.bigram_counts = np.array(read_json(bigrams_path))
        return tokenizer

    def count_bigrams(self, texts: Iterable[str]) -> None:
        """Set `bigram_counts` from each word's first pronunciation, with silence at both ends of every text.

        Where the pauses are is unknown, so every word boundary also contributes a fractional count of silence.
        """
        counts: Counter[tuple[int, int]] = Counter()
        boundary_counts: Counter[tuple[int, int]] = Counter()
        for text in texts:
            words = [pronunciations[0] for pronunciations in self.encode_word_alternatives(text)]
            counts.update(pairwise([SILENCE_ID, *chain.from_iterable(words), SILENCE_ID]))
            boundary_counts.update((word[-1], next_word[0]) for word, next_word in pairwise(words))
        self.bigram_counts = np.zeros((len(self), len(self)))
        for bigram, count in counts.items():
            self.bigram_counts[bigram] = count
        for (last_token, first_token), count in boundary_counts.items():
            self.bigram_counts[last_token, SILENCE_ID] += _PAUSE_PROBABILITY * count
            self.bigram_counts[SILENCE_ID, first_token] += _PAUSE_PROBABILITY * count

    def can_encode(self, word: str) -> bool:
        return word in self.pronunciations

    def encode(self, text: str) -> list[int]:
        """Return the shortest pronunciation of each word, which gives a lower bound on the required frame count."""
        unknown_pronunciations = [[self.unknown_id]]
        tokens = []
        for word in text.split():
            pronunciations = self.pronunciations.get(word, unknown_pronunciations)
            shortest_pronunciation = min(pronunciations, key=len)
            tokens += shortest_pronunciation
        return tokens

    def encode_word_alternatives(self, text: str) -> list[list[list[int]]]:
        return [self.pronunciations.get(word, [[self.unknown_id]]) for word in text.split()]

    def locate_words(self, tokens: Sequence[int], text: str) -> list[tuple[int, int]]:
        # Dynamic programming over words. The key is the number of tokens that the words so far consume.
        spans_by_token_count: dict[int, list[tuple[int, int]]] = {0: []}
        for pronunciations in self.encode_word_alternatives(text):
            extended_spans = {}
            for start, word_spans in spans_by_token_count.items():
                for pronunciation in pronunciations:
                    end = start + len(pronunciation)
                    if list(tokens[start:end]) == pronunciation:
                        extended_spans[end] = [*word_spans, (start, end - 1)]
            spans_by_token_count = extended_spans
        return spans_by_token_count[len(tokens)]

    def locate_substrings(self, tokens: Sequence[int], substrings: Sequence[str]) -> list[tuple[int, int]]:
        """Return the range of all `tokens` for every substring, since a lexicon does not align phones to characters."""
        return [(0, len(tokens) - 1)] * len(substrings)

    def save(self, directory: Path) -> None:
        super().save(directory)
        lines = (f"{word} {' '.join(phones)}\n" for word, phones in self._entries)
        write_text(directory / self.FILE_NAME, "".join(lines))
        if self.bigram_counts is not None:
            write_json(directory / self.BIGRAMS_FILE_NAME, self.bigram_counts.tolist())
