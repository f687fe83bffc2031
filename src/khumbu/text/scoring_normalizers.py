"""Text normalizers that scoring applies to both references and hypotheses.

The normalizers for training targets are in `target_normalizers.py`.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache

from khumbu.text.casing import to_lower_case
from khumbu.text.tags import remove_tags

_MARKUP = re.compile(r"</?[A-Za-z]\w*>")


def normalize_form(text: str) -> str:
    """Remove tags, collapse whitespace, and compose characters (NFC)."""
    return " ".join(unicodedata.normalize("NFC", remove_tags(text)).split())


def unify_encoding(text: str) -> str:
    """Remove tags, apply NFC and replace `’` with `'`: the scoring normalizer `none` without collapsing whitespace."""
    return unicodedata.normalize("NFC", remove_tags(text)).replace("’", "'")


def remove_markup(text: str) -> str:
    """Replace markup tags with spaces, even next to a word (`<i>word</i>`). Call it before removing punctuation."""
    return _MARKUP.sub(" ", text) if "<" in text else text


class _PunctuationTable(dict[int, str]):
    """A lazily populated `str.translate` table that removes punctuation, symbols and format characters.

    Apostrophes are preserved, and so are combining marks, with which many scripts write vowels.
    """

    def __missing__(self, code_point: int) -> str:
        character = chr(code_point)
        category = unicodedata.category(character)
        if character in "'’":
            replacement = "'"
        elif category == "Cf":
            replacement = ""
        elif category[0] in "PS":
            replacement = " "
        else:
            replacement = character
        self[code_point] = replacement
        return replacement


_PUNCTUATION_TABLE = _PunctuationTable()


def _normalize_basic(text: str) -> str:
    text = remove_tags(remove_markup(text))
    text = unicodedata.normalize("NFKC", text)
    words = to_lower_case(text).translate(_PUNCTUATION_TABLE).split()
    unquoted_words = (word.strip("'") for word in words)
    return " ".join(filter(None, unquoted_words))


@cache
def _load_english_normalizer() -> Callable[[str], str]:
    from whisper_normalizer.english import EnglishTextNormalizer

    return EnglishTextNormalizer()


def _normalize_english(text: str) -> str:
    english_normalizer = _load_english_normalizer()
    return normalize_form(english_normalizer(remove_tags(text)))


SCORING_NORMALIZERS: dict[str, Callable[[str], str]] = {
    "none": lambda text: " ".join(unify_encoding(text).split()),
    "basic": _normalize_basic,
    "upper": lambda text: _normalize_basic(text).upper(),
    "english": _normalize_english,
}
"""`none` only unifies the encoding. `basic` also removes case, punctuation and compatibility differences (NFKC).

`upper` is `basic` in upper case, which many trained models output. `english` is Whisper's normalizer
(arXiv 2212.04356), which also unifies numbers, contractions and spellings.
"""

UNSPACED_SCRIPT_RANGES = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
"""Thai, Lao, Japanese and Chinese, as ranges for a regular expression."""


def make_case_converter(symbols: Iterable[str]) -> Callable[[str], str]:
    """Return a function that converts text to the letter case of `symbols`, or the identity if they have none or both.

    Symbols that start with `<`, such as `<unk>`, are ignored.
    """
    characters = "".join(symbol for symbol in symbols if not symbol.startswith("<"))
    if characters.isupper():
        return str.upper
    if characters.islower():
        return str.lower
    return str
