"""Loading a saved tokenizer of any type."""

from pathlib import Path

from khumbu.text.bpe import SentencePieceTokenizer
from khumbu.text.lexicon import PhoneTokenizer
from khumbu.text.tokenizer import CharacterTokenizer, Tokenizer
from khumbu.text.whisper import WhisperTokenizer


def load_tokenizer(path: Path) -> Tokenizer:
    """Load the tokenizer from `path`: `data/lang`, a model directory, or a SentencePiece model file."""
    lexicon_path = path / PhoneTokenizer.FILE_NAME
    if lexicon_path.exists():
        return PhoneTokenizer.load(lexicon_path)
    for tokenizer_class in CharacterTokenizer, WhisperTokenizer:
        tokenizer_path = path / tokenizer_class.FILE_NAME
        if tokenizer_path.exists():
            return tokenizer_class.read(tokenizer_path)
    return SentencePieceTokenizer.read(path)
