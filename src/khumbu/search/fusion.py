"""Builds shallow-fusion scorers from n-gram LMs, and combines scorers for a beam search."""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import pairwise

import numpy as np

from khumbu.base.arrays import Array
from khumbu.lm.automaton import build_byte_trie, make_read_only_view
from khumbu.lm.ngram import ARPA_LOG_ZERO, EOS_ID, SPECIAL_WORDS, UNKNOWN_ID, NgramModel, NgramTable, build_ngram
from khumbu.lm.vocabulary import map_tokens_to_lm_ids
from khumbu.search.scorers import (
    LN10,
    MAX_TOKEN_SCORERS,
    OOV_HOTWORD_ID,
    OOV_WORD_ID,
    FusionScorers,
    TokenScorer,
    WordScorer,
)
from khumbu.text.tokenizer import Tokenizer

_DEFAULT_UNKNOWN_LOG10_PROB = -6.0
"""The unigram log10 probability of `<unk>` for an LM that does not define one."""


def pack_sequences(sequences: Iterable[Sequence[int]]) -> tuple[Array, Array]:
    """Return the concatenated int32 symbols of `sequences` and their `len(sequences) + 1` offsets, both read-only."""
    sequences = list(sequences)
    symbols = np.array([symbol for sequence in sequences for symbol in sequence], np.int32)
    offsets = np.cumsum([0, *map(len, sequences)])
    return make_read_only_view(symbols), make_read_only_view(offsets)


def get_oov_score(model: NgramModel) -> float:
    """Return the natural-log unigram probability of `<unk>`, or a default if `model` does not define it."""
    log10_prob = float(model.unigram_log_probs[UNKNOWN_ID])
    return LN10 * (log10_prob if log10_prob > ARPA_LOG_ZERO else _DEFAULT_UNKNOWN_LOG10_PROB)


def build_word_scorer(
    model: NgramModel, tokenizer: Tokenizer, word_to_id: dict[str, int], hotwords: Iterable[str] = ()
) -> WordScorer:
    """Build a scorer with weight 0 from the word n-gram `model`.

    `word_to_id` is the vocabulary from `get_encodable_words`. Out-of-vocabulary `hotwords` are scored as `<unk>`,
    without `unknown_penalty` or the per-character score.
    """
    word_to_id = {**dict.fromkeys(hotwords, OOV_HOTWORD_ID), **word_to_id}
    trie = build_byte_trie([word.encode() for word in word_to_id])
    word_ids = np.array(list(word_to_id.values()), np.int32)
    node_word_ids = np.full(len(trie.label), OOV_WORD_ID, np.int32)
    node_word_ids[trie.terminal_nodes] = word_ids

    oov_score = get_oov_score(model)
    unigram_scores = LN10 * model.unigram_log_probs[word_ids.clip(0)]
    lookahead_scores = np.full(len(trie.label), -np.inf, np.float32)
    lookahead_scores[trie.terminal_nodes] = np.where(word_ids == OOV_HOTWORD_ID, oov_score, unigram_scores)
    for start, end in reversed(list(pairwise(trie.level_offsets))):
        np.maximum.at(lookahead_scores, trie.parent[start:end], lookahead_scores[start:end])

    token_bytes, token_offsets = pack_sequences(tokenizer.token_bytes)
    return WordScorer(
        lm=model.automaton,
        trie_labels=make_read_only_view(trie.label),
        trie_first_children=make_read_only_view(trie.first_child),
        word_ids=make_read_only_view(node_word_ids),
        lookahead_scores=make_read_only_view(lookahead_scores),
        token_bytes=token_bytes,
        token_offsets=token_offsets,
        start_state=model.start_state,
        oov_score=oov_score,
    )


def build_token_scorer(model: NgramModel, tokenizer: Tokenizer, lm_name: str = "The token LM") -> TokenScorer:
    """Build a scorer with weight 0 from `model`, an n-gram over the tokens of `tokenizer`.

    Set the weight with `apply_lm_weight`. `lm_name` identifies the LM in error messages.
    """
    lm_ids = map_tokens_to_lm_ids(model, tokenizer, lm_name)
    automaton = model.automaton
    if model.unigram_log_probs[UNKNOWN_ID] <= ARPA_LOG_ZERO:
        arc_weights = automaton.weight.copy()
        arc_weights[1 + UNKNOWN_ID] = _DEFAULT_UNKNOWN_LOG10_PROB
        automaton = automaton._replace(weight=arc_weights).to_read_only()
    symbols, symbol_offsets = pack_sequences([lm_id] for lm_id in (*lm_ids, EOS_ID))
    return TokenScorer(automaton, symbols, symbol_offsets, model.start_state, weight=0.0, can_increase_score=False)


def apply_lm_weight(scorer: TokenScorer, weight: float) -> TokenScorer:
    """Return a copy of the token n-gram `scorer` with LM weight `weight`.

    A negative `weight` subtracts the LM score, as in LODR (Zheng et al., arXiv 2203.16776).
    """
    return scorer._replace(weight=LN10 * weight, can_increase_score=weight < 0)


@cache
def get_null_lm() -> NgramModel:
    """Return an n-gram whose scores are all 0, as a placeholder for kernels that require an LM argument."""
    zeros = np.zeros(len(SPECIAL_WORDS), np.float32)
    unigrams = NgramTable(np.arange(len(SPECIAL_WORDS))[:, None], zeros, zeros)
    return build_ngram(SPECIAL_WORDS, [unigrams])


@lru_cache(maxsize=4)
def get_null_word_scorer(tokenizer: Tokenizer) -> WordScorer:
    """Return a word scorer without an LM. It tracks word boundaries, so `word_bonus` can still be set on it."""
    return build_word_scorer(get_null_lm(), tokenizer, {})


def make_null_token_scorer() -> TokenScorer:
    """Return a placeholder with weight 0. It has no symbols, so kernels must not evaluate it."""
    symbols, symbol_offsets = pack_sequences([])
    automaton = get_null_lm().automaton
    return TokenScorer(automaton, symbols, symbol_offsets, start_state=0, weight=0.0, can_increase_score=False)


def combine_scorers(
    tokenizer: Tokenizer, word_scorer: WordScorer | None = None, token_scorers: Sequence[TokenScorer] = ()
) -> FusionScorers:
    """Combine the scorers of one search, whose scores are summed. Token scorers with weight 0 are omitted."""
    active_scorers = [scorer for scorer in token_scorers if scorer.weight]
    if len(active_scorers) > MAX_TOKEN_SCORERS:
        raise ValueError(
            f"token_scorers must contain at most {MAX_TOKEN_SCORERS} scorers with a nonzero weight, "
            f"got {len(active_scorers)}."
        )
    padding = [make_null_token_scorer()] * (MAX_TOKEN_SCORERS - len(active_scorers))
    return FusionScorers(
        word_scorer=word_scorer or get_null_word_scorer(tokenizer),
        token_scorers=(*active_scorers, *padding),
        token_scorer_count=len(active_scorers),
        can_increase_score=any(scorer.can_increase_score for scorer in active_scorers),
    )
