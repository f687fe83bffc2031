"""Pretrained causal LMs from Hugging Face, for n-best rescoring."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from khumbu.base.batching import batch_by_length
from khumbu.base.hub import from_pretrained

_MAX_BATCH_TOKENS = 1000
_PADDING_ID = -100
"""The default `ignore_index` of `cross_entropy`."""


class _TokenChunk(NamedTuple):
    text_index: int
    token_ids: list[int]


class CausalLm:
    """Scores texts with the Hugging Face causal LM `model_name`, in float32."""

    def __init__(self, model_name: str, device: torch.device) -> None:
        self._model = from_pretrained("AutoModelForCausalLM", model_name, "a causal LM").float().to(device).eval()
        self._tokenizer = from_pretrained("AutoTokenizer", model_name, "a causal LM")

    def _tokenize_in_chunks(self, text: str) -> list[list[int]]:
        """Return the token ids of `text` in chunks that fit the model's context, each preceded by a start token."""
        tokenizer = self._tokenizer
        start_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        # These models are trained on cased, punctuated text. The final period penalizes an incomplete sentence.
        if text.isupper() or text.islower():
            text = text.capitalize()
        token_ids = tokenizer(text + ".", add_special_tokens=False, split_special_tokens=True)["input_ids"]
        chunk_length = getattr(self._model.config, "max_position_embeddings", _MAX_BATCH_TOKENS) - 1
        chunk_offsets = range(0, len(token_ids), chunk_length)
        return [[start_id, *token_ids[offset : offset + chunk_length]] for offset in chunk_offsets]

    @torch.no_grad()
    def score_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return the natural-log probability of each text, with shape `(len(texts),)`."""
        chunks = [
            _TokenChunk(text_index, token_ids)
            for text_index, text in enumerate(texts)
            for token_ids in self._tokenize_in_chunks(text)
        ]
        log_probs = np.zeros(len(texts))
        for chunk_indices in batch_by_length([len(chunk.token_ids) for chunk in chunks], _MAX_BATCH_TOKENS):
            batch = [chunks[index] for index in chunk_indices]
            sequences = [torch.tensor(chunk.token_ids) for chunk in batch]
            padded_ids = pad_sequence(sequences, batch_first=True, padding_value=_PADDING_ID).to(self._model.device)
            input_ids = padded_ids[:, :-1]
            target_ids = padded_ids[:, 1:]
            logits = self._model(input_ids.clamp(min=0), attention_mask=input_ids >= 0).logits
            token_losses = functional.cross_entropy(logits.flatten(0, 1), target_ids.flatten(), reduction="none")
            chunk_losses = token_losses.view(len(batch), -1).sum(1).cpu().numpy()
            np.subtract.at(log_probs, [chunk.text_index for chunk in batch], chunk_losses)
        return log_probs
