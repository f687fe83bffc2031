"""The tokenizer interface, the character tokenizer, and symbol table files."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

from khumbu.base.errors import UserError
from khumbu.base.files import read_json, read_numbered_lines, write_json, write_text
from khumbu.text.scoring_normalizers import SCORING_NORMALIZERS, make_case_converter
from khumbu.text.target_normalizers import TARGET_NORMALIZERS

SPECIAL_TOKENS = ("<blk>", "<sos/eos>", "<unk>")
"""The symbols with ids 0, 1 and 2, as in icefall."""


@dataclass(frozen=True)
class DecoderPrompt:
    """The language, task and preceding text on which Whisper's decoder is conditioned."""

    language: str | None = None
    translate: bool = False
    context: str = ""


class Tokenizer(ABC):
    """Converts between text and token ids. It defines the blank and word boundaries, so no search assumes them."""

    def __init__(self, symbols: Sequence[str], token_texts: Sequence[str], blank_id: int, unknown_id: int) -> None:
        self.symbols = list(symbols)
        self.token_texts = list(token_texts)
        """The text that each token appends to the output. A leading space marks a word boundary."""
        self.blank_id = blank_id
        self.unknown_id = unknown_id
        self.match_case = make_case_converter(self.token_texts)
        """Converts text to the letter case of the vocabulary."""
        eos_symbol = SPECIAL_TOKENS[1]
        self.eos_id = self.symbols.index(eos_symbol) if eos_symbol in self.symbols[:2] else blank_id
        """The token that ends an attention decoder's output."""
        self.suppressed_ids = [
            token for token, token_text in enumerate(self.token_texts) if not token_text and token != self.eos_id
        ]
        """The tokens that an attention decoder must never emit."""
        self.begin_suppressed_ids: list[int] = []
        """The tokens that an attention decoder must not emit as its first token."""
        self.language_ids: dict[str, int] = {}
        """The language tokens of a multilingual model, by language code."""

    def __len__(self) -> int:
        return len(self.symbols)

    @cached_property
    def alphabet(self) -> frozenset[str]:
        """The characters that occur in `token_texts`."""
        return frozenset("".join(self.token_texts))

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The UTF-8 text of each token, in the form that word LMs and hotwords are matched against."""
        return [token_text.encode() for token_text in self.token_texts]

    def format_token(self, token: int) -> str:
        """Return the string that represents `token` in recognition results."""
        return self.symbols[token]

    def normalize_for_lm(self, text: str) -> str:
        """Convert the model's output `text` to the form that LMs score."""
        return text

    @property
    def normalizer_name(self) -> str:
        """The key in TARGET_NORMALIZERS of the normalizer that matches the vocabulary's case and punctuation."""
        characters = "".join(self.token_texts)
        if characters.isupper():
            return "upper"
        if characters != characters.lower():
            return "none"
        if "-" in characters or not characters:
            return "lower"
        return "basic"

    def validate_prompt(self, prompt: DecoderPrompt) -> None:
        """Raise UserError if the model does not support `prompt`."""
        if prompt != DecoderPrompt():
            raise UserError("Only Whisper takes a language, a task or a prompt. Omit these options.")

    def encode_prompt(self, prompt: DecoderPrompt) -> list[int]:
        """Return the initial tokens of an attention decoder.

        If the model requires a language and `prompt.language` is None, return the tokens before the language token.
        """
        return [self.eos_id]

    def can_encode(self, word: str) -> bool:
        """Return whether `word` can be encoded without the unknown token."""
        return self.alphabet.issuperset(word)

    def find_encodable_form(self, text: str, normalizer_name: str) -> str | None:
        """Return the least aggressively normalized form of `text` that can be encoded, or None if there is none.

        The model's target normalizer `normalizer_name` is tried first, then the `basic` target and scoring normalizers.
        """
        for normalize in TARGET_NORMALIZERS[normalizer_name], TARGET_NORMALIZERS["basic"], SCORING_NORMALIZERS["basic"]:
            normalized_text = self.match_case(normalize(text))
            if all(map(self.can_encode, normalized_text.split())):
                return normalized_text
        return None

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`."""

    def decode(self, tokens: Iterable[int]) -> str:
        """Return the text of `tokens`, with single spaces between words."""
        text = "".join(map(self.token_texts.__getitem__, tokens))
        return " ".join(text.split())

    def encode_word_alternatives(self, text: str) -> list[list[list[int]]]:
        """Return, for each word of `text`, all token sequences that represent it."""
        return [[self.encode(word)] for word in text.split()]

    def to_symbol_text(self, text: str) -> str:
        """Encode `text` in the vocabulary's letter case, and return the token symbols separated by spaces."""
        tokens = self.encode(self.match_case(text))
        return " ".join(self.symbols[token] for token in tokens)

    def locate_words(self, tokens: Sequence[int], text: str) -> list[tuple[int, int]]:
        """Return the first and last index in `tokens` of each word of `text`, which `tokens` must encode."""
        word_spans: list[tuple[int, int]] = []
        is_inside_word = False
        for token_index, token in enumerate(tokens):
            token_text = self.token_texts[token]
            if token_text.startswith(" "):
                is_inside_word = False
            if not token_text.strip():
                continue
            if is_inside_word:
                first_index, _ = word_spans[-1]
                word_spans[-1] = (first_index, token_index)
            else:
                word_spans.append((token_index, token_index))
            is_inside_word = True
        return word_spans

    def locate_characters(self, tokens: Sequence[int]) -> list[tuple[int, int]]:
        """Return the first and last index in `tokens` of each decoded character, except whitespace."""
        character_spans = []
        for token_index, token in enumerate(tokens):
            for _ in "".join(self.token_texts[token].split()):
                character_spans.append((token_index, token_index))
        return character_spans

    def locate_substrings(self, tokens: Sequence[int], substrings: Sequence[str]) -> list[tuple[int, int]]:
        """Return the first and last index in `tokens` of each of the non-empty `substrings` that they encode in order.

        A token that spans two adjacent substrings is included in both.
        """
        character_spans = self.locate_characters(tokens)
        character_counts = (len("".join(substring.split())) for substring in substrings)
        offsets = accumulate(character_counts, initial=0)
        return [(character_spans[start][0], character_spans[end - 1][1]) for start, end in pairwise(offsets)]

    def save(self, directory: Path) -> None:
        """Write `tokens.txt` to `directory`. Subclasses also write the file that `load_tokenizer` reads."""
        write_symbol_table(directory / "tokens.txt", self.symbols)


class CharacterTokenizer(Tokenizer):
    """A tokenizer with one token per character and a `separator` token between words, as in wav2vec 2.0."""

    FILE_NAME = "characters.json"

    def __init__(
        self, symbols: Sequence[str], separator: str, special_tokens: Iterable[str], blank_id: int, unknown_id: int
    ):
        special_symbols = list(special_tokens)
        self._config = {"symbols": list(symbols), "separator": separator, "specials": special_symbols}
        text_overrides = dict.fromkeys(special_symbols, "")
        text_overrides[separator] = " "
        token_texts = [text_overrides.get(symbol, symbol) for symbol in symbols]
        super().__init__(symbols, token_texts, blank_id, unknown_id)
        self._id_by_text = {token_text: token for token, token_text in enumerate(self.token_texts)}

    def encode(self, text: str) -> list[int]:
        return [self._id_by_text.get(character, self.unknown_id) for character in text]

    @classmethod
    def read(cls, path: Path) -> "CharacterTokenizer":
        """Load the JSON file that `save` wrote."""
        config = read_json(path)
        return cls(config["symbols"], config["separator"], config["specials"], config["blank"], config["unknown"])

    def save(self, directory: Path) -> None:
        super().save(directory)
        write_json(directory / self.FILE_NAME, self._config | {"blank": self.blank_id, "unknown": self.unknown_id})


def write_symbol_table(path: Path, symbols: Iterable[str]) -> None:
    """Write one `symbol id` line per symbol to `path`, with ids counting from 0."""
    write_text(path, "".join(f"{symbol} {symbol_id}\n" for symbol_id, symbol in enumerate(symbols)))


def read_symbol_table(path: Path) -> list[str]:
    """Return the symbols of the `symbol id` lines in `path`, in file order."""
    return [line.rsplit(maxsplit=1)[0] for _, line in read_numbered_lines(path)]
