"""Locates the LMs and decoding graphs that decoding methods use, and loads each LM on first use."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from khumbu.base.arrays import Array
from khumbu.base.errors import UserError
from khumbu.lm.cache import load_ngram
from khumbu.lm.ngram import UNKNOWN_ID, NgramModel
from khumbu.lm.vocabulary import get_encodable_words
from khumbu.search.fusion import get_oov_score
from khumbu.search.lexicon import compute_lexicon_oov_score
from khumbu.search.scorers import LN10, OOV_CHARACTER_SCORE
from khumbu.text.tokenizer import Tokenizer

TextScorer = Callable[[Sequence[str]], Array]
"""Maps texts to their `(texts,)` natural-log probabilities."""
PRETRAINED_LM_FILE_NAME = "pretrained.txt"
"""In a neural LM directory, the file that contains the name of a pretrained causal LM."""


def _make_ngram_scorer(ngram: NgramModel, word_ids: Mapping[str, int], is_lexicon_search: bool) -> TextScorer:
    """Return a scorer for a word n-gram. An OOV word has the same score as in the beam search."""
    oov_score = compute_lexicon_oov_score(ngram) if is_lexicon_search else get_oov_score(ngram)
    character_score = 0 if is_lexicon_search else OOV_CHARACTER_SCORE
    oov_correction = oov_score - LN10 * float(ngram.unigram_log_probs[UNKNOWN_ID])

    def score_oov_words(words: Sequence[str]) -> float:
        return sum(oov_correction + character_score * len(word) for word in words if word not in word_ids)

    def score_texts(texts: Sequence[str]) -> Array:
        sentences = [text.split() for text in texts]
        id_sequences = [[word_ids.get(word, UNKNOWN_ID) for word in words] for words in sentences]
        _, word_log10_probs, sentence_offsets = ngram.score_sentences(id_sequences)
        oov_scores = [score_oov_words(words) for words in sentences]
        return LN10 * np.add.reduceat(word_log10_probs, sentence_offsets[:-1]) + oov_scores

    return score_texts


class DecodingResources:
    """The paths of a model's LMs and decoding graphs, with a cache of the loaded LMs."""

    def __init__(self, paths: Mapping[str, Path], tokenizer: Tokenizer) -> None:
        """`paths` is keyed by the resource names of `DecodingMethod.required_resources`."""
        self.paths = dict(paths)
        self.tokenizer = tokenizer
        self._ngrams: dict[str, NgramModel] = {}
        self._word_ids: dict[str, dict[str, int]] = {}
        self._text_scorers: dict[tuple[str, bool], TextScorer] = {}

    @classmethod
    def from_directory(cls, directory: Path, tokenizer: Tokenizer) -> "DecodingResources":
        """Return the resources in `directory`, where the resource `NAME` is stored as `NAME.lm`."""
        return cls({path.stem: path for path in directory.glob("*.lm")}, tokenizer)

    def get_path(self, name: str) -> Path:
        """Return the path of the resource `name`, or raise `UserError` if the model does not have it."""
        if name not in self.paths:
            raise UserError(
                f'The method needs a "{name}" LM, which the model does not include. Pass an n-gram with --lm, or add '
                "the method to decode.methods and run the recipe again."
            )
        return self.paths[name]

    def get_ngram(self, name: str) -> NgramModel:
        """Return the n-gram `name`, loading it on first use."""
        if name not in self._ngrams:
            self._ngrams[name] = load_ngram(self.get_path(name))
        return self._ngrams[name]

    def get_word_ids(self, name: str) -> dict[str, int]:
        """Return the word-to-id mapping of the word n-gram `name`, limited to words that the tokenizer can encode."""
        if name not in self._word_ids:
            self._word_ids[name] = get_encodable_words(self.get_ngram(name), self.tokenizer, str(self.get_path(name)))
        return self._word_ids[name]

    def compute_hash(self, names: Iterable[str]) -> str:
        """Return a key that identifies the content of the resources `names`: their hashes, joined by "+"."""
        hashes = []
        for name in names:
            digest_path = self.get_path(name) / "digest.txt"
            if digest_path.exists():
                hashes.append(digest_path.read_text())
            else:
                hashes.append(self.get_ngram(name).source_hash)
        return "+".join(hashes)

    def get_text_scorer(self, name: str, device: torch.device, is_lexicon_search: bool = False) -> TextScorer:
        """Return the scorer of the word n-gram or neural LM `name`. A neural LM is loaded onto `device`."""
        key = (name, is_lexicon_search)
        if key not in self._text_scorers:
            if name == "neural":
                self._text_scorers[key] = self._load_neural_scorer(device)
            else:
                self._text_scorers[key] = _make_ngram_scorer(
                    self.get_ngram(name), self.get_word_ids(name), is_lexicon_search
                )
        return self._text_scorers[key]

    def _load_neural_scorer(self, device: torch.device) -> TextScorer:
        from khumbu.lm.causal import CausalLm
        from khumbu.lm.recurrent import RecurrentLm

        lm_directory = self.get_path("neural")
        pretrained_name_path = lm_directory / PRETRAINED_LM_FILE_NAME
        if pretrained_name_path.exists():
            return CausalLm(pretrained_name_path.read_text("utf-8"), device).score_texts
        recurrent_lm = RecurrentLm.load(lm_directory).to(device)
        return lambda texts: recurrent_lm.score_sentences([self.tokenizer.encode(text) for text in texts])
