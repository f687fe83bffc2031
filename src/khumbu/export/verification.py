"""Numerical comparison of an ONNX export with the PyTorch model, on synthetic inputs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from khumbu.base.arrays import Array
from khumbu.base.errors import UserError
from khumbu.export.graphs import ENCODER_GRAPH_NAMES
from khumbu.export.runtime import OnnxModel
from khumbu.models.directory import LoadedModel
from khumbu.models.transducer import CONTEXT_PADDING_ID, Transducer

_BATCH_LENGTHS: tuple[tuple[int, ...], ...] = ((1,), (9,), (10,), (37,), (128,), (251, 250, 64), (1501,))
"""The feature frame counts of each test batch: shorter than a convolution kernel, odd, even, unequal and long."""
_MAX_RELATIVE_ERRORS = {"fp32": 2e-3, "int8": 0.5}
"""The maximum norm of the error, as a fraction of the norm of the PyTorch output."""


class _OutputComparison(NamedTuple):
    """The outputs of one graph and of PyTorch for the same input."""

    description: str
    onnx_output: Array
    torch_output: Tensor

    def is_within_tolerance(self, max_relative_error: float) -> bool:
        """Return whether the shapes are equal and the relative error is within the limit. NaN is not."""
        if self.onnx_output.shape != self.torch_output.shape:
            return False
        error_norm = np.linalg.norm(self.onnx_output - self.torch_output.numpy())
        return bool(error_norm <= max_relative_error * np.linalg.norm(self.torch_output))


def _generate_features(rng: np.random.Generator, batch_size: int, frame_count: int, feature_dim: int) -> Array:
    """Return random `(batch_size, frame_count, feature_dim)` log-mel features with speech-like level and smoothness."""
    envelope = rng.normal(0, 2, (batch_size, frame_count // 8 + 1, feature_dim // 8 + 1))
    envelope = envelope.repeat(8, 1).repeat(8, 2)[:, :frame_count, :feature_dim]
    noise = rng.normal(-7, 1, (batch_size, frame_count, feature_dim))
    return (envelope + noise).astype(np.float32)


def _compare_encoder_outputs(
    loaded_model: LoadedModel, onnx_model: OnnxModel, head: str, rng: np.random.Generator
) -> Iterator[_OutputComparison]:
    """Yield a comparison of the search input for `head` for each utterance in `_BATCH_LENGTHS`."""
    model = loaded_model.model
    graph_name = ENCODER_GRAPH_NAMES[head]
    window_length = onnx_model.get_window_length(graph_name)
    for lengths in _BATCH_LENGTHS:
        if window_length:  # A streaming graph needs at least one window, and does not mask padding.
            lengths = (window_length + lengths[0],) * len(lengths)
        batch_features = _generate_features(rng, len(lengths), lengths[0], loaded_model.feature_config.bins)
        onnx_outputs = onnx_model.encode(graph_name, batch_features, np.array(lengths))
        for features, length, onnx_output in zip(batch_features, lengths, onnx_outputs, strict=True):
            (encoder_out,) = model.encode([torch.from_numpy(features[:length])])
            torch_output = model.compute_search_input(head, encoder_out)
            if window_length:  # A streaming graph does not process the frames after the last complete window.
                torch_output = torch_output[: len(onnx_output)]
            yield _OutputComparison(f"{graph_name} on {length} frames", onnx_output, torch_output)


def _compare_transducer_outputs(
    transducer: Transducer, vocabulary_size: int, onnx_model: OnnxModel, rng: np.random.Generator
) -> Iterator[_OutputComparison]:
    """Yield a comparison for the `decoder` graph and one for the `joiner` graph."""
    contexts = rng.integers(0, vocabulary_size, (7, transducer.context_size))
    contexts[0, :-1] = CONTEXT_PADDING_ID
    decoder_out = transducer.from_predictor(transducer.run_predictor(torch.from_numpy(contexts)))
    (onnx_decoder_out,) = onnx_model.run_graph("decoder", contexts)
    yield _OutputComparison("decoder", onnx_decoder_out, decoder_out)

    encoder_out = torch.from_numpy(rng.normal(size=decoder_out.shape)).float()
    (onnx_logits,) = onnx_model.run_graph("joiner", encoder_out.numpy(), decoder_out.numpy())
    yield _OutputComparison("joiner", onnx_logits, transducer.run_joiner(encoder_out, decoder_out))


def _compare_all_outputs(loaded_model: LoadedModel, onnx_model: OnnxModel) -> Iterator[_OutputComparison]:
    model = loaded_model.model
    rng = np.random.default_rng(0)
    for head in ENCODER_GRAPH_NAMES:
        if head in model.heads:
            yield from _compare_encoder_outputs(loaded_model, onnx_model, head, rng)
    if model.transducer is not None:
        yield from _compare_transducer_outputs(model.transducer, len(loaded_model.tokenizer), onnx_model, rng)


@torch.no_grad()
def verify_export(loaded_model: LoadedModel, onnx_model: OnnxModel, int8: bool) -> None:
    """Raise `UserError` if an output of `onnx_model` differs from PyTorch's by more than the fp32 or int8 tolerance."""
    precision = "int8" if int8 else "fp32"
    for comparison in _compare_all_outputs(loaded_model, onnx_model):
        if not comparison.is_within_tolerance(_MAX_RELATIVE_ERRORS[precision]):
            raise UserError(
                f"The output of the {precision} {comparison.description} differs from PyTorch, so nothing was "
                "exported. Try the versions of torch and onnxruntime in requirements/pinned.txt."
            )
