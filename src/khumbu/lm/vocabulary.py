"""Mapping of an n-gram LM's vocabulary to the acoustic model's tokenizer, with checks that they are compatible."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from khumbu.base.errors import UserError
from khumbu.lm.ngram import SPECIAL_WORDS, UNKNOWN_ID, NgramModel
from khumbu.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MIN_UNIGRAM_COVERAGE = 0.5
"""The minimum fraction of the LM's unigram probability mass that the tokenizer must be able to encode."""
MIN_TEXT_COVERAGE = 0.1
"""The minimum fraction of the word occurrences in the training transcripts that the LM must contain."""

_MAX_WORD_LENGTH = 1000
_MAX_BPE_TOKEN_MASS = 0.05
"""An LM is considered a token LM if words with the SentencePiece prefix exceed this fraction of its unigram mass."""
_COVERAGE_LOG_THRESHOLD = 0.99
"""A unigram coverage below this is logged at the INFO level, and otherwise at the DEBUG level."""


def _map_words_to_ids(model: NgramModel, normalize_text: Callable[[str], str]) -> dict[str, int]:
    """Return the id of each normalized LM word, excluding `SPECIAL_WORDS`.

    If `normalize_text` maps several words to the same string, the one with the highest unigram probability is used.
    """
    words = normalize_text(model.vocabulary_bytes.decode()).split("\n")
    ids_by_probability = np.argsort(model.unigram_log_probs).tolist()
    return {words[word_id]: word_id for word_id in ids_by_probability if word_id >= len(SPECIAL_WORDS)}


def _compute_unigram_coverage(model: NgramModel, word_ids: Iterable[int]) -> float:
    """Return the unigram probability mass of `word_ids`, as a fraction of the mass of all non-special words."""
    probabilities = 10.0 ** model.unigram_log_probs.astype(float)
    total_mass = max(probabilities[len(SPECIAL_WORDS) :].sum(), 1e-300)
    return float(probabilities[list(word_ids)].sum() / total_mass)


def get_encodable_words(
    model: NgramModel, tokenizer: Tokenizer, lm_name: str, training_texts: Iterable[str] = ()
) -> dict[str, int]:
    """Return the LM id of each word of the word LM `model` that `tokenizer` can encode, in the tokenizer's case.

    Raise `UserError` if `model` is a token LM, if those words cover less than `MIN_UNIGRAM_COVERAGE` of its unigram
    mass, or if they cover less than `MIN_TEXT_COVERAGE` of `training_texts`. `lm_name` identifies the LM in messages.
    """
    apostrophe = "’" if tokenizer.can_encode("’") else "'"
    word_to_id = _map_words_to_ids(model, lambda text: tokenizer.match_case(text).replace("’", apostrophe))
    bpe_token_ids = (word_id for word, word_id in word_to_id.items() if word.startswith("▁"))
    if _compute_unigram_coverage(model, bpe_token_ids) > _MAX_BPE_TOKEN_MASS:
        raise UserError(f"{lm_name}: is an LM over tokens, but a word LM is required. Use it with a -tokenlm method.")

    encodable_words = {
        word: word_id
        for word, word_id in word_to_id.items()
        if len(word) <= _MAX_WORD_LENGTH and tokenizer.can_encode(word)
    }
    unigram_coverage = _compute_unigram_coverage(model, encodable_words.values())
    coverage_message = (
        f"{lm_name}: the tokenizer can encode {len(encodable_words)} of its {len(word_to_id)} words, "
        f"{unigram_coverage:.1%} by probability."
    )
    if unigram_coverage < MIN_UNIGRAM_COVERAGE:
        raise UserError(f"{coverage_message} Use an LM in the model's language and script.")

    counts_by_is_covered = Counter(word in encodable_words for text in training_texts for word in text.split())
    if counts_by_is_covered:
        text_coverage = counts_by_is_covered[True] / counts_by_is_covered.total()
        if text_coverage < MIN_TEXT_COVERAGE:
            raise UserError(
                f"{lm_name}: covers only {text_coverage:.1%} of the words in the training transcripts. "
                "Use an LM in their language."
            )
    log_level = logging.INFO if unigram_coverage < _COVERAGE_LOG_THRESHOLD else logging.DEBUG
    log.log(log_level, coverage_message)
    return encodable_words


def map_tokens_to_lm_ids(model: NgramModel, tokenizer: Tokenizer, lm_name: str) -> list[int]:
    """Return the word id in the token LM `model` for each token of `tokenizer`, or `UNKNOWN_ID` if it is absent.

    Raise `UserError` if the tokens cover less than `MIN_UNIGRAM_COVERAGE` of the LM's unigram mass. `lm_name`
    identifies the LM in the message.
    """
    word_to_id = _map_words_to_ids(model, tokenizer.match_case)
    lm_ids = [word_to_id.get(tokenizer.match_case(symbol), UNKNOWN_ID) for symbol in tokenizer.symbols]
    unigram_coverage = _compute_unigram_coverage(model, set(lm_ids) - {UNKNOWN_ID})
    if unigram_coverage < MIN_UNIGRAM_COVERAGE:
        raise UserError(
            f"{lm_name}: the model's tokens cover only {unigram_coverage:.1%} of its unigram probability. It is an LM "
            "over words, or over other tokens. Create a token LM with `khumbu lm train --tokens MODEL`."
        )
    return lm_ids
