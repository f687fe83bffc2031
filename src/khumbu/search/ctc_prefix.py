"""CTC prefix scores for joint CTC/attention decoding (Watanabe et al., 2017).

The forward variables are stored as probabilities with one log scale per prefix, not as log-probabilities, so that one
matrix product scores every next token.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from khumbu.base.arrays import Array
from khumbu.base.jit import compile_kernel

_MIN_PROBABILITY = 1e-290
_NONBLANK = 0
_BLANK = 1


@compile_kernel
def _compute_forward_probs(onset_probs: Array, token_probs: Array, blank_probs: Array, forward_probs: Array) -> None:
    """Run the CTC forward recursion for each prefix's last token, into `(prefixes, 2, frames + 1)` `forward_probs`.

    `onset_probs` and `token_probs` are `(prefixes, frames)`, and `blank_probs` is `(utterances, frames)`.
    """
    for row in range(len(forward_probs)):
        prefixes_per_utterance = len(forward_probs) // len(blank_probs)
        utterance_blank_probs = blank_probs[row // prefixes_per_utterance]
        nonblank_prob = 0.0
        blank_prob = 0.0
        forward_probs[row, _NONBLANK, 0] = 0.0
        forward_probs[row, _BLANK, 0] = 0.0
        for frame_index in range(len(utterance_blank_probs)):
            blank_prob = (nonblank_prob + blank_prob) * utterance_blank_probs[frame_index]
            nonblank_prob = nonblank_prob * token_probs[row, frame_index] + onset_probs[row, frame_index]
            # Flush to zero, without a branch, before the values become denormal.
            nonblank_prob *= nonblank_prob > _MIN_PROBABILITY
            blank_prob *= blank_prob > _MIN_PROBABILITY
            forward_probs[row, _NONBLANK, frame_index + 1] = nonblank_prob
            forward_probs[row, _BLANK, frame_index + 1] = blank_prob


class CtcPrefixScorer:
    """Computes the CTC probability that a transcript starts with a prefix, for equally many prefixes per utterance.

    `log_probs` has a `(frames, vocabulary_size)` tensor for each utterance. Each starts with only the empty prefix.
    """

    def __init__(self, log_probs: Sequence[Tensor], blank_id: int, eos_id: int) -> None:
        self._blank_id = blank_id
        self._eos_id = eos_id
        batch_size = len(log_probs)
        max_frame_count = max(map(len, log_probs))
        self._probs = np.zeros((batch_size, log_probs[0].shape[1], max_frame_count))
        self._probs[:, blank_id] = 1  # Padding frames are blank with probability 1.
        for padded_probs, utterance_log_probs in zip(self._probs, log_probs, strict=True):
            padded_probs[:, : len(utterance_log_probs)] = utterance_log_probs.double().exp().T.cpu().numpy()
        self._forward_probs = np.zeros((batch_size, 1, 2, max_frame_count + 1))
        """`(utterances, prefixes, 2, frames + 1)`: sums over alignments that end in `_NONBLANK` and in `_BLANK`."""
        self._forward_probs[:, 0, _BLANK, 0] = 1
        self._forward_probs[:, 0, _BLANK, 1:] = self._probs[:, blank_id].cumprod(1)
        self._log_scales = np.zeros((batch_size, 1))
        self._last_tokens = np.full((batch_size, 1), blank_id)

    def score_next_tokens(self) -> Array:
        """Return the `(utterances, prefixes, vocabulary_size)` log-probability of each one-token extension.

        The entry for `eos_id` is the log-probability that the prefix is the complete transcript.
        """
        total_probs = self._forward_probs.sum(2)
        rows = np.arange(len(self._forward_probs))[:, None]
        extension_probs = total_probs[:, :, :-1] @ self._probs.transpose(0, 2, 1)
        # A repetition of the last token must follow a blank.
        repeat_probs = (self._forward_probs[:, :, _BLANK, :-1] * self._probs[rows, self._last_tokens]).sum(2)
        np.put_along_axis(extension_probs, self._last_tokens[:, :, None], repeat_probs[:, :, None], 2)
        extension_probs[:, :, self._eos_id] = total_probs[:, :, -1]
        return np.log(extension_probs.clip(_MIN_PROBABILITY)) + self._log_scales[:, :, None]

    def extend_prefixes(self, parent_indices: Array, tokens: Array) -> Array:
        """Replace the prefixes with those at `parent_indices` extended by `tokens`, both `(utterances, prefixes)`.

        Returns the `(utterances, prefixes, frames)` posterior distribution of the frame at which each token starts.
        """
        rows = np.arange(len(tokens))[:, None]
        forward_probs = self._forward_probs[rows, parent_indices]
        token_probs = self._probs[rows, tokens]
        differs_from_last = (tokens != self._last_tokens[rows, parent_indices])[:, :, None]
        onset_probs = (
            forward_probs[:, :, _BLANK, :-1] + differs_from_last * forward_probs[:, :, _NONBLANK, :-1]
        ) * token_probs
        prefix_probs = onset_probs.sum(2).clip(_MIN_PROBABILITY)
        onset_probs /= prefix_probs[:, :, None]
        self._forward_probs = forward_probs
        self._log_scales = self._log_scales[rows, parent_indices] + np.log(prefix_probs)
        self._last_tokens = tokens
        frame_count = onset_probs.shape[2]
        _compute_forward_probs(
            onset_probs.reshape(tokens.size, frame_count),
            token_probs.reshape(tokens.size, frame_count),
            np.ascontiguousarray(self._probs[:, self._blank_id]),
            forward_probs.reshape(tokens.size, 2, frame_count + 1),
        )
        return onset_probs

    def select_utterances(self, rows: Array) -> None:
        """Keep only the utterances at the indices `rows`."""
        self._probs = self._probs[rows]
        self._forward_probs = self._forward_probs[rows]
        self._log_scales = self._log_scales[rows]
        self._last_tokens = self._last_tokens[rows]
