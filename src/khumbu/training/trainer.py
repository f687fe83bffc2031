"""Model initialization and the training step, with gradient accumulation and out-of-memory recovery."""

import logging
import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from khumbu.base.devices import has_bf16, is_out_of_memory, select_device
from khumbu.base.errors import UserError
from khumbu.config.recipe import Config
from khumbu.features.fbank import FRAME_SHIFT_SECONDS
from khumbu.models.model import Model
from khumbu.models.pretrained.encoder import PretrainedEncoder
from khumbu.text.lexicon import PhoneTokenizer
from khumbu.text.tokenizer import Tokenizer
from khumbu.training.compilation import CompiledEncoder
from khumbu.training.cuda_graphs import GraphedEncoder
from khumbu.training.data.batches import Batch
from khumbu.training.distributed.context import DistributedContext
from khumbu.training.distributed.reducer import GradientReducer
from khumbu.training.engine_selection import select_loss_engine
from khumbu.training.finetune import freeze_modules, load_pretrained_weights
from khumbu.training.objective import EncoderForward, Objective
from khumbu.training.optim.optimizers import Optimizer, make_optimizer

log = logging.getLogger(__name__)

_FINETUNE_SCHEDULE_STEP = 100_000
"""The schedule step during fine-tuning, at which all of Zipformer's schedules have reached their final values."""


def _seed_generators(*entropy: int) -> None:
    """Seed the global random number generators of Python and PyTorch with a hash of `entropy`."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    random.seed(seed)
    torch.manual_seed(seed)


def build_initial_model(config: Config, tokenizer: Tokenizer) -> Model:
    """Build the model before training, with `train.init` loaded and the configured modules frozen.

    The random weights depend only on `train.seed`, so they are identical on every rank and in every call.
    """
    _seed_generators(config.train.seed)
    model = Model.build(config.model, config.features.bins, len(tokenizer))
    if model.hmm is not None:
        assert isinstance(tokenizer, PhoneTokenizer) and tokenizer.bigram_counts is not None
        model.hmm.initialize_units(tokenizer.bigram_counts)
    if config.train.init:
        is_evaluation_only = config.train.epochs == 0
        load_pretrained_weights(config.train.init, model, tokenizer, config.features.fbank, strict=is_evaluation_only)
    if isinstance(model.encoder, PretrainedEncoder):
        model.encoder.freeze_layers(config.train.frozen_layers)
    freeze_modules(model, config.train.freeze)
    return model


class StepResult(NamedTuple):
    """The results of one training step on this rank. The tensors are on the model's device."""

    losses: dict[str, Tensor]
    """For each loss name, the `(rows,)` losses of all rows of this rank's batches."""
    update_applied: Tensor
    """A boolean scalar: False if the step was skipped, because some rank's loss or gradient was not finite."""


@dataclass
class Trainer:
    """Runs training steps. Owns the model, the objective, the optimizer and the distributed context."""

    config: Config
    model: Model
    objective: Objective
    optimizer: Optimizer
    use_bf16: bool
    distributed: DistributedContext = field(default_factory=DistributedContext)
    max_batch_frames: float = math.inf
    """A batch with a larger `padded_frame_count` is split into micro-batches. Running out of memory lowers this."""
    compiled_encoder: CompiledEncoder | None = None
    encoder_forward: EncoderForward | None = None
    """Replaces the eager encoder in training steps: `compiled_encoder`, wrapped in CUDA graphs on a GPU."""
    reducer: GradientReducer = field(init=False)

    def __post_init__(self) -> None:
        self.reducer = GradientReducer(self.model, self.optimizer.flat_parameters, self.distributed)

    @classmethod
    def from_config(
        cls, config: Config, tokenizer: Tokenizer, distributed: DistributedContext | None = None
    ) -> "Trainer":
        """Build the initial model on `train.device`, with its objective and optimizer."""
        device = select_device(config.train.device)
        loss_engine = select_loss_engine(config.loss, device, config.training_needs_k2)
        objective = Objective(config.loss, loss_engine, tokenizer)
        model = build_initial_model(config, tokenizer).to(device)
        precision = config.train.precision
        use_bf16 = has_bf16(device) if precision == "auto" else precision == "bf16"
        optimizer = make_optimizer(model, config, use_bf16)
        return cls(config, model, objective, optimizer, use_bf16, distributed or DistributedContext())

    def reset_graphs(self, frame_capacity: int | None = None) -> None:
        """Release the CUDA graphs, and rebuild `encoder_forward` from `compiled_encoder`.

        New graphs pad batches to `frame_capacity` input frames, by default those of a full batch or micro-batch.
        """
        self.encoder_forward = self.compiled_encoder
        if self.compiled_encoder is None or self.model.device.type != "cuda":
            return
        if frame_capacity is None:
            batch_frame_count = self.config.train.batch_seconds / FRAME_SHIFT_SECONDS * self.config.view_count
            frame_capacity = math.ceil(batch_frame_count / self._count_micro_batches(batch_frame_count))
        torch.cuda.empty_cache()
        self.encoder_forward = GraphedEncoder(
            self.compiled_encoder, self.optimizer.flat_parameters, self.reducer, frame_capacity
        )

    def train_step(
        self,
        batches: Sequence[Batch],
        step: int,
        learning_rate: float,
        warmup_fraction: float,
        total_batch_count: int | None = None,
    ) -> StepResult:
        """Run one optimizer step on the sum of the gradients of all ranks' `batches`, without device synchronization.

        `step` counts from 0. `total_batch_count` is the number of batches that all ranks processed in earlier steps,
        by default `step`. A rank without batches still takes part in the all-reduce and applies the update.
        """
        if total_batch_count is None:
            total_batch_count = step
        losses = self.accumulate_gradients(batches, warmup_fraction, total_batch_count, should_all_reduce=True)
        self.reducer.finish_all_reduce()
        update_applied = self.optimizer.step(step, learning_rate)
        return StepResult(losses, update_applied)

    def accumulate_gradients(
        self,
        batches: Sequence[Batch],
        warmup_fraction: float,
        total_batch_count: int = 0,
        should_all_reduce: bool = False,
    ) -> dict[str, Tensor]:
        """Accumulate the gradients of `batches`, and return the `(rows,)` losses for each loss name.

        Running out of memory restarts the accumulation with smaller micro-batches. Losses are sums, so micro-batches
        need no weighting. With `should_all_reduce`, the all-reduce starts during the last backward pass, and the caller
        must call `reducer.finish_all_reduce`.
        """
        losses: dict[str, list[Tensor]] = defaultdict(list)
        for index, batch in enumerate(batches):
            global_batch_index = total_batch_count + self.distributed.rank + index * self.distributed.world_size
            self._set_seed_and_schedule_step(global_batch_index)
            is_last_batch = index == len(batches) - 1
            micro_batch_count = min(self._count_micro_batches(batch.padded_frame_count), batch.utterance_count)
            micro_batches = batch.split(micro_batch_count)
            for micro_batch in micro_batches:
                is_last_pass = is_last_batch and micro_batch is micro_batches[-1]
                with self.reducer.overlap_all_reduce(should_all_reduce and is_last_pass):
                    micro_batch_losses = self._try_forward_backward(micro_batch, warmup_fraction)
                if micro_batch_losses is None:
                    self._handle_out_of_memory(batch, micro_batch_count)
                    return self.accumulate_gradients(batches, warmup_fraction, total_batch_count, should_all_reduce)
                for name, loss in micro_batch_losses.items():
                    losses[name].append(loss)
        return {name: torch.cat(tensors) for name, tensors in losses.items()}

    def _count_micro_batches(self, batch_frame_count: float) -> int:
        return max(1, math.ceil(batch_frame_count / self.max_batch_frames))

    def _set_seed_and_schedule_step(self, global_batch_index: int) -> None:
        """Make dropout and the encoder's schedules depend on `train.seed` and the batch's index, not on the rank."""
        train_config = self.config.train
        _seed_generators(train_config.seed, global_batch_index + 1)
        if train_config.init:
            schedule_step: float = _FINETUNE_SCHEDULE_STEP
        else:
            schedule_step = global_batch_index * train_config.batch_seconds / train_config.schedule_seconds
        self.model.encoder.set_schedule_step(schedule_step)

    def _handle_out_of_memory(self, batch: Batch, micro_batch_count: int) -> None:
        """Discard the accumulated gradient, and lower `max_batch_frames` below the micro-batch size that failed."""
        self.optimizer.flat_parameters.zero_grads()
        if micro_batch_count == batch.utterance_count:
            longest_id = batch.utterance_ids[int(batch.feature_lengths.argmax())]
            raise UserError(
                f'Utterance "{longest_id}" does not fit in memory even with a batch size of 1. '
                "Lower train.max_seconds, or choose a smaller model."
            )
        self.max_batch_frames = 0.9 * min(self.max_batch_frames, batch.padded_frame_count / micro_batch_count)
        self.reset_graphs()
        torch.cuda.empty_cache()
        log.debug("A batch of %.0f s ran out of memory, and is split into micro-batches.", batch.audio_seconds)

    def _try_forward_backward(self, batch: Batch, warmup_fraction: float) -> dict[str, Tensor] | None:
        """Run the forward and backward passes, and return the `(rows,)` losses by name, or None if memory ran out.

        This is a separate function because returning from it releases the activations of a failed pass.
        """
        if not self.model.training:
            self.model.train()
        device_type = "cuda" if self.model.device.type == "cuda" else "cpu"
        try:
            with torch.autocast(device_type, torch.bfloat16, enabled=self.use_bf16):
                losses = self.objective.compute_losses(self.model, batch, self.encoder_forward, warmup_fraction).losses
            total_loss = self.objective.compute_total_loss(losses, warmup_fraction)
            # The second term is NaN if the loss is not finite. That makes the entire gradient NaN, and the gradient is
            # what the optimizer checks on every rank.
            loss_grad = 1 / batch.view_count + 0 * total_loss.detach()
            total_loss.backward(loss_grad)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                return None
            raise
        return {name: loss.per_utterance for name, loss in losses.items()}
