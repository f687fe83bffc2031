"""The hybrid HMM head: state posteriors of tied left-biphone units, with the two-state topology of Povey et al. 2016.

A token in the context of the preceding token maps to a unit u. Its first frame has the state `2 * u`, and each further
frame the state `2 * u + 1`.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from khumbu.base.arrays import Array
from khumbu.text.lexicon import SILENCE_ID

STATES_PER_UNIT = 2
_MIN_BIPHONE_COUNT = 20
"""A biphone with fewer occurrences in the training text shares its token's context-independent unit."""
_PHONE_LOOP_FRAMES = 1.5
_SILENCE_LOOP_FRAMES = 10
"""With `_PHONE_LOOP_FRAMES`, the typical number of frames after a token's first, which initializes the prior."""


def tie_biphones(bigram_counts: Array, biphone_count: int) -> Array:
    """Return the `(tokens, tokens)` unit index of each token (column) after each preceding token (row).

    Units below the token count are context-independent. Each of the `biphone_count` most frequent bigrams in
    `bigram_counts` gets a unit of its own. Silence is always context-independent.
    """
    token_count = len(bigram_counts)
    unit_table = np.tile(np.arange(token_count), (token_count, 1))
    candidate_counts = bigram_counts.copy()
    candidate_counts[:, SILENCE_ID] = 0
    most_frequent = np.argsort(-candidate_counts, axis=None, kind="stable")[:biphone_count]
    selected = most_frequent[candidate_counts.flat[most_frequent] >= _MIN_BIPHONE_COUNT]
    unit_table.flat[selected] = token_count + np.arange(len(selected))
    unit_table[0] = unit_table[SILENCE_ID]
    unit_table[:, 0] = unit_table[:, SILENCE_ID]
    return unit_table


class HmmHead(nn.Module):
    """Maps encoder output to HMM state log-posteriors, and estimates the state prior.

    A state's logit is the sum of a context-independent term, which all units of its token share, and a term of its
    own. A rare biphone therefore starts from its monophone.
    """

    stored_unit_table: Tensor
    """`unit_table` as float32, the type of every tensor in a model directory."""

    def __init__(self, encoder_dim: int, vocabulary_size: int, biphone_count: int) -> None:
        super().__init__()
        self.biphone_count = biphone_count
        self.unit_count = vocabulary_size + biphone_count
        self.monophone = nn.Linear(encoder_dim, STATES_PER_UNIT * vocabulary_size, bias=False)
        self.biphone = nn.Linear(encoder_dim, STATES_PER_UNIT * self.unit_count)
        nn.init.zeros_(self.biphone.weight)
        self.prior_logits = nn.Parameter(torch.zeros(STATES_PER_UNIT * self.unit_count))
        self.register_buffer("stored_unit_table", torch.zeros(vocabulary_size, vocabulary_size))
        self.initialize_units(np.zeros((vocabulary_size, vocabulary_size)))

    @torch.no_grad()
    def initialize_units(self, bigram_counts: Array) -> None:
        """Tie the units, and initialize the prior and the output bias, from `(tokens, tokens)` bigram counts."""
        unit_table = tie_biphones(bigram_counts, self.biphone_count)
        self.stored_unit_table.copy_(torch.from_numpy(unit_table))
        unit_counts = 1 + np.bincount(unit_table.ravel(), bigram_counts.ravel(), self.unit_count)
        state_counts = unit_counts[:, None] * [1, _PHONE_LOOP_FRAMES]
        state_counts[SILENCE_ID, 1] = unit_counts[SILENCE_ID] * _SILENCE_LOOP_FRAMES
        log_prior = torch.from_numpy(np.log(state_counts / state_counts.sum())).flatten()
        self.prior_logits.copy_(log_prior)
        self.biphone.bias.copy_(log_prior)

    @property
    def unit_table(self) -> Tensor:
        """`(tokens, tokens)` int64: the unit of each token (column) after each preceding token (row)."""
        return self.stored_unit_table.long()

    @property
    def log_prior(self) -> Tensor:
        """`(states,)`: the log-probability of each state over the training frames."""
        return self.prior_logits.float().log_softmax(0)

    @property
    def monophone_states(self) -> Tensor:
        """`(states,)` int64: for each state, the same state of its token's context-independent unit."""
        unit_table = self.unit_table[:, 1:]
        tokens = torch.arange(1, len(unit_table), device=unit_table.device).expand_as(unit_table)
        unit_tokens = unit_table.new_zeros(self.unit_count).scatter_(0, unit_table.flatten(), tokens.flatten())
        state_offsets = torch.arange(STATES_PER_UNIT, device=unit_table.device)
        return (STATES_PER_UNIT * unit_tokens[:, None] + state_offsets).flatten()

    def forward(self, encoder_out: Tensor) -> Tensor:
        """Compute float32 `(..., states)` log-posteriors from `(..., dim)` encoder output."""
        weight = self.biphone.weight + self.monophone.weight.index_select(0, self.monophone_states)
        return functional.linear(encoder_out, weight, self.biphone.bias).float().log_softmax(-1)

    def compute_token_log_probs(self, encoder_out: Tensor) -> Tensor:
        """Compute `(..., tokens)` log-posteriors summed over each token's states, with silence as the blank.

        CTC's greedy search and Viterbi alignment apply to the result.
        """
        state_tokens = torch.div(self.monophone_states, STATES_PER_UNIT, rounding_mode="floor")
        state_tokens = state_tokens.masked_fill(state_tokens == SILENCE_ID, 0)
        membership = functional.one_hot(state_tokens, len(self.stored_unit_table)).float()
        return (self(encoder_out).exp() @ membership).clamp(min=1e-20).log()
