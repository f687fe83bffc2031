"""Tokenizes a text for forced alignment, and records the token range of each word."""

import logging
import unicodedata
from collections.abc import Iterator, Sequence

from khumbu.base.errors import format_truncated_list
from khumbu.inference.transcript import LocatedWord
from khumbu.text.lexicon import PhoneTokenizer
from khumbu.text.segmentation import Word, join_words
from khumbu.text.tokenizer import CharacterTokenizer, Tokenizer

log = logging.getLogger(__name__)


def _group_joined_words(words: Sequence[Word]) -> Iterator[range]:
    """Yield the index range of each group of words that have no spaces between them."""
    starts = [index for index, word in enumerate(words) if index == 0 or not word.joined]
    return map(range, starts, [*starts[1:], len(words)])


def _find_encodable_forms(words: Sequence[Word], tokenizer: Tokenizer, normalizer: str) -> list[str | None]:
    """Return the normalized text of each word in a group of joined words, or None if it cannot be encoded."""
    if isinstance(tokenizer, PhoneTokenizer):
        # Lexicon entries are delimited by spaces, so all words of the group share one entry.
        return [tokenizer.find_encodable_form(join_words(words), normalizer)] * len(words)
    forms = []
    for word in words:
        form = tokenizer.find_encodable_form(word.text, normalizer)
        last_character = word.text[-1]
        ends_with_punctuation = unicodedata.category(last_character).startswith("P")
        if form and ends_with_punctuation and form[-1] != last_character:
            form += " "  # In the training targets, a space replaced this punctuation.
        forms.append(form)
    return forms


def _tokenize_word_group(forms: Sequence[str], tokenizer: Tokenizer) -> tuple[list[int], list[tuple[int, int]]]:
    """Return the tokens of a group of joined word `forms`, and the first and last token index of each form."""
    text = forms[0] if isinstance(tokenizer, PhoneTokenizer) else "".join(forms).strip()
    tokens = tokenizer.encode(text)
    token_ranges = tokenizer.locate_substrings(tokens, forms) if len(forms) > 1 else [(0, len(tokens) - 1)]
    token_ranges[0] = (0, token_ranges[0][1])  # A token that only marks a word start belongs to the first word.
    return tokens, token_ranges


def tokenize_words(
    words: Sequence[Word], tokenizer: Tokenizer, normalizer: str
) -> tuple[list[int], dict[int, LocatedWord]]:
    """Return the tokens of `words`, and the token range of each word that has tokens, keyed by its index in `words`.

    `normalizer` names the model's text normalization. Words that cannot be encoded are skipped with a warning.
    """
    separator_tokens = tokenizer.encode(" ") if isinstance(tokenizer, CharacterTokenizer) else []
    tokens: list[int] = []
    located_words: dict[int, LocatedWord] = {}
    unencodable_words: list[str] = []
    for word_indices in _group_joined_words(words):
        group_forms = _find_encodable_forms(words[word_indices.start : word_indices.stop], tokenizer, normalizer)
        form_by_index = {}
        for index, form in zip(word_indices, group_forms, strict=True):
            if form is None:
                unencodable_words.append(words[index].text)
            elif form:
                form_by_index[index] = form
        if not form_by_index:
            continue
        group_tokens, token_ranges = _tokenize_word_group(list(form_by_index.values()), tokenizer)
        if tokens:
            tokens += separator_tokens
        for index, (first_token, last_token) in zip(form_by_index, token_ranges, strict=True):
            located_words[index] = LocatedWord(words[index], len(tokens) + first_token, len(tokens) + last_token)
        tokens += group_tokens
    if unencodable_words:
        log.warning(
            "The tokenizer cannot encode %s. Write numbers and symbols in their spoken form.",
            format_truncated_list(unencodable_words),
        )
    return tokens, located_words
