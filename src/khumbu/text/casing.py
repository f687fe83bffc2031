"""Case conversion that distinguishes the dotted and dotless i of Turkish and Azerbaijani."""

import re

_TURKIC_LETTERS = re.compile("[ıİğĞ]")
_WORD_WITH_CAPITAL_I = re.compile(r"\b\w*I\w*")


def _lower_capital_i(word: str, text_has_dotless_i: bool) -> str:
    is_turkic = (text_has_dotless_i and word != "I") or _TURKIC_LETTERS.search(word)
    return word.replace("I", "ı") if is_turkic else word


def to_lower_case(text: str) -> str:
    """Return `text` in lower case. `İ` becomes `i`, and `I` becomes `ı` if the word or text has Turkic letters."""
    if text.isascii() or not _TURKIC_LETTERS.search(text):
        return text.lower()
    text_has_dotless_i = "ı" in text or (text.isupper() and "İ" in text)
    text = _WORD_WITH_CAPITAL_I.sub(lambda match: _lower_capital_i(match[0], text_has_dotless_i), text)
    return text.replace("İ", "i").lower()


def to_upper_case(text: str) -> str:
    """Return `text` in upper case. `i` becomes `İ` if `text` also contains `ı`."""
    if "ı" in text:
        text = text.replace("i", "İ")
    return text.upper()
