"""Data structures and Numba kernels for shallow fusion and contextual biasing in beam search.

Numba cannot cache a kernel that takes functions as arguments, so scorers are plain data of two kinds: automata over
tokens (token n-grams, LODR, hotwords), and one word n-gram with a byte trie of its vocabulary. Scores are natural logs.
"""

import math
from typing import Any, NamedTuple

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_kernel, to_int64
from khumbu.lm.automaton import BackoffAutomaton, advance_state, find_child
from khumbu.lm.ngram import EOS_ID, UNKNOWN_ID

LN10 = math.log(10)
MAX_TOKEN_SCORERS = 3
OOV_WORD_ID = -1
OOV_HOTWORD_ID = -2
OOV_CHARACTER_SCORE = -LN10
"""The score of each character of an out-of-vocabulary (OOV) word: about the entropy of an English letter, negated."""
_SPACE_BYTE = ord(" ")

SCORER_STATE_FIELDS = [
    ("fusion_score", "f8"),  # The weighted sum of all scorers' scores for the prefix.
    ("lookahead_score", "f8"),  # The unweighted LM look-ahead of the partial word. `fusion_score` includes it.
    ("word_end_score", "f8"),  # The increment of `fusion_score` if the partial word ends here.
    ("lm_state", "i4"),  # The word LM's state after the last complete word.
    ("word_end_lm_state", "i4"),  # The word LM's state if the partial word ends here.
    ("trie_node", "i4"),  # The partial word's node in the vocabulary trie, or -1 if no word has this prefix.
    ("character_count", "i4"),  # The length of the partial word.
    ("token_scorer_states", "i4", (MAX_TOKEN_SCORERS,)),
]
ScorerState = Any
"""An element of a structured array whose dtype includes `SCORER_STATE_FIELDS`."""


class TokenScorer(NamedTuple):
    """A weighted back-off automaton, and the sequence of its input symbols for each token."""

    automaton: BackoffAutomaton
    symbols: Array
    symbol_offsets: Array
    """Token t maps to `symbols[symbol_offsets[t]:symbol_offsets[t + 1]]`. An extra entry is the end of utterance."""
    start_state: int
    weight: float
    can_increase_score: bool
    """Whether a token's weighted score can be positive."""


class WordScorer(NamedTuple):
    """A word n-gram LM with a byte trie of its vocabulary, which provides unigram look-ahead for partial words."""

    lm: BackoffAutomaton
    trie_labels: Array
    trie_first_children: Array
    word_ids: Array
    """For each trie node, the LM id of the word that ends there, `OOV_WORD_ID` or `OOV_HOTWORD_ID`."""
    lookahead_scores: Array
    """For each trie node, the highest unigram score of the words with that prefix."""
    token_bytes: Array
    token_offsets: Array
    """The UTF-8 text of token t is `token_bytes[token_offsets[t]:token_offsets[t + 1]]`."""
    start_state: int
    oov_score: float
    """The unigram score of an OOV word, excluding `OOV_CHARACTER_SCORE` for its characters."""
    weight: float = 0.0
    word_bonus: float = 0.0
    unknown_penalty: float = 0.0


class FusionScorers(NamedTuple):
    """All scorers of one search. Build it with `khumbu.search.fusion.combine_scorers`."""

    word_scorer: WordScorer
    token_scorers: tuple[TokenScorer, ...]
    """Padded to `MAX_TOKEN_SCORERS`, so that one compiled kernel serves every combination of scorers."""
    token_scorer_count: int
    can_increase_score: bool


@compile_kernel
def score_token(scorer: TokenScorer, state: int, token: int) -> tuple[float, int]:
    """Return the weighted score of `token` in automaton state `state`, and the next state."""
    total_score = 0.0
    for position in range(scorer.symbol_offsets[token], scorer.symbol_offsets[token + 1]):
        score, state = advance_state(scorer.automaton, state, scorer.symbols[position])
        total_score += score
    return scorer.weight * total_score, state


@compile_kernel
def is_word_start(word_scorer: WordScorer, token: int) -> bool:
    """Return whether the text of `token` starts with a space."""
    offset = word_scorer.token_offsets[token]
    return offset < word_scorer.token_offsets[token + 1] and word_scorer.token_bytes[offset] == _SPACE_BYTE


@compile_kernel
def extend_scorer_state(scorers: FusionScorers, source: ScorerState, token: int, target: ScorerState) -> None:
    """Write to `target` the scorer state of prefix `source` extended by `token`.

    The `word_end_*` fields are not written; `precompute_word_end` sets them.
    """
    word_scorer = scorers.word_scorer
    fusion_score = source.fusion_score
    lookahead_score = source.lookahead_score
    lm_state = source.lm_state
    trie_node = to_int64(source.trie_node)
    character_count = to_int64(source.character_count)
    start_offset = word_scorer.token_offsets[token]
    if is_word_start(word_scorer, token):
        fusion_score += source.word_end_score
        lookahead_score = 0.0
        lm_state = source.word_end_lm_state
        trie_node = 0
        character_count = 0
        start_offset += 1

    for position in range(start_offset, word_scorer.token_offsets[token + 1]):
        byte = word_scorer.token_bytes[position]
        character_count += byte & 0xC0 != 0x80  # UTF-8 continuation bytes do not count.
        if trie_node > 0:
            trie_node = find_child(word_scorer.trie_labels, word_scorer.trie_first_children, trie_node, byte)
        elif trie_node == 0:
            trie_node = 1 + byte

    if character_count:
        oov_score = word_scorer.oov_score - word_scorer.unknown_penalty + OOV_CHARACTER_SCORE * character_count
        best_word_score = max(word_scorer.lookahead_scores[trie_node], oov_score) if trie_node >= 0 else oov_score
        # The look-ahead never increases within a word, so the search can prune a token before scoring it.
        new_lookahead_score = min(lookahead_score, best_word_score)
        fusion_score += word_scorer.weight * (new_lookahead_score - lookahead_score)
        lookahead_score = new_lookahead_score

    for index in range(scorers.token_scorer_count):
        score, next_state = score_token(scorers.token_scorers[index], source.token_scorer_states[index], token)
        target.token_scorer_states[index] = next_state
        fusion_score += score

    target.fusion_score = fusion_score
    target.lookahead_score = lookahead_score
    target.lm_state = lm_state
    target.trie_node = trie_node
    target.character_count = character_count


@compile_kernel
def precompute_word_end(word_scorer: WordScorer, state: ScorerState) -> None:
    """Set `state.word_end_score` and `state.word_end_lm_state`, which apply if the partial word ends here."""
    state.word_end_score = 0.0
    state.word_end_lm_state = state.lm_state
    if state.character_count:
        word_id = word_scorer.word_ids[state.trie_node] if state.trie_node >= 0 else OOV_WORD_ID
        score, state.word_end_lm_state = advance_state(word_scorer.lm, state.lm_state, max(word_id, UNKNOWN_ID))
        score *= LN10
        if word_id < 0:  # Replace the LM's unigram score for <unk> with `oov_score`.
            score += word_scorer.oov_score - LN10 * word_scorer.lm.weight[1 + UNKNOWN_ID]
        if word_id == OOV_WORD_ID:
            score += OOV_CHARACTER_SCORE * state.character_count - word_scorer.unknown_penalty
        state.word_end_score = word_scorer.weight * (score - state.lookahead_score) + word_scorer.word_bonus


@compile_kernel
def compute_final_fusion_score(scorers: FusionScorers, state: ScorerState) -> float:
    """Return the fusion score of `state` plus the scores for ending its partial word and the utterance."""
    word_scorer = scorers.word_scorer
    eos_log10_prob = advance_state(word_scorer.lm, state.word_end_lm_state, EOS_ID)[0]
    total_score = state.fusion_score + state.word_end_score + word_scorer.weight * LN10 * eos_log10_prob
    end_token = len(word_scorer.token_offsets) - 1
    for index in range(scorers.token_scorer_count):
        total_score += score_token(scorers.token_scorers[index], state.token_scorer_states[index], end_token)[0]
    return total_score
