"""A small LSTM LM over the acoustic model's tokens, for n-best rescoring."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from khumbu.base.arrays import Array
from khumbu.base.batching import batch_by_length
from khumbu.base.files import write_text
from khumbu.base.hashing import compute_file_hash
from khumbu.base.progress import open_progress_bar
from khumbu.base.tensor_files import load_tensors, save_tensors

log = logging.getLogger(__name__)

TokenSequences = Sequence[Sequence[int]]

LSTM_WEIGHTS_FILENAME = "lstm.safetensors"

_SOS_EOS_ID = 1
_PADDING_ID = -100
"""The default `ignore_index` of `cross_entropy`."""
_MIN_BATCH_TOKENS = 200
_MAX_BATCH_TOKENS = 2000
_MIN_STEPS_PER_EPOCH = 50
"""The batch size is reduced for a small corpus to reach this number of steps, but not below `_MIN_BATCH_TOKENS`."""
_INITIAL_LEARNING_RATE = 0.004
_DROPOUT_PROBABILITY = 0.1
_MAX_GRADIENT_NORM = 1.0


def _make_batches(sentences: TokenSequences, max_batch_tokens: int = _MAX_BATCH_TOKENS) -> list[Array]:
    """Return batches of indices into `sentences`, grouped by length."""
    return batch_by_length([len(sentence) + 1 for sentence in sentences], max_batch_tokens)


class RecurrentLm(nn.Module):
    """A single-layer LSTM LM whose embeddings and hidden state have `hidden_dim` dimensions."""

    def __init__(self, vocabulary_size: int, hidden_dim: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, hidden_dim)
        self.lstm = nn.LSTM(hidden_dim, hidden_dim, batch_first=True)
        self.output = nn.Linear(hidden_dim, vocabulary_size)

    def forward(self, sentences: TokenSequences) -> Tensor:
        """Return the natural-log probability of each sentence including its end token, with shape `(batch_size,)`."""
        sequences = [torch.tensor([_SOS_EOS_ID, *sentence, _SOS_EOS_ID]) for sentence in sentences]
        padded_ids = pad_sequence(sequences, batch_first=True, padding_value=_PADDING_ID).to(self.output.weight.device)
        input_ids = padded_ids[:, :-1].clamp(min=0)
        target_ids = padded_ids[:, 1:]
        x = self.embedding(input_ids)
        x = functional.dropout(x, _DROPOUT_PROBABILITY, self.training)
        x = self.lstm(x)[0]
        x = functional.dropout(x, _DROPOUT_PROBABILITY, self.training)
        logits = self.output(x)
        token_losses = functional.cross_entropy(logits.flatten(0, 1), target_ids.flatten(), reduction="none")
        return -token_losses.view(len(sequences), -1).sum(1)

    @torch.no_grad()
    def score_sentences(self, sentences: TokenSequences) -> np.ndarray:
        """Switch to eval mode, and return the natural-log probability of each sentence, computed in batches."""
        self.eval()
        log_probs = np.empty(len(sentences))
        for sentence_indices in _make_batches(sentences):
            batch = [sentences[index] for index in sentence_indices]
            log_probs[sentence_indices] = self(batch).cpu().numpy()
        return log_probs

    @classmethod
    def load(cls, directory: Path) -> "RecurrentLm":
        """Load the model that `train_recurrent_lm` wrote to `directory`."""
        state_dict = load_tensors(directory / LSTM_WEIGHTS_FILENAME)[0]
        vocabulary_size, hidden_dim = state_dict["embedding.weight"].shape
        model = cls(vocabulary_size, hidden_dim)
        model.load_state_dict(state_dict)
        return model


def train_recurrent_lm(
    output_directory: Path,
    train_sentences: TokenSequences,
    dev_sentences: TokenSequences,
    vocabulary_size: int,
    hidden_dim: int,
    epoch_count: int,
    device: torch.device,
) -> float:
    """Train a `RecurrentLm` with AdamW and a linearly decaying learning rate.

    Save the epoch with the lowest per-token perplexity on `dev_sentences` to `output_directory`, and return that
    perplexity.
    """
    torch.manual_seed(0)
    model = RecurrentLm(vocabulary_size, hidden_dim).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), _INITIAL_LEARNING_RATE)
    train_token_count = sum(map(len, train_sentences))
    batch_tokens = min(_MAX_BATCH_TOKENS, max(_MIN_BATCH_TOKENS, train_token_count // _MIN_STEPS_PER_EPOCH))
    batches = _make_batches(train_sentences, batch_tokens)
    dev_token_count = sum(len(sentence) + 1 for sentence in dev_sentences)
    weights_path = output_directory / LSTM_WEIGHTS_FILENAME
    best_perplexity = math.inf
    with open_progress_bar() as report_progress:
        for epoch in range(epoch_count):
            model.train()
            batch_order = np.random.default_rng(epoch).permutation(len(batches))
            for step, batch_index in enumerate(batch_order):
                progress_fraction = (epoch + step / len(batches)) / epoch_count
                optimizer.param_groups[0]["lr"] = _INITIAL_LEARNING_RATE * (1 - progress_fraction)
                optimizer.zero_grad()
                batch = [train_sentences[index] for index in batches[batch_index]]
                loss = -model(batch).sum()
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM)
                optimizer.step()
                report_progress("Training the neural LM", progress_fraction, 1)
            perplexity = math.exp(-model.score_sentences(dev_sentences).sum() / dev_token_count)
            log.debug("Neural LM, epoch %d: dev perplexity %.2f", epoch + 1, perplexity)
            if perplexity < best_perplexity:
                best_perplexity = perplexity
                save_tensors(weights_path, model.state_dict())
        report_progress("Training the neural LM", 1, 1)
    write_text(output_directory / "digest.txt", compute_file_hash(weights_path))
    return best_perplexity
