"""Stage 3: building the tokenizer and the word list."""

import logging
from collections import Counter

from khumbu.base.errors import UserError, format_truncated_list
from khumbu.base.hashing import compute_file_hash, compute_value_hash
from khumbu.config.recipe import Config
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.stage_table import TOKENS
from khumbu.text.bpe import train_sentencepiece
from khumbu.text.lexicon import PhoneTokenizer
from khumbu.text.tokenizer import Tokenizer, write_symbol_table
from khumbu.text.tokenizer_loader import load_tokenizer
from khumbu.text.whisper import WhisperTokenizer

log = logging.getLogger(__name__)

_MAX_TRAINING_SENTENCES = 500_000
"""SentencePiece loads its training text into memory, and does not improve with more sentences than this."""


def _load_inherited_tokenizer(config: Config, word_counts: Counter[str]) -> Tokenizer | None:
    """Return the tokenizer of `train.init`, or None if `tokens.inherit` or the training text requires a new one."""
    token_config = config.tokens
    model_directory = config.train.init
    if model_directory is None or token_config.inherit == "never":
        return None
    has_custom_vocabulary = token_config.size is not None or token_config.unit != "bpe"
    if token_config.inherit == "auto" and has_custom_vocabulary:
        return None
    tokenizer = load_tokenizer(model_directory)
    if isinstance(tokenizer, WhisperTokenizer) and config.model.heads != ("attention",):
        log.info("Training a new vocabulary, since Whisper's is suitable only for its attention decoder.")
        return None
    unencodable_words = [word for word in word_counts if not tokenizer.can_encode(word)]
    word_list = format_truncated_list(unencodable_words)
    if isinstance(tokenizer, PhoneTokenizer) or (unencodable_words and token_config.inherit == "auto"):
        log.info("Training a new vocabulary, since that of %s cannot encode %s.", model_directory, word_list or "words")
        return None
    if 2 * sum(word_counts[word] for word in unencodable_words) > word_counts.total():
        raise UserError(
            f"{model_directory}: its tokenizer cannot encode most words, such as {word_list}. Remove tokens.inherit."
        )
    if unencodable_words:
        log.warning("The tokenizer of %s cannot encode %s, which are trained with <unk>.", model_directory, word_list)
    return tokenizer


def _read_training_text(experiment: Experiment) -> tuple[list[str], Counter[str]]:
    """Return a strided sample of the training transcripts, and the word counts of all of them."""
    sentences: list[str] = []
    word_counts = Counter[str]()
    stride = 1
    for index, cut in enumerate(experiment.load_cuts("train")):
        word_counts.update(cut.text.split())
        if index % stride == 0:
            sentences.append(cut.text)
        if len(sentences) > _MAX_TRAINING_SENTENCES:
            sentences = sentences[::2]
            stride *= 2
    if stride > 1:  # Every character is added as a sentence, so that sampling removes none from the vocabulary.
        sentences += sorted(set().union(*word_counts))
    return sentences, word_counts


def make_lang(experiment: Experiment) -> None:
    """Write `data/lang`: a phone, inherited or newly trained SentencePiece tokenizer, and `words.txt`."""
    token_config = experiment.config.tokens
    output_directory = experiment.get_partial_directory(TOKENS)
    sentences, word_counts = _read_training_text(experiment)
    tokenizer: Tokenizer
    if token_config.unit == "phone" and token_config.lexicon:
        tokenizer = PhoneTokenizer.read_lexicon(token_config.lexicon, word_counts)
        if experiment.config.needs_bigram_counts:
            tokenizer.count_bigrams(cut.text for cut in experiment.load_cuts("train"))
    elif inherited_tokenizer := _load_inherited_tokenizer(experiment.config, word_counts):
        tokenizer = inherited_tokenizer
    else:
        tokenizer = train_sentencepiece(sentences, token_config.size, character_level=token_config.unit == "char")
    tokenizer.save(output_directory)
    write_symbol_table(output_directory / "words.txt", ["<eps>", *sorted(word_counts)])
    log.info("%d tokens for %d words", len(tokenizer), len(word_counts))
    file_hashes = [compute_file_hash(path) for path in sorted(output_directory.iterdir())]
    experiment.write_output_hashes(TOKENS, {"the tokens": compute_value_hash(file_hashes)})
