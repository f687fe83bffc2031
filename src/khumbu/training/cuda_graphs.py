"""Replays the encoder's forward and backward passes as CUDA graphs, over a bounded set of padded batch shapes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from khumbu.models.encoder import Encoder
from khumbu.training.compilation import CompiledEncoder
from khumbu.training.distributed.reducer import GradientReducer
from khumbu.training.optim.flat_parameters import FlatParameters

_MIN_OUTPUT_FRAMES = 8
"""A shorter output could leave a downsampled stack with one frame, a size for which Dynamo would recompile."""


def compute_padded_shape(encoder: Encoder, batch_size: int, frame_count: int, frame_capacity: int) -> tuple[int, int]:
    """Return the batch size and the input frame count of the CUDA graph that runs a batch.

    All batches in one length bucket get the same shape if they contain at most `frame_capacity` input frames. A bucket
    spans at most 1/8 of its length, and 1/16 above 128 output frames. Above 64 output frames, the padded output length
    is a multiple of 8, which aligns the attention matrices for the tensor cores.
    """
    output_length = max(encoder.compute_output_length(frame_count), _MIN_OUTPUT_FRAMES)
    previous_power_of_two = 1 << ((output_length - 1).bit_length() - 1)
    bucket_width = max(1, previous_power_of_two // 16, min(8, previous_power_of_two // 8))
    padded_output_length = math.ceil(output_length / bucket_width) * bucket_width
    min_frame_count = encoder.compute_min_input_length(padded_output_length - bucket_width + 1)
    max_frame_count = encoder.compute_min_input_length(padded_output_length + 1) - 1
    padded_batch_size = max(2, batch_size, frame_capacity // min_frame_count)
    return padded_batch_size, max_frame_count


def pad_batch(features: Tensor, lengths: Tensor, padded_shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Pad `(batch, frames, bins)` features and `(batch,)` lengths to `padded_shape`, a batch size and a frame count.

    The padding repeats the rows and the last frame, because Zipformer's regularizers include it in their statistics.
    """
    padded_batch_size, padded_frame_count = padded_shape
    row_indices = torch.arange(padded_batch_size, device=features.device) % len(features)
    frame_indices = torch.arange(padded_frame_count, device=features.device).clamp(max=features.shape[1] - 1)
    padded_features = features.index_select(0, row_indices).index_select(1, frame_indices)
    return padded_features, lengths.index_select(0, row_indices)


def encode_padded(encoder: Encoder, frame_capacity: int, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Run the eager reference of `GraphedEncoder.__call__`. Equal padding gives both the same random numbers."""
    batch_size, frame_count = features.shape[:2]
    padded_shape = compute_padded_shape(encoder, batch_size, frame_count, frame_capacity)
    output, output_lengths = encoder(*pad_batch(features, lengths, padded_shape))
    max_output_length = encoder.compute_output_length(frame_count)
    return output[:batch_size, :max_output_length], output_lengths[:batch_size]


class GraphRecorder:
    """Captures CUDA graphs that share one stream and one memory pool."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._memory_pool = torch.cuda.graph_pool_handle()

    def warm_up(self, function: Callable[[], None]) -> None:
        """Run `function` on the capture stream, and restore the state of the random number generator."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), torch.random.fork_rng([self._stream.device]):
            function()
        torch.cuda.current_stream().wait_stream(self._stream)

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Record the kernels of `function` without running them, and return the function that replays them."""
        graph = torch.cuda.CUDAGraph()
        # The data loader's thread pins memory during capture, which the default error mode would reject.
        with torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="relaxed"):
            function()
        return graph.replay


class _BackwardStage(NamedTuple):
    """A section of the backward pass, and the parameters whose gradients are complete after it."""

    run: Callable[..., None]
    parameters: list[nn.Parameter]


class _StaticPass:
    """The encoder's forward and backward passes on static tensors. The backward pass adds to the flat gradient.

    If the encoder has a trainable front end, its backward pass is a second stage, after that of the encoder body. The
    front end is slow and has few parameters, so the all-reduce of all other gradients can overlap with it.
    """

    def __init__(
        self,
        compiled_encoder: CompiledEncoder,
        flat_parameters: FlatParameters,
        features: Tensor,
        lengths: Tensor,
        output: Tensor,
    ) -> None:
        self._compiled_encoder = compiled_encoder
        self._flat_parameters = flat_parameters
        self._is_autocast_enabled = torch.is_autocast_enabled()
        self.features = features
        self.lengths = lengths
        self.output = output
        """Receives the encoder output in the forward pass, and must contain its gradient in the backward pass."""
        self.output_lengths = torch.empty_like(lengths)

        encoder = compiled_encoder.encoder
        self._front_end = getattr(encoder, "front_end", nn.Identity())
        front_end_parameters = set(self._front_end.parameters())
        parameters = [parameter for parameter in encoder.parameters() if parameter.requires_grad]
        self._front_end_parameters = [parameter for parameter in parameters if parameter in front_end_parameters]
        self._body_parameters = [parameter for parameter in parameters if parameter not in front_end_parameters]
        self._saved_tensors: dict[str, Tensor] = {}
        """Tensors that one stage passes to a later one, which pops them so that their memory is released."""

    def _detach_front_end_output(
        self, module: nn.Module, inputs: Any, outputs: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        """Split the autograd graph between the front end and the body. This is a forward hook of the front end."""
        front_end_output, *other_outputs = outputs
        if not front_end_output.requires_grad:
            return outputs
        body_input = front_end_output.detach().requires_grad_()
        self._saved_tensors["front_end_output"] = front_end_output
        self._saved_tensors["body_input"] = body_input
        return body_input, *other_outputs

    def run_forward(self) -> None:
        """Encode `features` and `lengths` into `output` and `output_lengths`."""
        # Autocast's cached casts of the weights would be outside the graph, and become stale after an update.
        autocast = torch.autocast(
            self.output.device.type, torch.bfloat16, self._is_autocast_enabled, cache_enabled=False
        )
        with autocast, torch.enable_grad(), self._front_end.register_forward_hook(self._detach_front_end_output):
            self._saved_tensors["output"], output_lengths = self._compiled_encoder(self.features, self.lengths)
        self.output.copy_(self._saved_tensors["output"].detach())
        self.output_lengths.copy_(output_lengths)

    def _compute_grads(self, output: Tensor, inputs: list[Any], output_grad: Tensor) -> tuple[Tensor, ...]:
        with torch.autocast(output.device.type, enabled=False):
            return torch.autograd.grad(output, inputs, output_grad, allow_unused=True)

    def _run_body_backward(self, should_accumulate: bool = True) -> None:
        inputs: list[Tensor] = [*self._body_parameters]
        if self._front_end_parameters:
            inputs.append(self._saved_tensors.pop("body_input"))
        grads = self._compute_grads(self._saved_tensors.pop("output"), inputs, self.output)
        if self._front_end_parameters:
            self._saved_tensors["front_end_grad"] = grads[-1]
        if should_accumulate:
            self._flat_parameters.add_grads(self._body_parameters, grads[: len(self._body_parameters)])

    def _run_front_end_backward(self, should_accumulate: bool = True) -> None:
        output = self._saved_tensors.pop("front_end_output")
        grads = self._compute_grads(output, self._front_end_parameters, self._saved_tensors.pop("front_end_grad"))
        if should_accumulate:
            self._flat_parameters.add_grads(self._front_end_parameters, grads)

    def get_backward_stages(self) -> list[_BackwardStage]:
        """Return the stages of the backward pass, in execution order."""
        stages = [_BackwardStage(self._run_body_backward, self._body_parameters)]
        if self._front_end_parameters:
            stages.append(_BackwardStage(self._run_front_end_backward, self._front_end_parameters))
        return stages

    def run_without_accumulating(self) -> None:
        """Run the forward and backward passes, and discard the gradients."""
        self.run_forward()
        for stage in self.get_backward_stages():
            stage.run(should_accumulate=False)


class _CapturedPass(NamedTuple):
    """The CUDA graphs of one padded shape, and the static tensors that they read and write."""

    static_pass: _StaticPass
    replay_forward: Callable[[], None]
    backward_stages: list[_BackwardStage]


class _ReplayFunction(torch.autograd.Function):
    """Connects the replayed graphs to autograd. Parameter gradients go directly to the flat gradient buffer."""

    @staticmethod
    def forward(
        ctx: Any,
        dummy_input: Tensor,
        captured_pass: _CapturedPass,
        reducer: GradientReducer,
        batch_size: int,
        output_length: int,
    ) -> Tensor:
        """Return the unpadded encoder output. `dummy_input` only makes the result require a gradient."""
        ctx.captured_pass = captured_pass
        ctx.reducer = reducer
        captured_pass.replay_forward()
        return captured_pass.static_pass.output[:batch_size, :output_length].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        padded_grad = ctx.captured_pass.static_pass.output.zero_()
        padded_grad[: grad.shape[0], : grad.shape[1]] = grad
        for stage in ctx.captured_pass.backward_stages:
            stage.run()
            ctx.reducer.mark_ready(stage.parameters)
        return (None,) * 5


class GraphedEncoder:
    """Runs a compiled encoder as CUDA graphs, and captures each padded shape on first use.

    All graphs share their memory, so each forward pass must be followed by its backward pass before the next one.
    """

    def __init__(
        self,
        compiled_encoder: CompiledEncoder,
        flat_parameters: FlatParameters,
        reducer: GradientReducer,
        frame_capacity: int,
    ) -> None:
        """`frame_capacity` is the number of input frames in a full batch."""
        self._compiled_encoder = compiled_encoder
        self._encoder = compiled_encoder.encoder
        self._flat_parameters = flat_parameters
        self._reducer = reducer
        self._frame_capacity = frame_capacity
        self._recorder = GraphRecorder()
        self._passes_by_shape: dict[tuple[int, int], _CapturedPass] = {}
        self._buffers: dict[str, Tensor] = {}

    def _get_buffer(self, name: str, *shape: int) -> Tensor:
        """Return a view of the buffer `name`, which all shapes share. If it grows, earlier graphs keep the old one."""
        element_count = math.prod(shape)
        if name not in self._buffers or len(self._buffers[name]) < element_count:
            self._buffers[name] = self._flat_parameters.values.new_empty(element_count + element_count // 4)
        return self._buffers[name][:element_count].view(shape)

    def _capture_pass(self, features: Tensor, lengths: Tensor) -> _CapturedPass:
        output_length = self._encoder.compute_output_length(features.shape[1])
        static_features = self._get_buffer("features", *features.shape).copy_(features)
        static_output = self._get_buffer("output", len(features), output_length, self._encoder.dim)
        static_pass = _StaticPass(
            self._compiled_encoder, self._flat_parameters, static_features, lengths.clone(), static_output
        )
        # Compilation, autotuning and cuBLAS initialization cannot be captured, and happen only in the first pass.
        if not self._passes_by_shape:
            self._recorder.warm_up(static_pass.run_without_accumulating)
        replay_forward = self._recorder.capture(static_pass.run_forward)
        backward_stages = [
            _BackwardStage(self._recorder.capture(stage.run), stage.parameters)
            for stage in static_pass.get_backward_stages()
        ]
        return _CapturedPass(static_pass, replay_forward, backward_stages)

    def __call__(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Encode `(batch, frames, bins)` features with `(batch,)` lengths.

        Return the `(batch, output frames, encoder dim)` output and its `(batch,)` lengths, without the graph's padding.
        """
        batch_size, frame_count = features.shape[:2]
        padded_shape = compute_padded_shape(self._encoder, batch_size, frame_count, self._frame_capacity)
        features, lengths = pad_batch(features, lengths, padded_shape)
        if padded_shape not in self._passes_by_shape:
            self._passes_by_shape[padded_shape] = self._capture_pass(features, lengths)
        captured_pass = self._passes_by_shape[padded_shape]
        static_pass = captured_pass.static_pass
        static_pass.features.copy_(features)
        static_pass.lengths.copy_(lengths)
        dummy_input = features.new_empty(0).requires_grad_()
        output_length = self._encoder.compute_output_length(frame_count)
        output = _ReplayFunction.apply(dummy_input, captured_pass, self._reducer, batch_size, output_length)
        return output, static_pass.output_lengths[:batch_size].clone()
