"""Greedy search for the CTC, transducer and attention heads."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from khumbu.base.arrays import Array
from khumbu.models.model import Model
from khumbu.models.transducer import Transducer
from khumbu.search.attention import AttentionSearch, AttentionSearchOptions
from khumbu.search.beam import BeamSearchOptions
from khumbu.search.hypothesis import BatchSearch, Hypothesis
from khumbu.search.transducer import ContextPredictor, TransducerBeamSearch
from khumbu.text.tokenizer import Tokenizer


class _GreedySearch:
    """The base class of the frame-synchronous greedy searches. It stores one path for each utterance."""

    def __init__(self, tokenizer: Tokenizer, batch_size: int) -> None:
        self._tokenizer = tokenizer
        self._paths = [Hypothesis("", [], [], [], 0, 0) for _ in range(batch_size)]
        self._frame_counts = [0] * batch_size

    def _extend_path(self, row: int, symbols: Array, log_probs: Array, is_emitted: Array) -> None:
        """Append frames to the path of utterance `row`.

        The `(frames,)` arrays contain each frame's best symbol, its log-probability, and whether it is a new token.
        """
        path = self._paths[row]
        emission_frames = np.flatnonzero(is_emitted)
        path.tokens += symbols[emission_frames].tolist()
        path.first_frames += (self._frame_counts[row] + emission_frames).tolist()
        path.log_probs += log_probs[emission_frames].tolist()
        path.acoustic_score += float(log_probs.sum())
        self._frame_counts[row] += len(symbols)

    def reset_utterance(self, row: int) -> None:
        """Clear the path of batch row `row`."""
        self._paths[row] = Hypothesis("", [], [], [], 0, 0)
        self._frame_counts[row] = 0

    def get_hypotheses(self, hypothesis_count: int = 1) -> list[list[Hypothesis]]:
        """Return a copy of each utterance's path as its only hypothesis. `hypothesis_count` is ignored."""
        nbest_lists = []
        for path in self._paths:
            hypothesis = Hypothesis(
                text=self._tokenizer.decode(path.tokens),
                tokens=path.tokens.copy(),
                first_frames=path.first_frames.copy(),
                log_probs=path.log_probs.copy(),
                acoustic_score=path.acoustic_score,
                score=path.acoustic_score,
            )
            nbest_lists.append([hypothesis])
        return nbest_lists


class CtcGreedySearch(_GreedySearch):
    """CTC best-path decoding: takes the best symbol of each frame, merges repeats and removes blanks."""

    def __init__(self, tokenizer: Tokenizer, batch_size: int) -> None:
        super().__init__(tokenizer, batch_size)
        self._last_symbols = [tokenizer.blank_id] * batch_size

    def advance(self, chunks: Sequence[Tensor]) -> None:
        """Consume `(frames, vocabulary_size)` log-probabilities for each utterance."""
        maxima = torch.cat(list(chunks)).max(-1)
        best_log_probs = maxima.values.cpu().numpy()
        best_symbols = maxima.indices.cpu().numpy()
        frame_offsets = [0, *accumulate(map(len, chunks))]
        for row, (start, end) in enumerate(pairwise(frame_offsets)):
            symbols = np.append(self._last_symbols[row], best_symbols[start:end])
            is_emitted = (symbols[1:] != symbols[:-1]) & (symbols[1:] != self._tokenizer.blank_id)
            self._extend_path(row, symbols[1:], best_log_probs[start:end], is_emitted)
            self._last_symbols[row] = symbols[-1]

    def reset_utterance(self, row: int) -> None:
        super().reset_utterance(row)
        self._last_symbols[row] = self._tokenizer.blank_id


class TransducerGreedySearch(_GreedySearch):
    """Transducer greedy search on the model's device. Results are copied to the host only after the last frame."""

    def __init__(self, head: Transducer, tokenizer: Tokenizer, batch_size: int) -> None:
        super().__init__(tokenizer, batch_size)
        self._head = head
        self._predictor = ContextPredictor(head)
        self._predictor.precompute_table()
        self._contexts = torch.full((batch_size,), tokenizer.blank_id + 1, device=head.output.weight.device)

    @torch.no_grad()
    def search_on_device(self, chunks: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Decode one `(frames, joiner_dim)` chunk for each utterance, without synchronizing with the host.

        Returns three `(batch, max_chunk_length)` tensors: each frame's best symbol, its log-probability, and whether
        it is emitted.
        """
        tokenizer = self._tokenizer
        predictor = self._predictor
        device = self._contexts.device
        encoder_out = torch.cat(list(chunks))
        frame_offsets = torch.tensor([0, *accumulate(map(len, chunks))]).to(device, non_blocking=True)
        frame_indices = frame_offsets[:-1] + torch.arange(max(map(len, chunks)), device=device)[:, None]
        has_frame = frame_indices < frame_offsets[1:]
        step_symbols = []
        step_log_probs = []
        step_is_emitted = []
        for indices, is_active in zip(frame_indices.clamp(max=len(encoder_out) - 1), has_frame, strict=True):
            logits = self._head.run_joiner(
                encoder_out.index_select(0, indices), predictor.compute_outputs(self._contexts)
            )
            log_probs, symbols = logits.float().log_softmax(-1).max(-1)
            # <unk> counts as a blank, as in the beam search.
            is_emitted = is_active & (symbols != tokenizer.blank_id) & (symbols != tokenizer.unknown_id)
            next_contexts = (symbols + 1).add_(self._contexts, alpha=predictor.context_radix) % predictor.context_count
            self._contexts = torch.where(is_emitted, next_contexts, self._contexts)
            step_symbols.append(symbols)
            step_log_probs.append(log_probs)
            step_is_emitted.append(is_emitted)
        return torch.stack(step_symbols, 1), torch.stack(step_log_probs, 1), torch.stack(step_is_emitted, 1)

    def advance(self, chunks: Sequence[Tensor]) -> None:
        """Consume `(frames, joiner_dim)` projected encoder output for each utterance."""
        if not any(map(len, chunks)):
            return
        symbols, log_probs, is_emitted = (tensor.cpu().numpy() for tensor in self.search_on_device(chunks))
        for row, chunk in enumerate(chunks):
            length = len(chunk)
            self._extend_path(row, symbols[row, :length], log_probs[row, :length], is_emitted[row, :length])

    def reset_utterance(self, row: int) -> None:
        super().reset_utterance(row)
        self._contexts[row] = self._tokenizer.blank_id + 1


def make_greedy_search(model: Model, head: str, tokenizer: Tokenizer, batch_size: int) -> BatchSearch:
    """Create a greedy search over `batch_size` utterances. `head` is `ctc`, `attention` or `rnnt`."""
    if head == "ctc":
        return CtcGreedySearch(tokenizer, batch_size)
    if head == "attention":
        return AttentionSearch(model, tokenizer, batch_size, AttentionSearchOptions(temperatures=()))
    assert model.transducer is not None
    if model.device.type == "cuda":
        return TransducerGreedySearch(model.transducer, tokenizer, batch_size)
    # Beam size 1 gives the same path, and is faster on a CPU: it skips finished utterances and caches the predictor.
    return TransducerBeamSearch(model.transducer, tokenizer, batch_size, BeamSearchOptions(beam_size=1))
