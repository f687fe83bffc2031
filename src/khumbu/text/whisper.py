"""Whisper's tokenizer: byte-level BPE, and the special tokens that select the decoder's language and task."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from khumbu.base.errors import UserError, format_suggestion
from khumbu.base.files import read_json, write_json
from khumbu.text.target_normalizers import TARGET_NORMALIZERS
from khumbu.text.tokenizer import DecoderPrompt, Tokenizer

_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_NON_PRINTABLE_BYTES = sorted(set(range(256)) - set(_PRINTABLE_BYTES))
_BYTE_BY_CODE_POINT = dict(enumerate(_NON_PRINTABLE_BYTES, 256))
"""BPE symbols represent a printable byte by its Latin-1 character, and the others by code points from 256 on."""
_PUNCTUATION_BYTES = bytes(byte for byte in range(128) if not chr(byte).isalnum() and chr(byte) not in " '")
_MAX_CONTEXT_TOKENS = 223


class WhisperTokenizer(Tokenizer):
    """Whisper's byte-level BPE tokenizer. `config` is the content of `whisper.json`; see `from_huggingface`."""

    FILE_NAME = "whisper.json"

    def __init__(self, config: Mapping[str, Any]) -> None:
        try:
            import tokenizers
        except ImportError as error:
            raise UserError("Whisper's tokenizer requires the tokenizers package: pip install transformers") from error
        self._config = config
        self._bpe = tokenizers.Tokenizer.from_str(config["bpe"])
        self._bpe.encode_special_tokens = True  # Special token strings in the input are encoded as ordinary text.
        eos_id = config["end"]
        token_ids = range(config["size"])
        symbols = [self._bpe.id_to_token(token) or f"<{token}>" for token in token_ids]
        self._raw_token_bytes = [
            symbol.translate(_BYTE_BY_CODE_POINT).encode("latin-1") if token < eos_id else b""
            for token, symbol in enumerate(symbols)
        ]
        token_texts = [raw_bytes.decode(errors="replace") for raw_bytes in self._raw_token_bytes]
        super().__init__(symbols, token_texts, blank_id=eos_id, unknown_id=eos_id)
        self.eos_id = eos_id
        self.language_ids = config["languages"]
        self.match_case = str.lower
        self.suppressed_ids = sorted({*config["suppressed"], *token_ids[eos_id + 1 :]})
        self.begin_suppressed_ids = config["suppressed_first"]

    @classmethod
    def from_huggingface(
        cls, tokenizer_json: str, generation_config: Mapping[str, Any], vocabulary_size: int
    ) -> "WhisperTokenizer":
        """Create the tokenizer from a Hugging Face model's serialized tokenizer and its generation config."""
        language_ids: Mapping[str, int] = {}
        if generation_config.get("is_multilingual", True):
            language_ids = generation_config.get("lang_to_id") or {}
        eos_id = generation_config["eos_token_id"]
        if isinstance(eos_id, list):
            eos_id = eos_id[0]
        no_timestamps_id = generation_config["no_timestamps_token_id"]
        config = {
            "size": vocabulary_size,
            "start": generation_config["decoder_start_token_id"],
            "end": eos_id,
            "context": generation_config.get("prev_sot_token_id") or no_timestamps_id - 2,
            "no_timestamps": no_timestamps_id,
            "languages": {symbol.strip("<|>"): token for symbol, token in language_ids.items()},
            "tasks": generation_config.get("task_to_id"),
            "suppressed": generation_config.get("suppress_tokens") or [],
            "suppressed_first": generation_config.get("begin_suppress_tokens") or [],
            "bpe": tokenizer_json,
        }
        return cls(config)

    @classmethod
    def read(cls, path: Path) -> "WhisperTokenizer":
        """Load the JSON file that `save` wrote."""
        return cls(read_json(path))

    def save(self, directory: Path) -> None:
        super().save(directory)
        write_json(directory / self.FILE_NAME, self._config)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return [raw_bytes.lower().translate(None, _PUNCTUATION_BYTES) for raw_bytes in self._raw_token_bytes]

    def format_token(self, token: int) -> str:
        return self.token_texts[token].replace(" ", "▁")

    def normalize_for_lm(self, text: str) -> str:
        return TARGET_NORMALIZERS["basic"](text)

    def can_encode(self, word: str) -> bool:
        return True

    def encode(self, text: str) -> list[int]:
        if not text:
            return []
        return list(self._bpe.encode(" " + text, add_special_tokens=False).ids)

    def _decode_bytes(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self._raw_token_bytes.__getitem__, tokens))

    def decode(self, tokens: Iterable[int]) -> str:
        text = self._decode_bytes(tokens).decode(errors="ignore")
        return " ".join(text.split())

    def _locate_matches(self, tokens: Sequence[int], pattern: str) -> list[tuple[int, int]]:
        """Return the first and last index in `tokens` of each match of `pattern` in the decoded text.

        Matches are mapped through byte offsets, since a token may contain part of a multi-byte character.
        """
        token_index_by_byte = [index for index, token in enumerate(tokens) for _ in self._raw_token_bytes[token]]
        text = self._decode_bytes(tokens).decode(errors="surrogateescape")
        character_sizes = (len(character.encode(errors="surrogateescape")) for character in text)
        byte_offsets = [0, *accumulate(character_sizes)]
        token_spans = []
        for match in re.finditer(pattern, text):
            if not match[0].encode(errors="ignore"):  # The match is only invalid UTF-8, which `decode` omits.
                continue
            first_byte = byte_offsets[match.start()]
            last_byte = byte_offsets[match.end()] - 1
            token_spans.append((token_index_by_byte[first_byte], token_index_by_byte[last_byte]))
        return token_spans

    def locate_words(self, tokens: Sequence[int], text: str) -> list[tuple[int, int]]:
        return self._locate_matches(tokens, r"\S+")

    def locate_characters(self, tokens: Sequence[int]) -> list[tuple[int, int]]:
        return self._locate_matches(tokens, r"\S")

    def validate_prompt(self, prompt: DecoderPrompt) -> None:
        supported_languages = list(self.language_ids) or ["en"]
        if prompt.language is not None and prompt.language not in supported_languages:
            suggestion = format_suggestion(prompt.language, supported_languages)
            raise UserError(f'The model does not support the language "{prompt.language}". {suggestion}')
        if prompt.translate and not self.language_ids:
            raise UserError("The model is English-only, and cannot translate. Use a multilingual Whisper.")

    def encode_prompt(self, prompt: DecoderPrompt) -> list[int]:
        context_tokens = self.encode(prompt.context)[-_MAX_CONTEXT_TOKENS:]
        prefix_tokens = []
        if context_tokens:
            prefix_tokens = [self._config["context"], *context_tokens]
        prefix_tokens.append(self._config["start"])
        if not self.language_ids:
            return [*prefix_tokens, self._config["no_timestamps"]]
        if prompt.language is None:
            return prefix_tokens
        task_id = self._config["tasks"]["translate" if prompt.translate else "transcribe"]
        return [*prefix_tokens, self.language_ids[prompt.language], task_id, self._config["no_timestamps"]]
