"""Contextual biasing (hotwords): a per-character bonus for listed phrases, subtracted again if the match fails."""

import logging
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from khumbu.base.errors import UserError
from khumbu.lm.automaton import BackoffAutomaton, build_byte_trie, compute_suffix_links
from khumbu.search.fusion import pack_sequences
from khumbu.search.scorers import TokenScorer
from khumbu.text.lexicon import PhoneTokenizer
from khumbu.text.segmentation import insert_word_boundaries
from khumbu.text.target_normalizers import TARGET_NORMALIZERS
from khumbu.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_SPACE_BYTE = ord(" ")
_END_SYMBOL = 256
"""The automaton's input symbol for the end of the utterance. Symbols 0 to 255 are bytes."""
MAX_HOTWORD_CHARACTERS = 1000
MAX_BOOSTED_CHARACTERS = 8
"""The bonus applies to at most this many characters, so that a long phrase cannot outweigh the acoustic score."""


def get_encodable_phrases(phrases: Iterable[str], tokenizer: Tokenizer, normalizer: str = "none") -> list[str]:
    """Return the distinct `phrases`, normalized to a form that `tokenizer` can encode.

    A phrase that has no such form is skipped with a warning.
    """
    encodable_phrases = []
    for phrase in phrases:
        if len(phrase) > MAX_HOTWORD_CHARACTERS:
            raise UserError(
                f'The hotword "{phrase[:40]}..." has {len(phrase)} characters, but the limit is '
                f"{MAX_HOTWORD_CHARACTERS}. Write one hotword per line."
            )
        encodable_form = tokenizer.find_encodable_form(phrase, normalizer)
        if encodable_form is None:
            normalized_phrase = tokenizer.match_case(TARGET_NORMALIZERS["basic"](phrase))
            if isinstance(tokenizer, PhoneTokenizer):
                reason = "the lexicon has no pronunciation for"
                units = set(normalized_phrase.split())
            else:
                reason = "the tokenizer cannot encode"
                units = set(normalized_phrase) - {" "}
            oov_list = ", ".join(repr(unit) for unit in sorted(units) if not tokenizer.can_encode(unit))
            log.warning('The hotword "%s" is ignored: %s %s.', phrase, reason, oov_list)
        elif encodable_form:
            encodable_phrases.append(encodable_form)
    return list(dict.fromkeys(encodable_phrases))


def _delimit_words(text: str) -> bytes:
    """Return `text` in UTF-8, with exactly one space before and after each word."""
    return " ".join(["", *insert_word_boundaries(text).split(), ""]).encode()


def _build_automaton(patterns: list[bytes]) -> BackoffAutomaton:
    """Build the Aho-Corasick automaton for `patterns`, with arc and back-off weights in units of characters."""
    # After each space inside a pattern, a further space leads to a node that backs off to its parent.
    repeated_space_prefixes = {
        pattern[: index + 1] + b" "
        for pattern in patterns
        for index in range(1, len(pattern) - 1)
        if pattern[index] == _SPACE_BYTE
    }
    trie = build_byte_trie([*patterns, *repeated_space_prefixes], alphabet_size=_END_SYMBOL + 1)
    pattern_end_nodes = trie.terminal_nodes[: len(patterns)]
    space_loop_nodes = trie.terminal_nodes[len(patterns) :]
    node_count = len(trie.label)
    arc_weights = np.zeros(node_count, np.float32)
    backoff_weights = np.zeros(node_count, np.float32)
    suffix_links = np.empty_like(trie.label)
    # The automaton has read-only views of these three arrays, which are filled in below.
    automaton = BackoffAutomaton(
        trie.label, arc_weights, suffix_links, trie.first_child, backoff_weights
    ).to_read_only()
    compute_suffix_links(automaton, suffix_links, arc_weights)
    suffix_links[space_loop_nodes] = trie.parent[space_loop_nodes]

    # Depth 1 is skipped: every pattern starts with a space, which has no bonus.
    level_ranges = list(pairwise(trie.level_offsets[1:]))
    starts_character = (trie.label != _SPACE_BYTE) & (trie.label & 0xC0 != 0x80)
    character_counts = np.zeros(node_count)
    for start, end in level_ranges:
        uncapped_counts = character_counts[trie.parent[start:end]] + starts_character[start:end]
        character_counts[start:end] = np.minimum(uncapped_counts, MAX_BOOSTED_CHARACTERS)

    match_bonuses = np.zeros(node_count)
    match_bonuses[pattern_end_nodes] = character_counts[pattern_end_nodes]
    for start, end in level_ranges:  # A phrase that ends inside a longer phrase also matches.
        match_bonuses[start:end] += match_bonuses[suffix_links[start:end]]
    match_bonuses[space_loop_nodes] = 0

    # A node with children carries a provisional bonus for its partial match. Every outgoing arc subtracts it.
    has_children = np.diff(trie.first_child) > 0
    partial_bonuses = character_counts * has_children
    partial_bonuses[space_loop_nodes] = partial_bonuses[trie.parent[space_loop_nodes]]
    arc_weights[:] = match_bonuses + partial_bonuses - partial_bonuses[trie.parent]
    backoff_weights[:] = partial_bonuses[suffix_links] - partial_bonuses
    return automaton


def build_hotword_scorer(phrases: Iterable[str], tokenizer: Tokenizer, bonus: float) -> TokenScorer:
    """Build a scorer that adds `bonus` for each matched character of `phrases`.

    It is an Aho-Corasick automaton over UTF-8 bytes, so every tokenization of a phrase matches, but only at word
    boundaries. A space is inserted at every word boundary of both phrases and tokens, so a phrase also matches in a
    script without spaces and before punctuation. Consecutive spaces count as one.

    For a `PhoneTokenizer`, the scorer's inputs are not tokens but the indices of the lexicon's words.
    """
    automaton = _build_automaton([_delimit_words(phrase) for phrase in phrases])
    if isinstance(tokenizer, PhoneTokenizer):
        token_bytes = [_delimit_words(word).removeprefix(b" ") for word in tokenizer.pronunciations]
    else:
        token_bytes = [insert_word_boundaries(text).encode() for text in tokenizer.token_texts]
    symbols, symbol_offsets = pack_sequences([*token_bytes, (_SPACE_BYTE, _END_SYMBOL)])
    return TokenScorer(
        automaton, symbols, symbol_offsets, start_state=1 + _SPACE_BYTE, weight=float(bonus), can_increase_score=True
    )
