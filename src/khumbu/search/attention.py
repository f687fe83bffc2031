"""Label-synchronous batched beam search with an attention decoder, optionally joint with CTC prefix scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from khumbu.base.arrays import Array
from khumbu.base.batching import batch_by_length
from khumbu.base.errors import UserError
from khumbu.models.attention import AttentionDecoder, KeyValueCache
from khumbu.models.model import Model
from khumbu.search.attention_kernels import align_tokens_to_frames, apply_shallow_fusion, count_repeated_suffix_tokens
from khumbu.search.ctc_prefix import CtcPrefixScorer
from khumbu.search.fusion import combine_scorers
from khumbu.search.hypothesis import Hypothesis
from khumbu.search.scorers import SCORER_STATE_FIELDS, FusionScorers
from khumbu.text.tokenizer import DecoderPrompt, Tokenizer

_SCORER_STATE_DTYPE = np.dtype(SCORER_STATE_FIELDS, align=True)
_STEP_DTYPE = np.dtype(
    [
        ("token", "i8"),
        ("log_prob", "f4"),  # The decoder's log-probability of `token`.
        ("alignment_row", "i4"),  # The token's row in the alignment weights of its step.
    ]
)
_MAX_CACHE_ELEMENTS = {"cpu": 1 << 27, "cuda": 1 << 31}
_ESTIMATED_TOKEN_COUNT = 32
"""The hypothesis length that is assumed when estimating the size of the self-attention cache."""
_STOP_MARGIN = 5
"""A search may stop with fewer than `beam_size` finished hypotheses if all active ones are this far below the best."""
_MAX_FINISHED_FRACTION = 0.25
"""Finished utterances stay in the batch up to this fraction, because copying the caches costs as much as a step."""
_MIN_LOG_PROB = -1e30
"""Replaces -inf before interpolation with CTC scores, where a weight of 0 would give NaN."""


@dataclass(frozen=True)
class AttentionSearchOptions:
    """The options of `AttentionSearch`. The defaults give greedy search with temperature fallback."""

    beam_size: int = 1
    ctc_weight: float = 0
    """The weight of the CTC prefix score in the acoustic score. The decoder's weight is `1 - ctc_weight`."""
    length_power: float = 1
    """Finished hypotheses are ranked by `score / length**length_power`."""
    prompt: DecoderPrompt = DecoderPrompt()  # noqa: RUF009
    temperatures: tuple[float, ...] = (0.2, 0.4, 0.6, 0.8, 1.0)
    """An utterance with a repetition loop is sampled at each of these in order, until a sample has no loop."""


class _Candidates(NamedTuple):
    """The best next tokens of each hypothesis, as `(utterances, hypotheses, candidates)`. The last one is EOS."""

    tokens: Array
    decoder_log_probs: Array
    acoustic_scores: Array
    """The score of the extended hypothesis: the decoder's total, interpolated with the CTC prefix score."""
    attention_weights: Array | None
    """`(utterances, hypotheses, frames)` cross-attention weights. None with CTC, which provides the alignment."""


class _FinishedHypothesis(NamedTuple):
    normalized_score: float
    acoustic_score: float
    steps: Array
    """`(tokens + 1,)` records of `_STEP_DTYPE`. The last is the EOS step."""


def build_cross_attention_cache(decoder: AttentionDecoder, encoder_outputs: Sequence[Tensor]) -> KeyValueCache:
    """Compute the cross-attention keys and values for one `(frames, encoder_dim)` tensor per utterance."""
    frame_counts = [len(encoder_out) for encoder_out in encoder_outputs]
    needs_padding = len(set(frame_counts)) != 1
    lengths = torch.tensor(frame_counts, device=encoder_outputs[0].device) if needs_padding else None
    return decoder.init_cache(pad_sequence(list(encoder_outputs), batch_first=True), lengths)


def detect_languages(decoder: AttentionDecoder, tokenizer: Tokenizer, cache: KeyValueCache) -> list[str]:
    """Return, for each utterance in `cache`, the language whose token is most probable after the start token."""
    batch_size = cache.cross_attention[0].shape[1]
    device = cache.cross_attention[0].device
    start_tokens = torch.tensor([tokenizer.encode_prompt(DecoderPrompt())] * batch_size, device=device)
    hidden_states = decoder(start_tokens, cache.copy_without_tokens())[0]
    language_embeddings = decoder.output.weight[list(tokenizer.language_ids.values())]
    logits = hidden_states[:, -1] @ language_embeddings.T
    languages = list(tokenizer.language_ids)
    return [languages[index] for index in logits.argmax(1).tolist()]


def group_by_cache_size(
    decoder: AttentionDecoder, encoder_outputs: Sequence[Tensor], hypotheses_per_utterance: int
) -> list[list[int]]:
    """Group the indices of the non-empty `encoder_outputs` so that each key-value cache fits `_MAX_CACHE_ELEMENTS`."""
    token_count = _ESTIMATED_TOKEN_COUNT * hypotheses_per_utterance
    position_counts = np.array([len(encoder_out) + token_count for encoder_out in encoder_outputs])
    cache_sizes = position_counts * 2 * decoder.config.dim * decoder.config.layers
    groups = []
    for group in batch_by_length(cache_sizes, _MAX_CACHE_ELEMENTS[decoder.output.weight.device.type]):
        nonempty_indices = [index for index in group.tolist() if len(encoder_outputs[index])]
        if nonempty_indices:
            groups.append(nonempty_indices)
    return groups


class _SearchPass:
    """One decoding pass over a batch: beam search if `temperature` is 0, and otherwise sampling of one hypothesis.

    Finished utterances are removed from the arrays during the search. A `row` indexes those arrays, and an
    `utterance_index` indexes `encoder_outputs`.
    """

    def __init__(self, search: "AttentionSearch", encoder_outputs: Sequence[Tensor], temperature: float = 0) -> None:
        batch_size = len(encoder_outputs)
        self.decoder = search.decoder
        self.tokenizer = search.tokenizer
        self.scorers = search.scorers
        self.options = search.options
        self.temperature = temperature
        self.beam_size = 1 if temperature else search.options.beam_size
        self.device = encoder_outputs[0].device
        self.rng = np.random.default_rng(0)
        self.cache = build_cross_attention_cache(self.decoder, encoder_outputs)
        self.ctc_scorer: CtcPrefixScorer | None = None
        if self.options.ctc_weight and search.model.ctc is not None:
            ctc_log_probs = [search.model.compute_ctc_log_probs(encoder_out) for encoder_out in encoder_outputs]
            self.ctc_scorer = CtcPrefixScorer(ctc_log_probs, self.tokenizer.blank_id, self.tokenizer.eos_id)

        # Indexed by utterance_index.
        self.languages = self._select_languages(batch_size)
        self.frame_counts = [len(encoder_out) for encoder_out in encoder_outputs]
        self.finished_hypotheses: list[list[_FinishedHypothesis]] = [[] for _ in encoder_outputs]
        self.has_repetition_loop = [False] * batch_size

        self.input_tokens = self._encode_prompts()
        """The decoder's next input, with one row for each hypothesis: first the prompt, then the last token."""
        self.alignment_weights: list[Array] = []
        """For each step, the `(hypotheses, frames)` weights that `alignment_row` indexes."""

        # Indexed by row.
        self.utterance_indices = np.arange(batch_size)
        self.is_finished = np.zeros(batch_size, bool)
        self.max_token_counts = np.minimum(self.frame_counts, self.decoder.max_tokens - self.input_tokens.shape[1])
        self.best_finished_scores = np.full(batch_size, -np.inf)
        self.best_normalized_scores = np.full(batch_size, -np.inf)

        # Indexed by row and hypothesis.
        self.decoder_scores = np.zeros((batch_size, 1))
        self.scorer_states = np.zeros((batch_size, 1), _SCORER_STATE_DTYPE)
        self.scorer_states["lm_state"] = self.scorers.word_scorer.start_state
        self.scorer_states["word_end_lm_state"] = self.scorers.word_scorer.start_state
        self.scorer_states["token_scorer_states"] = [scorer.start_state for scorer in self.scorers.token_scorers]
        self.parent_cache_rows = np.zeros((batch_size, 1), np.int64)
        """The row of the self-attention cache that each hypothesis extends."""
        self.step_history = np.zeros((batch_size, 1, 0), _STEP_DTYPE)

    @property
    def step_count(self) -> int:
        return self.step_history.shape[2]

    def _select_languages(self, batch_size: int) -> Sequence[str | None]:
        """Return each utterance's language: from the prompt, from the model config, or else detected."""
        language = self.options.prompt.language or self.decoder.config.language
        if self.tokenizer.language_ids and not language:
            return detect_languages(self.decoder, self.tokenizer, self.cache)
        return [language] * batch_size

    def _encode_prompts(self) -> Array:
        """Return the `(utterances, prompt_length)` prompt tokens, with each utterance's language."""
        prompts = [replace(self.options.prompt, language=language) for language in self.languages]
        prompt_tokens = np.array([self.tokenizer.encode_prompt(prompt) for prompt in prompts])
        prompt_length = prompt_tokens.shape[1]
        if prompt_length >= self.decoder.max_tokens:
            raise UserError(
                f"The prompt has {prompt_length} tokens, but the decoder is limited to {self.decoder.max_tokens} "
                "tokens for the prompt and the transcript together. Shorten the prompt."
            )
        return prompt_tokens

    def _compute_candidates(self) -> _Candidates:
        """Run the decoder for one step, and select the best next tokens of each hypothesis."""
        tokenizer = self.tokenizer
        ctc_weight = self.options.ctc_weight
        hidden_states, queries = self.decoder(torch.from_numpy(self.input_tokens).to(self.device), self.cache)
        logits = self.decoder.output(hidden_states[:, -1]).float()
        suppressed_ids = tokenizer.suppressed_ids
        if self.step_count == 0:
            suppressed_ids = suppressed_ids + tokenizer.begin_suppressed_ids
        logits[:, suppressed_ids] = -torch.inf
        log_probs = logits.log_softmax(-1).view(*self.decoder_scores.shape, -1)

        if self.ctc_scorer:
            ctc_scores = self.ctc_scorer.score_next_tokens()
            selection_scores = log_probs.clamp(min=_MIN_LOG_PROB) * (1 - ctc_weight)
            selection_scores = selection_scores + torch.from_numpy(ctc_scores).to(self.device) * ctc_weight
            selection_scores[:, :, tokenizer.suppressed_ids] = -torch.inf
            attention_weights = None
        else:
            selection_scores = log_probs
            input_length = self.input_tokens.shape[1]
            last_queries = [layer_queries[:, :, input_length - 1 :: input_length] for layer_queries in queries]
            attention_weights = self.decoder.compute_alignment_weights(last_queries, self.cache).float().cpu().numpy()

        top_k = 2 * self.beam_size
        if self.temperature:
            # Gumbel-max sampling. All utterances share the noise, so that no result depends on its batch.
            gumbel_noise = torch.from_numpy(self.rng.gumbel(size=len(tokenizer))).to(self.device)
            selection_scores = selection_scores / self.temperature + gumbel_noise
            top_k = 1
        token_ids = selection_scores.topk(min(top_k, len(tokenizer))).indices
        token_ids = torch.cat([token_ids, torch.full_like(token_ids[:, :, :1], tokenizer.eos_id)], 2)
        decoder_log_probs = log_probs.gather(2, token_ids).cpu().numpy()
        tokens = token_ids.cpu().numpy()

        acoustic_scores = self.decoder_scores[:, :, None] + decoder_log_probs
        if self.ctc_scorer:
            candidate_ctc_scores = np.take_along_axis(ctc_scores, tokens, 2)
            joint_scores = (1 - ctc_weight) * acoustic_scores.clip(_MIN_LOG_PROB) + ctc_weight * candidate_ctc_scores
            acoustic_scores = np.where(acoustic_scores > -np.inf, joint_scores, -np.inf)
        return _Candidates(tokens, decoder_log_probs, acoustic_scores, attention_weights)

    def _add_finished_hypothesis(self, row: int, score: float, acoustic_score: float, steps: Array) -> None:
        normalized_score = score / len(steps) ** self.options.length_power
        hypothesis = _FinishedHypothesis(normalized_score, acoustic_score, steps)
        self.finished_hypotheses[self.utterance_indices[row]].append(hypothesis)
        self.best_normalized_scores[row] = np.maximum(self.best_normalized_scores[row], normalized_score)
        self.best_finished_scores[row] = np.maximum(self.best_finished_scores[row], score)

    def _finish_hypotheses(self, candidates: _Candidates, extension_scores: Array, eos_scores: Array) -> None:
        """Finish each hypothesis whose EOS candidate is among the `beam_size` best candidates of its utterance.

        `extension_scores` is `(utterances, hypotheses * candidates)`, and `eos_scores` is `(utterances, hypotheses)`.
        """
        hypothesis_count = eos_scores.shape[1]
        top_scores = np.sort(np.hstack([extension_scores, eos_scores]), 1)[:, -self.beam_size :]
        should_finish = (eos_scores >= top_scores[:, :1]) & (eos_scores > -np.inf) & ~self.is_finished[:, None]
        for row, index in np.argwhere(should_finish).tolist():
            eos_log_prob = candidates.decoder_log_probs[row, index, -1]
            eos_step = np.array([(self.tokenizer.eos_id, eos_log_prob, row * hypothesis_count + index)], _STEP_DTYPE)
            steps = np.append(self.step_history[row, index], eos_step)
            acoustic_score = candidates.acoustic_scores[row, index, -1]
            self._add_finished_hypothesis(row, eos_scores[row, index], acoustic_score, steps)

    def _extend_hypotheses(self, candidates: _Candidates, extension_scores: Array, scorer_states: Array) -> Array:
        """Replace each beam with its `beam_size` best extensions, and return the `(utterances,)` best scores."""
        batch_size, hypothesis_count, candidate_count = candidates.tokens.shape
        rows = np.arange(batch_size)[:, None]
        best_indices = np.argsort(-extension_scores, 1, kind="stable")[:, : self.beam_size]
        best_scores = extension_scores[rows, best_indices]
        parent_indices, candidate_indices = np.divmod(best_indices, candidate_count)
        selection = (rows, parent_indices, candidate_indices)
        tokens = candidates.tokens[selection]
        log_probs = candidates.decoder_log_probs[selection]
        self.parent_cache_rows = rows * hypothesis_count + parent_indices

        # CTC gives alignment weights for each new hypothesis, and cross-attention for each parent.
        if self.ctc_scorer:
            alignment_weights = self.ctc_scorer.extend_prefixes(parent_indices, tokens)
            alignment_rows = np.arange(tokens.size).reshape(tokens.shape)
        else:
            assert candidates.attention_weights is not None
            alignment_weights = candidates.attention_weights
            alignment_rows = self.parent_cache_rows
        self.alignment_weights.append(alignment_weights.reshape(-1, alignment_weights.shape[2]).astype("f4"))

        step = np.empty(tokens.shape, _STEP_DTYPE)
        step["token"] = tokens
        step["log_prob"] = log_probs
        step["alignment_row"] = alignment_rows
        self.step_history = np.concatenate([self.step_history[rows, parent_indices], step[:, :, None]], 2)
        decoder_scores = self.decoder_scores[rows, parent_indices] + log_probs
        self.decoder_scores = np.where(best_scores > -np.inf, decoder_scores, -np.inf)
        self.scorer_states = scorer_states[selection]
        return best_scores[:, 0]

    def _run_step(self) -> Array:
        """Decode one token, and return the `(utterances,)` score of each best active hypothesis."""
        candidates = self._compute_candidates()
        tokens = candidates.tokens
        batch_size, _, candidate_count = tokens.shape
        eos_id = self.tokenizer.eos_id
        scorer_states = np.zeros(tokens.shape, _SCORER_STATE_DTYPE)
        apply_shallow_fusion(
            self.scorers,
            self.scorer_states.ravel(),
            tokens.reshape(-1, candidate_count),
            eos_id,
            scorer_states.reshape(-1, candidate_count),
        )
        scores = candidates.acoustic_scores + scorer_states["fusion_score"]
        eos_scores = scores[:, :, -1].copy()
        is_at_max_length = self.max_token_counts <= self.step_count
        if self.temperature:  # A sample ends only if EOS was drawn, or at the length limit.
            eos_scores[(tokens[:, :, 0] != eos_id) & ~is_at_max_length[:, None]] = -np.inf
        scores[tokens == eos_id] = -np.inf
        scores[is_at_max_length] = -np.inf
        extension_scores = scores.reshape(batch_size, -1)
        self._finish_hypotheses(candidates, extension_scores, eos_scores)
        return self._extend_hypotheses(candidates, extension_scores, scorer_states)

    def _flag_length_limit_loops(self) -> None:
        """Set `has_repetition_loop` for each utterance whose best hypothesis was ended by the length limit."""
        exceeds_max_length = ~self.is_finished & (self.max_token_counts < self.step_count)
        for utterance_index in self.utterance_indices[exceeds_max_length].tolist():
            hypotheses = self.finished_hypotheses[utterance_index]
            best_hypothesis = max(hypotheses, key=lambda hypothesis: hypothesis.normalized_score)
            self.has_repetition_loop[utterance_index] = len(best_hypothesis.steps) == self.step_count

    def _truncate_repetition_loops(self) -> None:
        """Finish each utterance whose best active hypothesis ends in a repetition loop, keeping one period of it."""
        token_offsets = self.scorers.word_scorer.token_offsets
        for row in np.flatnonzero(~self.is_finished).tolist():
            best_tokens = self.step_history["token"][row, 0].copy()
            repeated_token_count = count_repeated_suffix_tokens(best_tokens, token_offsets)
            if not repeated_token_count:
                continue
            utterance_index = self.utterance_indices[row]
            self.is_finished[row] = True
            self.has_repetition_loop[utterance_index] = True
            self.finished_hypotheses[utterance_index] = []
            # One extra step is kept as a substitute for the EOS step.
            steps = self.step_history[row, 0, : self.step_count - repeated_token_count + 1]
            score = steps["log_prob"].sum()
            self._add_finished_hypothesis(row, score, score, steps)

    def _apply_stopping_criteria(self, best_active_scores: Array) -> None:
        """Set `is_finished` where the active hypotheses trail the finished ones, or the best is a repetition loop."""
        detects_loops = self.ctc_scorer is None  # CTC prefix scores prevent repetition loops.
        if detects_loops:
            self._flag_length_limit_loops()
        finished_counts = np.array([len(self.finished_hypotheses[index]) for index in self.utterance_indices])
        has_full_nbest = finished_counts >= self.beam_size
        is_below_margin = best_active_scores <= self.best_finished_scores - _STOP_MARGIN
        normalized_active_scores = best_active_scores / self.step_count**self.options.length_power
        is_outscored = normalized_active_scores <= self.best_normalized_scores
        self.is_finished |= is_outscored & (has_full_nbest | is_below_margin)
        self.is_finished |= best_active_scores == -np.inf
        if self.temperature:
            self.is_finished |= self.best_finished_scores > -np.inf
        if detects_loops:
            self._truncate_repetition_loops()

    def _remove_finished_utterances(self) -> None:
        active_rows = np.flatnonzero(~self.is_finished)
        self.utterance_indices = self.utterance_indices[active_rows]
        self.is_finished = self.is_finished[active_rows]
        self.max_token_counts = self.max_token_counts[active_rows]
        self.best_finished_scores = self.best_finished_scores[active_rows]
        self.best_normalized_scores = self.best_normalized_scores[active_rows]
        self.decoder_scores = self.decoder_scores[active_rows]
        self.scorer_states = self.scorer_states[active_rows]
        self.parent_cache_rows = self.parent_cache_rows[active_rows]
        self.step_history = self.step_history[active_rows]
        self.cache.select_utterances(torch.from_numpy(active_rows).to(self.device))
        if self.ctc_scorer:
            self.ctc_scorer.select_utterances(active_rows)

    def _build_hypothesis(self, utterance_index: int, finished: _FinishedHypothesis) -> Hypothesis:
        """Convert `finished` to a `Hypothesis`, and align its tokens to frames."""
        token_steps = finished.steps[:-1]
        tokens = token_steps["token"].tolist()
        # CTC has no alignment weights for EOS.
        aligned_steps = token_steps if self.ctc_scorer else finished.steps
        first_frames: list[int] = []
        last_frames: list[int] = []
        if tokens:
            frame_count = self.frame_counts[utterance_index]
            weights = [
                self.alignment_weights[step_index][alignment_row, :frame_count]
                for step_index, alignment_row in enumerate(aligned_steps["alignment_row"].tolist())
            ]
            spans = align_tokens_to_frames(np.stack(weights))[: len(tokens)]
            first_frames, last_frames = spans.T.tolist()
        return Hypothesis(
            text=self.tokenizer.decode(tokens),
            tokens=tokens,
            first_frames=first_frames,
            log_probs=token_steps["log_prob"].tolist(),
            acoustic_score=float(finished.acoustic_score),
            score=float(finished.normalized_score * len(finished.steps) ** self.options.length_power),
            last_frames=last_frames,
            language=self.languages[utterance_index],
        )

    def run_search(self, hypothesis_count: int) -> list[list[Hypothesis]]:
        """Decode until every utterance is finished, and return up to `hypothesis_count` hypotheses for each."""
        while True:
            best_active_scores = self._run_step()
            self._apply_stopping_criteria(best_active_scores)
            if self.is_finished.all():
                break
            if self.is_finished.mean() > _MAX_FINISHED_FRACTION:
                self._remove_finished_utterances()
            self.cache.select_rows(torch.from_numpy(self.parent_cache_rows.ravel()).to(self.device))
            self.input_tokens = self.step_history["token"][:, :, -1].reshape(-1, 1).copy()
        nbest_lists = []
        for utterance_index, hypotheses in enumerate(self.finished_hypotheses):
            nbest = sorted(hypotheses, key=lambda hypothesis: -hypothesis.normalized_score)[:hypothesis_count]
            nbest_lists.append([self._build_hypothesis(utterance_index, hypothesis) for hypothesis in nbest])
        return nbest_lists


def _concatenate_chunks(chunks: list[Tensor]) -> Tensor:
    """Concatenate `chunks` along time, without copying a single chunk. No chunks give an empty tensor."""
    if not chunks:
        return torch.empty(0)
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)


class AttentionSearch:
    """A `BatchSearch` with the attention decoder.

    The decoder needs complete utterances, so `advance` only buffers frames, and `get_hypotheses` runs the search.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        batch_size: int,
        options: AttentionSearchOptions,
        scorers: FusionScorers | None = None,
    ) -> None:
        assert model.attention is not None
        self.model = model
        self.decoder = model.attention
        self.tokenizer = tokenizer
        self.options = options
        self.scorers = scorers or combine_scorers(tokenizer)
        self._buffered_chunks: list[list[Tensor]] = [[] for _ in range(batch_size)]

    def advance(self, chunks: Sequence[Tensor]) -> None:
        """Buffer `(frames, encoder_dim)` encoder output for each utterance."""
        for buffer, chunk in zip(self._buffered_chunks, chunks, strict=True):
            buffer.append(chunk)

    def reset_utterance(self, row: int) -> None:
        """Discard the buffered frames of batch row `row`."""
        self._buffered_chunks[row] = []

    @torch.no_grad()
    def get_hypotheses(self, hypothesis_count: int = 1) -> list[list[Hypothesis]]:
        """Decode the buffered frames, and return up to `hypothesis_count` hypotheses per utterance, best first.

        If the sample at every fallback temperature also has a repetition loop, the beam search's result is returned.
        """
        encoder_outputs = [_concatenate_chunks(chunks) for chunks in self._buffered_chunks]
        nbest_lists: list[list[Hypothesis]] = [[] for _ in encoder_outputs]
        for pending_indices in group_by_cache_size(self.decoder, encoder_outputs, self.options.beam_size):
            for temperature in (0, *self.options.temperatures):
                search_pass = _SearchPass(self, [encoder_outputs[index] for index in pending_indices], temperature)
                results = search_pass.run_search(hypothesis_count)
                retry_indices = []
                for index, nbest, has_loop in zip(
                    pending_indices, results, search_pass.has_repetition_loop, strict=True
                ):
                    if temperature == 0 or not has_loop:
                        nbest_lists[index] = nbest
                    if has_loop:
                        retry_indices.append(index)
                pending_indices = retry_indices
                if not pending_indices:
                    break
        return [nbest or [Hypothesis("", [], [], [], 0, 0)] for nbest in nbest_lists]


@torch.no_grad()
def compute_attention_scores(
    decoder: AttentionDecoder,
    tokenizer: Tokenizer,
    encoder_outputs: Sequence[Tensor],
    nbest_lists: Sequence[Sequence[Hypothesis]],
) -> Array:
    """Return the decoder's teacher-forced log-probability of every hypothesis in `nbest_lists`, as one flat array.

    `encoder_outputs` has a `(frames, encoder_dim)` tensor for each utterance. An utterance without frames scores 0.
    """
    max_nbest_size = max(map(len, nbest_lists))
    scores = np.zeros((len(encoder_outputs), max_nbest_size))
    prompt_tokens = tokenizer.encode_prompt(DecoderPrompt())
    for group in group_by_cache_size(decoder, encoder_outputs, max_nbest_size):
        token_sequences = []
        for index in group:
            nbest = nbest_lists[index]
            for rank in range(max_nbest_size):  # A shorter list is padded with its last hypothesis.
                hypothesis = nbest[min(rank, len(nbest) - 1)]
                token_sequences.append(torch.tensor(hypothesis.tokens, dtype=torch.int64))
        targets = pad_sequence(token_sequences, batch_first=True).to(encoder_outputs[0].device)
        target_lengths = torch.tensor([len(tokens) for tokens in token_sequences])
        prompts = targets.new_tensor([prompt_tokens] * len(token_sequences))
        cache = build_cross_attention_cache(decoder, [encoder_outputs[index] for index in group])
        losses = decoder.compute_sequence_losses(cache, prompts, targets, target_lengths, tokenizer.eos_id)
        scores[group] = -losses.view(-1, max_nbest_size).cpu().numpy()
    return np.concatenate([row[: len(nbest)] for row, nbest in zip(scores, nbest_lists, strict=True)])
