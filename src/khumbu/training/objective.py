"""The training objective: the loss of each model head on a batch, and their weighted sum."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from khumbu.config.recipe import LossConfig
from khumbu.losses.consistency import compute_consistency_loss
from khumbu.losses.engine import LossEngine
from khumbu.losses.pruned import BatchLoss, compute_prune_range, compute_pruned_transducer_loss
from khumbu.models.hmm import HmmHead
from khumbu.models.model import Model
from khumbu.models.pretrained.encoder import PretrainedEncoder
from khumbu.text.lexicon import PhoneTokenizer
from khumbu.text.tokenizer import DecoderPrompt, Tokenizer
from khumbu.training.data.batches import Batch
from khumbu.training.data.inputs import FrozenLayerOutput
from khumbu.training.gmm import MonophoneGmm
from khumbu.training.hmm_loss import compute_frame_loss

EncoderForward = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps `(batch, frames, bins)` features and `(batch,)` lengths to the encoder output and its lengths."""


class ObjectiveOutput(NamedTuple):
    """The losses of a batch, and the encoder output that they were computed from."""

    losses: dict[str, BatchLoss]
    """Those of `ctc`, `consistency`, `simple`, `pruned`, `attention` and `hmm` that apply to this batch."""
    encoder_out: Tensor
    """`(batch, output frames, encoder dim)`."""
    encoder_out_lengths: Tensor
    """`(batch,)`, in output frames."""


class _HeadInputs(NamedTuple):
    """The inputs of every head's loss, on the model's device."""

    encoder_out: Tensor
    encoder_out_lengths: Tensor
    targets: Tensor
    target_lengths: Tensor


@dataclass(frozen=True)
class Objective:
    """Computes and weights the CTC, consistency, pruned transducer, attention and HMM losses."""

    config: LossConfig
    loss_engine: LossEngine
    tokenizer: Tokenizer
    gmm: MonophoneGmm | None = None
    """Guides the alignments of the HMM head. Without one, as in checkpoint averaging, the head aligns by itself."""

    def compute_losses(
        self, model: Model, batch: Batch, encoder_forward: EncoderForward | None = None, warmup_fraction: float = 1
    ) -> ObjectiveOutput:
        """Run the encoder on `batch`, and compute the unweighted losses of each head of `model`.

        `encoder_forward`, if given, replaces the encoder's forward pass, except on cached frozen-layer outputs.
        """
        features = batch.features.to(model.device, non_blocking=True)
        feature_lengths = batch.feature_lengths.to(model.device, non_blocking=True)
        targets = batch.targets.to(model.device, non_blocking=True)
        target_lengths = batch.target_lengths.to(model.device, non_blocking=True)

        encoder_forward = encoder_forward or model.encoder.forward
        compute_output_length: Callable[[int], int] = model.encoder.compute_output_length
        if batch.input_type is FrozenLayerOutput and isinstance(model.encoder, PretrainedEncoder):
            encoder_forward = model.encoder.run_trainable_layers
            compute_output_length = model.encoder.compute_trainable_output_length
        encoder_out, encoder_out_lengths = encoder_forward(features, feature_lengths)

        inputs = _HeadInputs(encoder_out, encoder_out_lengths, targets, target_lengths)
        losses: dict[str, BatchLoss] = {}
        if model.ctc is not None:
            losses |= self._compute_ctc_losses(model, batch, inputs)
        if model.transducer is not None:
            losses |= self._compute_transducer_losses(model, batch, inputs, compute_output_length)
        if model.attention is not None:
            losses["attention"] = self._compute_attention_loss(model, batch, inputs)
        if model.hmm is not None:
            losses["hmm"] = self._compute_hmm_loss(model.hmm, batch, inputs, is_warming_up=warmup_fraction < 1)
        return ObjectiveOutput(losses, encoder_out, encoder_out_lengths)

    def _compute_hmm_loss(self, head: HmmHead, batch: Batch, inputs: _HeadInputs, is_warming_up: bool) -> BatchLoss:
        """Return the HMM head's frame-level cross-entropy."""
        lengths = inputs.encoder_out_lengths
        pronunciations = [self.tokenizer.encode_word_alternatives(text) for text in batch.texts]
        gmm_scores = None
        if self.gmm is not None:
            with torch.autocast("cpu", enabled=False):
                gmm_scores = self.gmm.score_batch(batch.features, batch.feature_lengths, lengths)
        losses = compute_frame_loss(head, head(inputs.encoder_out), lengths, pronunciations, gmm_scores, is_warming_up)
        return BatchLoss.from_utterance_losses(losses)

    def _compute_ctc_losses(self, model: Model, batch: Batch, inputs: _HeadInputs) -> dict[str, BatchLoss]:
        """Return the `ctc` loss and, for a batch with two views, the `consistency` loss of CR-CTC."""
        pronunciations = None
        if isinstance(self.tokenizer, PhoneTokenizer):
            pronunciations = [self.tokenizer.encode_word_alternatives(text) for text in batch.texts]
        log_probs = model.compute_ctc_log_probs(inputs.encoder_out)
        ctc_losses = self.loss_engine.ctc_loss(
            log_probs, inputs.targets, inputs.encoder_out_lengths, inputs.target_lengths, pronunciations
        )
        losses = {"ctc": BatchLoss.from_utterance_losses(ctc_losses)}
        if batch.view_count == 2:
            consistency_losses = compute_consistency_loss(log_probs, inputs.encoder_out_lengths)
            losses["consistency"] = BatchLoss.from_utterance_losses(consistency_losses)
        return losses

    def _compute_transducer_losses(
        self, model: Model, batch: Batch, inputs: _HeadInputs, compute_output_length: Callable[[int], int]
    ) -> dict[str, BatchLoss]:
        """Return the `simple` and `pruned` losses of the pruned transducer."""
        head = model.transducer
        assert head is not None
        # The prune range is computed from the lengths on the host, to avoid synchronizing with the device.
        output_lengths = [compute_output_length(length) for length in batch.feature_lengths.tolist()]
        prune_range = compute_prune_range(
            self.config.prune_range, output_lengths, batch.target_lengths.tolist(), inputs.targets.shape[1]
        )
        predictor_out = head.run_predictor_on_targets(inputs.targets, self.tokenizer.blank_id)
        simple_loss, pruned_loss = compute_pruned_transducer_loss(
            self.loss_engine,
            (head.simple_acoustic(inputs.encoder_out), head.simple_language(predictor_out)),
            (head.from_encoder(inputs.encoder_out), head.from_predictor(predictor_out)),
            head.output,
            inputs.targets,
            inputs.encoder_out_lengths,
            inputs.target_lengths,
            prune_range,
        )
        return {"simple": simple_loss, "pruned": pruned_loss}

    def _compute_attention_loss(self, model: Model, batch: Batch, inputs: _HeadInputs) -> BatchLoss:
        """Return the attention decoder's cross-entropy loss, with label smoothing only in training mode."""
        decoder = model.attention
        assert decoder is not None
        prompt = torch.tensor(self.tokenizer.encode_prompt(DecoderPrompt(decoder.config.language)))
        prompts = prompt.to(model.device, non_blocking=True).expand(len(inputs.targets), -1)
        cache = decoder.init_cache(inputs.encoder_out, inputs.encoder_out_lengths)
        label_smoothing = self.config.label_smoothing if model.training else 0.0
        utterance_losses = decoder.compute_sequence_losses(
            cache, prompts, inputs.targets, batch.target_lengths, self.tokenizer.eos_id, label_smoothing
        )
        return BatchLoss.from_utterance_losses(utterance_losses)

    def compute_loss_weights(self, loss_names: Collection[str], warmup_fraction: float = 1) -> dict[str, float]:
        """Return the weight of each loss, by name, for a model that has the losses `loss_names`.

        As `warmup_fraction` rises from 0 to 1, weight shifts from the simple to the pruned loss: until the simple
        joiner has learned the alignment, its prune ranges would train the full joiner on a wrong one. The consistency
        weight also ramps up, because all-blank output trivially minimizes that loss.
        """
        is_ctc_auxiliary = not {"pruned", "attention", "hmm"}.isdisjoint(loss_names)
        ctc_weight = self.config.ctc_weight if is_ctc_auxiliary else 1
        return {
            "ctc": ctc_weight,
            "consistency": ctc_weight * self.config.consistency_weight * warmup_fraction,
            "simple": 1 - warmup_fraction * (1 - self.config.simple_weight),
            "pruned": 0.1 + 0.9 * warmup_fraction,
            "attention": 1,
            "hmm": 1,
        }

    def compute_total_loss(self, losses: dict[str, BatchLoss], warmup_fraction: float = 1) -> Tensor:
        """Return the weighted sum of `losses` as a scalar, summed over the batch and not normalized."""
        weights = self.compute_loss_weights(losses, warmup_fraction)
        return torch.stack([weights[name] * loss.total for name, loss in losses.items()]).sum()
