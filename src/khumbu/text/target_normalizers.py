"""Normalizers for training targets, LM text and hotwords. Their output is the text that the model is trained to emit.

Unlike those in `scoring_normalizers.py`, they preserve every character that is part of a word's spelling.
"""

import unicodedata
from collections.abc import Callable

import regex

from khumbu.text.casing import to_lower_case, to_upper_case
from khumbu.text.scoring_normalizers import normalize_form, remove_markup

# Typographic variants of letters. NFKC would also decompose orthographically distinct letters, such as Thai U+0E33.
_PRESENTATION_FORMS = regex.compile(
    r"[\p{dt=Wide}\p{dt=Narrow}\p{dt=Font}\p{dt=Initial}\p{dt=Medial}\p{dt=Final}\p{dt=Isolated}\uFB00-\uFB17ĲĳĿŀ]+"
)
_EQUIVALENT_CHARACTERS = str.maketrans({"’": "'", "\u2010": "-", "\u2011": "-"})
_INVISIBLE = regex.compile(
    r"""
    [^\P{Cf}\u200C\u200D\u180E]                                # Format characters, except joiners.
    | (?<! [\p{L}\p{M}] ) [\u200C\u200D\u180E]+                # A joiner that follows no letter.
    | (?<= [\p{Latin}\p{Cyrillic}\p{Greek}] ) [\u200C\u200D]+  # A ligature hint.
    | (?<! \p{ccc=Virama} ) \u200C+ (?! [\u200C\u200D]* [\p{L}\p{M}] )  # A non-joiner that separates nothing.
    | [\u0640\u055B\u055C\u055E]  # Arabic elongation, and Armenian sentence punctuation, which occurs inside words.
    """,
    regex.VERBOSE,
)
_LETTER = r"[\p{L}\p{M}\p{N}]"
_SPELLING_PUNCTUATION = rf"""
    (?<= {_LETTER} ) ['‘] (?= {_LETTER} )                   # don't
    | (?<= [og] ) ‘                                         # Uzbek tog‘
    | (?<= l ) · (?= l )                                    # Catalan col·legi
    | (?<= \p{{Hebrew}} ) (?: ׳ | ["״] (?= \p{{Hebrew}} ) )  # geresh and gershayim
    | (?<= \p{{Tibetan}} ) [\u0F0B\u0F0C]                   # the syllable separator
    | [\u104C-\u104F\u06FD\u06FE]                           # Burmese and Sindhi words that Unicode classes as signs
"""
_COMPOUND_PUNCTUATION = rf"""
    (?<= {_LETTER} ) [-־&] (?= {_LETTER} )                  # peut-être, AT&T
    | (?<= \p{{Latin}} ) : (?= \p{{Latin}}{{1,4}} \b )      # Finnish EU:n
    | (?<= [\p{{Katakana}}ー] ) ・ (?= \p{{Katakana}} )
    | (?<= \d ) [.,:/] (?= \d )                             # 3.5, 10:30
    | (?<= \d ) [%\p{{Sc}}] | [%\p{{Sc}}] (?= \d )
    | (?<= {_LETTER} ) ' | ' (?= {_LETTER} )                # Italian po', Dutch 't. Quotes are removed earlier.
"""
_SINGLE_QUOTES = regex.compile(
    rf"""
    (?<! {_LETTER} ) ['‘] ( .*? ) ' (?! {_LETTER} )         # A pair.
    | (?<! {_LETTER} ) ' (?= \p{{Lu}} )                     # An opening quote. An elided word continues in lower case.
    """,
    regex.VERBOSE,
)


def _compile_punctuation_pattern(*exceptions: str) -> regex.Pattern[str]:
    """Return a pattern for any punctuation mark or symbol at which none of the `exceptions` matches."""
    return regex.compile(r"(?= [\p{P}\p{S}] ) (?!" + "|".join(exceptions) + ") .", regex.VERBOSE)


_PUNCTUATION_OUTSIDE_WORDS = _compile_punctuation_pattern(_SPELLING_PUNCTUATION)
_PUNCTUATION_OUTSIDE_COMPOUNDS = _compile_punctuation_pattern(_SPELLING_PUNCTUATION, _COMPOUND_PUNCTUATION)


def _unify_characters(text: str) -> str:
    """Remove tags and invisible characters, and convert each letter to a canonical encoding."""
    text = normalize_form(remove_markup(text))
    if text.isascii():
        return text
    text = _PRESENTATION_FORMS.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    text = _INVISIBLE.sub("", text.translate(_EQUIVALENT_CHARACTERS))
    text = regex.sub("\u200c{2,}", "\u200c", text)
    # Compose the Thai and Lao vowel AM, which is often typed as two code points.
    text = text.replace("\u0e4d\u0e32", "\u0e33").replace("\u0ecd\u0eb2", "\u0eb3")
    return unicodedata.normalize("NFC", text)


def _remove_punctuation(text: str, punctuation_pattern: regex.Pattern[str]) -> str:
    if text.replace(" ", "").isalnum():  # Most LM text is already normalized, and this test is much faster.
        return text
    return punctuation_pattern.sub(" ", text)


def _normalize_lower(text: str) -> str:
    text = _unify_characters(text)
    if "'" in text:
        text = _SINGLE_QUOTES.sub(r" \1 ", text)
    text = _remove_punctuation(to_lower_case(text), _PUNCTUATION_OUTSIDE_COMPOUNDS)
    return " ".join(text.split())


def _normalize_basic(text: str) -> str:
    text = _unify_characters(text)
    text = _remove_punctuation(to_lower_case(text), _PUNCTUATION_OUTSIDE_WORDS)
    return " ".join(text.split())


TARGET_NORMALIZERS: dict[str, Callable[[str], str]] = {
    "none": normalize_form,
    "lower": _normalize_lower,
    "basic": _normalize_basic,
    "upper": lambda text: to_upper_case(_normalize_basic(text)),
}
"""The normalizer for each value of `corpus.normalize`. All of them remove tags and apply NFC.

`lower` also removes case and sentence punctuation. `basic` and `upper` also split hyphenated words and numbers, for
pretrained vocabularies and lexicons that contain only letters and the apostrophe.
"""
