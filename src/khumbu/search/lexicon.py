"""The lexicon scorer: a prefix tree of pronunciations with a word n-gram and unigram look-ahead."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_kernel
from khumbu.lm.automaton import BackoffAutomaton
from khumbu.lm.ngram import ARPA_LOG_ZERO, SPECIAL_WORDS, UNKNOWN_ID, NgramModel
from khumbu.search.fusion import get_null_lm, get_oov_score, make_null_token_scorer
from khumbu.search.hotwords import MAX_BOOSTED_CHARACTERS
from khumbu.search.scorers import LN10, TokenScorer
from khumbu.text.lexicon import PhoneTokenizer

ROOT_NODE = 0
NO_WORD = -1


class PronunciationTree(NamedTuple):
    """A prefix tree of pronunciations, in breadth-first order. A word is an index into `get_lexicon_words`."""

    tokens: Array
    """`(node_count,)`: the token on the arc from each node's parent."""
    child_offsets: Array
    """`(node_count + 1,)`: the children of `node` are the nodes `[child_offsets[node], child_offsets[node + 1])`."""
    words: Array
    word_offsets: Array
    """The homophones that end at `node` are `words[word_offsets[node]:word_offsets[node + 1]]`."""


class LexiconScorer(NamedTuple):
    """Restricts a beam search to the words of a lexicon, and scores them. Scores are natural logs."""

    tree: PronunciationTree
    lm: BackoffAutomaton
    start_state: int
    lm_scale: float
    """The factor of the log10 probabilities of `lm`."""
    lm_word_ids: Array
    """`(word_count,)`: the id of each word in `lm`."""
    word_scores: Array
    """`(word_count,)`: the weighted score that each word adds to its LM score."""
    lookahead_scores: Array
    """`(node_count, 2)`: the best weighted unigram score of the words that end at or below each node, and of those that
    end below it."""
    hotword_scorer: TokenScorer
    """A scorer whose inputs are words. Its weight is 0 if there are no hotwords."""
    silence_id: int = -1
    """The token that may occur between words, or -1 if there is none."""


@lru_cache(maxsize=2)
def get_lexicon_words(tokenizer: PhoneTokenizer) -> list[str]:
    """Return the words of the lexicon, in the order of their indices."""
    return list(tokenizer.pronunciations)


@lru_cache(maxsize=2)
def get_pronunciation_tree(tokenizer: PhoneTokenizer) -> PronunciationTree:
    """Return the prefix tree of the lexicon. It is built one level at a time."""
    variants_by_word = tokenizer.pronunciations.values()
    pronunciations = list(chain.from_iterable(variants_by_word))
    words = np.repeat(np.arange(len(variants_by_word), dtype=np.int32), list(map(len, variants_by_word)))
    lengths = np.fromiter(map(len, pronunciations), np.int64)
    starts = np.cumsum(lengths) - lengths
    phones = np.fromiter(chain.from_iterable(pronunciations), np.int64)

    end_nodes = np.full(len(pronunciations), ROOT_NODE)
    active_indices = np.arange(len(pronunciations))
    keys_by_level = [np.zeros(1, np.int64)]  # The key of a node is `parent * len(tokenizer) + token`.
    node_count = 1
    for depth in range(lengths.max(initial=0)):
        active_indices = active_indices[lengths[active_indices] > depth]
        keys = end_nodes[active_indices] * len(tokenizer) + phones[starts[active_indices] + depth]
        level_keys, indices_in_level = np.unique(keys, return_inverse=True)
        end_nodes[active_indices] = node_count + indices_in_level
        keys_by_level.append(level_keys)
        node_count += len(level_keys)

    parents, tokens = np.divmod(np.concatenate(keys_by_level), len(tokenizer))
    child_offsets = 1 + np.searchsorted(parents[1:], np.arange(node_count + 1))
    order = np.argsort(end_nodes, kind="stable")
    word_offsets = np.searchsorted(end_nodes[order], np.arange(node_count + 1))
    return PronunciationTree(
        tokens.astype(np.int32), child_offsets.astype(np.int32), words[order], word_offsets.astype(np.int32)
    )


@compile_kernel
def _compute_lookahead_scores(tree: PronunciationTree, unigram_scores: Array, lookahead_scores: Array) -> None:
    """Fill `LexiconScorer.lookahead_scores` from the `(word_count,)` `unigram_scores`, from the leaves to the root."""
    for node in range(len(tree.tokens) - 1, -1, -1):
        best_score = -np.inf
        for child in range(tree.child_offsets[node], tree.child_offsets[node + 1]):
            best_score = max(best_score, lookahead_scores[child, 0])
        lookahead_scores[node, 1] = best_score
        for word in tree.words[tree.word_offsets[node] : tree.word_offsets[node + 1]]:
            best_score = max(best_score, unigram_scores[word])
        lookahead_scores[node, 0] = best_score


def compute_lexicon_oov_score(model: NgramModel) -> float:
    """Return the natural-log unigram score of a lexicon word that `model` lacks.

    It is that of `<unk>`, but at most that of the LM's rarest word, since `<unk>` may be the sum over many words.
    """
    log10_probs = model.unigram_log_probs[len(SPECIAL_WORDS) :]
    min_log10_prob = log10_probs[log10_probs > ARPA_LOG_ZERO].min(initial=0)
    return min(get_oov_score(model), LN10 * float(min_log10_prob))


def compute_uniform_word_score(tokenizer: PhoneTokenizer) -> float:
    """Return the natural-log probability of a word in a search without an LM."""
    return -math.log(len(tokenizer.pronunciations))


class LexiconScorerBuilder:
    """Maps a lexicon to a word n-gram and hotwords once, and then builds scorers for any weights."""

    def __init__(
        self,
        tokenizer: PhoneTokenizer,
        model: NgramModel | None = None,
        word_to_id: Mapping[str, int] | None = None,
        hotword_scorer: TokenScorer | None = None,
        hotword_phrases: Iterable[str] = (),
    ) -> None:
        """`word_to_id` is the vocabulary of `model` from `get_encodable_words`. Without `model`, words are uniform.

        `hotword_scorer` is the result of `build_hotword_scorer` for `hotword_phrases`.
        """
        words = get_lexicon_words(tokenizer)
        word_to_id = word_to_id or {}
        self._tree = get_pronunciation_tree(tokenizer)
        self._model = model or get_null_lm()
        self._lm_word_ids = np.array([word_to_id.get(word, UNKNOWN_ID) for word in words], np.int32)
        self._unigram_scores = LN10 * self._model.unigram_log_probs[self._lm_word_ids].astype(np.float64)
        oov_score = compute_uniform_word_score(tokenizer) if model is None else compute_lexicon_oov_score(model)
        self._oov_corrections = np.where(self._lm_word_ids == UNKNOWN_ID, oov_score - self._unigram_scores, 0)

        self._hotword_scorer = hotword_scorer or make_null_token_scorer()
        hotwords = set(" ".join(hotword_phrases).split())
        boosted_lengths = np.array([len(word) if word in hotwords else 0 for word in words])
        self._hotword_bonuses = self._hotword_scorer.weight * boosted_lengths.clip(max=MAX_BOOSTED_CHARACTERS)

    def build_scorer(self, lm_weight: float = 1, word_bonus: float = 0) -> LexiconScorer:
        """Return the scorer with these weights. Its look-ahead includes `word_bonus` and the hotword bonuses."""
        word_scores = lm_weight * self._oov_corrections + word_bonus
        unigram_scores = lm_weight * self._unigram_scores + word_scores + self._hotword_bonuses
        lookahead_scores = np.empty((len(self._tree.tokens), 2), np.float32)
        _compute_lookahead_scores(self._tree, unigram_scores, lookahead_scores)
        return LexiconScorer(
            tree=self._tree,
            lm=self._model.automaton,
            start_state=self._model.start_state,
            lm_scale=LN10 * lm_weight,
            lm_word_ids=self._lm_word_ids,
            word_scores=word_scores,
            lookahead_scores=lookahead_scores,
            hotword_scorer=self._hotword_scorer,
        )
