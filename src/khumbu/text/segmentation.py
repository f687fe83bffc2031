"""Word segmentation for word times, captions, alignment and hotwords.

Whitespace delimits words. In a script that is written without spaces, each character is a word, together with the
marks, dependent vowels and punctuation that Unicode's line breaking rules (UAX #14) attach to it.
"""

from collections.abc import Iterable
from typing import NamedTuple

import regex

_UNSPACED_SCRIPTS = (
    r"\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Tibetan}\p{Javanese}\p{Balinese}\p{lb=Complex_Context}ー"
)
_UNSPACED = rf"[[{_UNSPACED_SCRIPTS}]--\p{{Nd}}]"
_UNSPACED_CHARACTER = regex.compile(_UNSPACED, regex.V1)
_OPENING = r"[\p{Ps}\p{Pi}\p{lb=Prefix_Numeric}¿¡]"
_WORD = regex.compile(
    rf"""
    [\p{{P}}\p{{S}}\p{{Cf}}]*
    (?:
        [\p{{Tibetan}}&&[\p{{L}}\p{{M}}]]+             # A syllable.
        | \p{{Logical_Order_Exception}}* {_UNSPACED}   # Thai and Lao write some vowels before their consonant.
          (?: \p{{InSC=Invisible_Stacker}} \p{{L}} | [\p{{M}}\p{{lb=CJ}}\p{{lb=NS}}ะาำๅๆະາຳໆ] )*
        | (?: [^{_UNSPACED}\p{{P}}\p{{S}}] | [[\p{{P}}\p{{S}}]&&[\x00-\u2027]] (?= [[\p{{L}}\p{{N}}]--{_UNSPACED}] ) )+
    )?
    (?: [[\p{{P}}\p{{S}}\p{{Cf}}]--{_OPENING}] | {_OPENING}+ $ )*
    """,
    regex.VERBOSE | regex.V1,
)
_SELF_DELIMITING_CHARACTER = regex.compile(rf"[{_UNSPACED}[\p{{P}}--['’]]]", regex.V1)


class Word(NamedTuple):
    """One word of a segmented text."""

    text: str
    joined: bool = False
    """Whether this word follows the previous word without a space."""


def contains_unspaced_script(text: str) -> bool:
    """Return whether `text` contains a character of a script that is written without spaces between words."""
    return not text.isascii() and _UNSPACED_CHARACTER.search(text) is not None


def split_words(text: str) -> list[Word]:
    """Return the words of `text`, which together contain all of its characters except whitespace."""
    words = []
    for field in text.split():
        word_texts = filter(None, _WORD.findall(field)) if contains_unspaced_script(field) else [field]
        words += [Word(word_text, joined=index > 0) for index, word_text in enumerate(word_texts)]
    return words


def join_words(words: Iterable[Word]) -> str:
    """Concatenate `words`, with one space before each word that is not `joined`. This inverts `split_words`."""
    return "".join(word.text if word.joined else f" {word.text}" for word in words).lstrip()


def insert_word_boundaries(fragment: str) -> str:
    """Insert spaces around each self-delimiting character: punctuation, and characters of scripts without spaces.

    Unlike `split_words` it needs no context, so `fragment` may be the text of a single token.
    """
    return _SELF_DELIMITING_CHARACTER.sub(r" \g<0> ", fragment)
