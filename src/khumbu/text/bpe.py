"""The SentencePiece tokenizer, and its training with a vocabulary size that is adapted to the text."""

import io
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import sentencepiece

from khumbu.base.errors import UserError
from khumbu.base.files import open_atomic, open_input
from khumbu.text.tokenizer import SPECIAL_TOKENS, Tokenizer

log = logging.getLogger(__name__)

_MAX_DEFAULT_VOCABULARY_SIZE = 500


class SentencePieceTokenizer(Tokenizer):
    """A subword tokenizer for a serialized SentencePiece model in which id 0 is the blank."""

    FILE_NAME = "bpe.model"

    def __init__(self, model_proto: bytes) -> None:
        self._model_proto = model_proto
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model_proto)
        symbols = [self._processor.id_to_piece(token) for token in range(len(self._processor))]
        token_texts = ["" if symbol in SPECIAL_TOKENS else symbol.replace("▁", " ") for symbol in symbols]
        super().__init__(symbols, token_texts, blank_id=0, unknown_id=self._processor.unk_id())

    @classmethod
    def read(cls, path: Path) -> "SentencePieceTokenizer":
        """Load a SentencePiece model from `path`, which is the model file or a directory that contains `bpe.model`."""
        if path.is_dir():
            path = path / cls.FILE_NAME
        with open_input(path, "rb") as file:
            model_proto = file.read()
        try:
            if model_proto:
                return cls(model_proto)
        except RuntimeError:
            pass
        raise UserError(f"{path}: is not a SentencePiece model. Specify the bpe.model that the model was trained with.")

    def encode(self, text: str) -> list[int]:
        # SentencePiece would match "<blk>" in a transcript, and a blank among the targets corrupts the loss.
        return [token or self.unknown_id for token in self._processor.encode(text)]

    def save(self, directory: Path) -> None:
        super().save(directory)
        with open_atomic(directory / self.FILE_NAME, "wb") as file:
            file.write(self._model_proto)


def compute_default_vocabulary_size(alphabet_size: int, word_count: int) -> int:
    """Return the vocabulary size for a text with `alphabet_size` distinct characters and `word_count` running words.

    The size grows with the square root of `word_count`, so that each token occurs often in the training data.
    """
    min_size = alphabet_size + len(SPECIAL_TOKENS)
    subword_count = round(math.sqrt(word_count) / 2)
    return max(min_size, min(_MAX_DEFAULT_VOCABULARY_SIZE, min_size + subword_count))


def train_sentencepiece(
    texts: Sequence[str], vocabulary_size: int | None = None, character_level: bool = False
) -> SentencePieceTokenizer:
    """Train a unigram SentencePiece model on `texts`, or a character model if `character_level` is true.

    `vocabulary_size` defaults to `compute_default_vocabulary_size`. It is increased to cover all characters, and
    reduced if the text has too few distinct subwords.
    """
    texts = [text for text in texts if text]
    if not texts:
        raise UserError("Every training transcript is empty. Check the corpus's text.")
    alphabet_size = len(set().union(*texts) | {" "})
    min_size = alphabet_size + len(SPECIAL_TOKENS)
    word_count = sum(text.count(" ") + 1 for text in texts)
    target_size = vocabulary_size or compute_default_vocabulary_size(alphabet_size, word_count)
    model_buffer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model_buffer,
        model_type="char" if character_level else "unigram",
        vocab_size=min_size if character_level else max(target_size, min_size),
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        max_sentence_length=1 << 20,
        user_defined_symbols=list(SPECIAL_TOKENS[:2]),
        unk_id=2,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,  # The vocabulary must not depend on the machine.
        minloglevel=2,
    )
    tokenizer = SentencePieceTokenizer(model_buffer.getvalue())
    if vocabulary_size and len(tokenizer) != vocabulary_size and not character_level:
        cause = "has too many distinct characters" if vocabulary_size < min_size else "has too few distinct subwords"
        log.warning("tokens.size is %d, but the text %s. Using %d.", vocabulary_size, cause, len(tokenizer))
    return tokenizer
