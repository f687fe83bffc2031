"""Decides whether to compile the encoder, and validates the compiled encoder against eager mode before training."""

import logging
import textwrap
import time
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from khumbu.base.errors import UserError
from khumbu.ops.dispatch import HAS_COMPILER, set_triton_device_type
from khumbu.training.compilation import CompiledEncoder
from khumbu.training.cuda_graphs import GraphedEncoder, encode_padded
from khumbu.training.data.batches import Batch, TrainingSet
from khumbu.training.trainer import Trainer

log = logging.getLogger(__name__)

_VALIDATION_UTTERANCE_COUNT = 4
_FP32_TOLERANCE = 0.01
"""The maximum relative error of the compiled losses and gradient when training in fp32."""
_BF16_TOLERANCE = 0.1
"""The maximum relative error of the compiled losses and gradient when training in bf16."""


def should_compile(trainer: Trainer) -> bool:
    """Return whether to compile the encoder, according to `train.compile` and the device.

    `auto` does not compile on a CPU: matrix products dominate its step time, and its other kernels are already fused.
    """
    compile_mode = trainer.config.train.compile
    encoder = trainer.model.encoder
    is_trainable = any(parameter.requires_grad for parameter in encoder.parameters())
    if compile_mode == "never" or not is_trainable or not encoder.get_compilation_units():
        return False
    return compile_mode == "always" or trainer.model.device.type == "cuda"


def _compute_losses_and_gradient(trainer: Trainer, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the sum of each loss over `batch` and a copy of the flat gradient, and zero the model's gradient."""
    losses = trainer.accumulate_gradients([batch], warmup_fraction=1)
    flat_parameters = trainer.optimizer.flat_parameters
    flat_parameters.collect_grads()
    gradient = flat_parameters.grads.clone()
    flat_parameters.zero_grads()
    loss_sums = torch.stack([loss.sum() for loss in losses.values()])
    return loss_sums, gradient


def measure_compilation_error(trainer: Trainer, batch: Batch) -> float:
    """Return the larger of the relative errors of the losses and the gradient, compiled against eager mode.

    Only the first few utterances of `batch` are used. On a GPU, the eager reference runs PyTorch's own operations, so
    the comparison also validates the Triton kernels.
    """
    micro_batch_count = max(1, batch.utterance_count // _VALIDATION_UTTERANCE_COUNT)
    batch = batch.split(micro_batch_count)[0]
    trainer.reset_graphs(batch.padded_frame_count)
    # Capture another shape first, so that the validated shape is captured like most shapes in training: without a
    # warm-up run, and in a memory pool that is already in use.
    _compute_losses_and_gradient(trainer, replace(batch, features=batch.features.repeat(1, 2, 1)))
    compiled_results = _compute_losses_and_gradient(trainer, batch)

    if isinstance(trainer.encoder_forward, GraphedEncoder):
        trainer.encoder_forward = partial(encode_padded, trainer.model.encoder, batch.padded_frame_count)
    else:
        trainer.encoder_forward = None
    triton_device_type = set_triton_device_type(None)
    try:
        eager_results = _compute_losses_and_gradient(trainer, batch)
    finally:
        set_triton_device_type(triton_device_type)
    trainer.reset_graphs()

    relative_errors = [
        (actual - expected).norm() / expected.norm()
        for actual, expected in zip(compiled_results, eager_results, strict=True)
    ]
    return float(torch.stack(relative_errors).max())


def try_compile_encoder(trainer: Trainer, batch: Batch, backend: str = "inductor") -> bool:
    """Compile the encoder with kernels tuned to the shape of `batch`, and return whether that succeeded.

    If compilation fails or its result differs from eager mode, log a warning and leave `trainer` in eager mode.
    """
    start_time = time.monotonic()
    log.info("Compiling the encoder, which can take several minutes. The result is cached for later runs.")
    try:
        if not HAS_COMPILER:
            raise RuntimeError(f"torch {torch.__version__} has no torch.compile")
        trainer.compiled_encoder = CompiledEncoder(trainer.model.encoder, backend)
        trainer.reset_graphs()
        _compute_losses_and_gradient(trainer, batch)
        relative_error = measure_compilation_error(trainer, batch)
        tolerance = _BF16_TOLERANCE if trainer.use_bf16 else _FP32_TOLERANCE
        if relative_error <= tolerance:
            elapsed_seconds = time.monotonic() - start_time
            log.info("Compiled in %.0f s. The relative error against eager is %.1e.", elapsed_seconds, relative_error)
            return True
        failure_reason = f"its relative error against eager mode is {relative_error:.2g}"
    except UserError:
        raise
    except Exception as error:  # The compiler's exceptions have no narrower common base class.
        log.debug("Compilation failed.", exc_info=True)
        failure_reason = textwrap.shorten(f"{type(error).__name__}: {error}", 300)

    log.warning("Training runs in eager mode, which is slower, because compilation failed: %s", failure_reason)
    trainer.compiled_encoder = None
    if trainer.model.device.type == "cuda":  # The Triton kernels may have caused the failure.
        set_triton_device_type(None)
    trainer.reset_graphs()
    trainer.optimizer.flat_parameters.zero_grads()
    return False


def get_typical_batch(training_set: TrainingSet) -> Batch:
    """Return the batch of the first epoch that has the median number of utterances.

    Batches have about equal durations, so its utterance length is the duration-weighted median.
    """
    epoch = training_set.make_epoch(0)
    indices_by_batch_size = sorted(range(len(epoch)), key=lambda index: len(epoch.batch_example_indices[index]))
    return epoch[indices_by_batch_size[len(epoch) // 2]]
