"""Perplexity of an n-gram LM on a text."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from khumbu.base.errors import UserError
from khumbu.lm.ngram import ARPA_LOG_ZERO, BOS_WORD, EOS_WORD, UNKNOWN_ID, NgramModel
from khumbu.text.scoring_normalizers import make_case_converter

_BATCH_SENTENCES = 20_000


@dataclass(frozen=True)
class PerplexityResult:
    """The result of `compute_perplexity`. The field names are the keys of `khumbu lm perplexity --json`."""

    perplexity: float
    logprob: float
    """The total log10 probability, including the `</s>` of each sentence."""
    words: int
    """The number of words, excluding `</s>`."""
    oov: int
    """The number of out-of-vocabulary (OOV) words."""


def compute_perplexity(model: NgramModel, sentences: Iterable[str]) -> PerplexityResult:
    """Compute the perplexity of `model` on `sentences`, after converting them to the case of the LM's vocabulary.

    OOV words are scored as `<unk>`. If the LM has no `<unk>`, they are excluded from the perplexity, as in SRILM.
    """
    convert_case = make_case_converter(model.words)
    is_closed_vocabulary = model.unigram_log_probs[UNKNOWN_ID] <= ARPA_LOG_ZERO
    total_log_prob = 0.0
    scored_count = 0
    word_count = 0
    oov_count = 0
    sentence_iterator = iter(sentences)
    while batch := list(islice(sentence_iterator, _BATCH_SENTENCES)):
        texts = (convert_case(sentence.removeprefix(BOS_WORD).removesuffix(EOS_WORD)) for sentence in batch)
        word_ids, log_probs, _ = model.score_sentences([model.encode_words(text.split()) for text in texts])
        oov_mask = word_ids == UNKNOWN_ID
        if is_closed_vocabulary:
            log_probs = log_probs[~oov_mask]
        total_log_prob += float(log_probs.sum())
        scored_count += len(log_probs)
        word_count += len(word_ids) - len(batch)
        oov_count += int(oov_mask.sum())
    if not word_count:
        raise UserError("The text has no words. Specify a file with one sentence per line.")
    perplexity = 10 ** (-total_log_prob / scored_count)
    return PerplexityResult(perplexity, total_log_prob, word_count, oov_count)
