"""The encoder, decoder, joiner and CTC graphs that sherpa-onnx expects. It binds inputs and outputs by position."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from khumbu.models.directory import LoadedModel
from khumbu.models.encoder import StreamingCache
from khumbu.models.model import Model
from khumbu.models.transducer import Transducer
from khumbu.models.zipformer.encoder import Zipformer

DynamicAxes = dict[str, dict[int, str]]
"""For each tensor name, the index and symbolic name of each axis whose size varies."""
ENCODER_GRAPH_NAMES = {"rnnt": "encoder", "ctc": "ctc"}
"""For each exportable head, the name of the graph that contains the encoder."""
_BATCH_AXIS = {0: "N"}
_BATCH_AND_TIME_AXES = {0: "N", 1: "T"}


class _StateSpec(NamedTuple):
    """The mapping between a sherpa-onnx streaming state and a tensor of `StreamingCache`."""

    name: str
    cache_index: int
    """The index of the tensor in `StreamingCache.next_states`."""
    permutation: tuple[int, ...]
    """For each axis of the sherpa-onnx state, the corresponding axis of the cached tensor."""
    has_singleton_axis: bool = False
    """Whether the cached tensor gets a trailing axis of size 1 before the permutation."""

    def convert_to_onnx(self, cached_tensor: Tensor) -> Tensor:
        """Return `cached_tensor` in the layout of sherpa-onnx."""
        if self.has_singleton_axis:
            cached_tensor = cached_tensor[..., None]
        return cached_tensor.permute(*self.permutation)

    def convert_from_onnx(self, onnx_state: Tensor) -> Tensor:
        """Return `onnx_state` in the layout of `StreamingCache`."""
        inverse_permutation = [self.permutation.index(axis) for axis in range(len(self.permutation))]
        cached_tensor = onnx_state.permute(*inverse_permutation)
        return cached_tensor[..., 0] if self.has_singleton_axis else cached_tensor


_LAYER_STATES = (
    _StateSpec("key", cache_index=0, permutation=(1, 0, 2)),
    _StateSpec("nonlin_attn", cache_index=1, permutation=(3, 0, 1, 2), has_singleton_axis=True),
    _StateSpec("val1", cache_index=2, permutation=(1, 0, 2)),
    _StateSpec("val2", cache_index=4, permutation=(1, 0, 2)),
    _StateSpec("conv1", cache_index=3, permutation=(0, 2, 1)),
    _StateSpec("conv2", cache_index=5, permutation=(0, 2, 1)),
)
"""The states of one Zipformer layer, in sherpa-onnx's order. `cache_index` is relative to the layer's first tensor."""
_GLOBAL_STATES = (
    _StateSpec("embed_states", cache_index=0, permutation=(0, 3, 1, 2)),
    _StateSpec("processed_lens", cache_index=1, permutation=(0,)),
)
"""The subsampling module's left context and the processed frame count: first in the cache, last in sherpa-onnx."""


class _FunctionModule(nn.Module):
    """Wraps `function` as a module. Registering `model` makes the exporter treat its tensors as parameters."""

    def __init__(self, model: Model, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.forward = function


@dataclass
class OnnxGraph:
    """A module to trace into `{name}.onnx`. `input_axes` and `output_axes` list all tensors in positional order."""

    name: str
    module: nn.Module
    example_inputs: tuple[Tensor, ...]
    input_axes: DynamicAxes
    output_axes: DynamicAxes
    metadata: dict[str, Any] = field(default_factory=dict)


def _build_offline_graph(model: Model, head: str, graph_name: str, feature_dim: int) -> OnnxGraph:
    """Return the graph from `(batch, frames, feature_dim)` features and lengths to the search input for `head`."""
    min_input_length = model.encoder.compute_min_input_length(1)

    def encode_utterances(features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Pad the input, so that one that is too short for the convolutions has output length 0 and causes no error."""
        padded_features = functional.pad(features, (0, 0, 0, min_input_length))
        encoder_out, output_lengths = model.encoder(padded_features, lengths.clamp(min=min_input_length))
        search_input = model.compute_search_input(head, encoder_out)
        return search_input, output_lengths * (lengths >= min_input_length)

    return OnnxGraph(
        name=graph_name,
        module=_FunctionModule(model, encode_utterances),
        example_inputs=(torch.zeros(2, 203, feature_dim), torch.tensor([203, 150])),
        input_axes={"x": _BATCH_AND_TIME_AXES, "x_lens": _BATCH_AXIS},
        output_axes={"out": {0: "N", 1: "U"}, "out_lens": _BATCH_AXIS},
    )


def _build_state_specs(layer_count: int) -> list[_StateSpec]:
    """Return all streaming states of a Zipformer with `layer_count` layers, in sherpa-onnx's order."""
    state_specs = []
    for layer_index in range(layer_count):
        cache_offset = len(_GLOBAL_STATES) + len(_LAYER_STATES) * layer_index
        for spec in _LAYER_STATES:
            state_name = f"cached_{spec.name}_{layer_index}"
            state_specs.append(spec._replace(name=state_name, cache_index=cache_offset + spec.cache_index))
    return [*state_specs, *_GLOBAL_STATES]


def _build_streaming_metadata(encoder: Zipformer) -> dict[str, Any]:
    """Return the metadata from which sherpa-onnx derives the state shapes and the input window."""
    config = encoder.config.zipformer
    stack_count = len(config.dims)
    left_context_frames = encoder.compute_left_context_frames(encoder.chunk_frames)
    per_stack_values = {
        "num_encoder_layers": config.layers,
        "encoder_dims": config.dims,
        "cnn_module_kernels": config.kernels,
        "num_heads": config.heads,
        "left_context_len": [left_context_frames // factor for factor in config.downsampling],
        "query_head_dims": [config.query_dim] * stack_count,
        "value_head_dims": [config.value_dim] * stack_count,
    }
    per_stack_metadata = {key: ",".join(map(str, values)) for key, values in per_stack_values.items()}
    window_length, window_shift = encoder.get_streaming_window(encoder.chunk_frames)
    return per_stack_metadata | {"T": window_length, "decode_chunk_len": window_shift}


def _build_streaming_graph(model: Model, head: str, graph_name: str, feature_dim: int) -> OnnxGraph:
    """Return the graph from one window of features and the states to the search input for `head` and the new states."""
    encoder = model.encoder
    assert isinstance(encoder, Zipformer)
    window_length, _ = encoder.get_streaming_window(encoder.chunk_frames)
    state_specs = _build_state_specs(sum(encoder.config.zipformer.layers))

    def encode_chunk(features: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        """Encode `(batch, window_length, feature_dim)` features. Without `states`, the streams are new."""
        cached_tensors = {
            spec.cache_index: spec.convert_from_onnx(state) for spec, state in zip(state_specs, states, strict=False)
        }
        cache = StreamingCache([cached_tensors[cache_index] for cache_index in sorted(cached_tensors)])
        lengths = torch.full_like(features[:, 0, 0], window_length, dtype=torch.int64)
        encoder_out, _ = encoder(features, lengths, cache)
        search_input = model.compute_search_input(head, encoder_out)
        new_states = [spec.convert_to_onnx(cache.next_states[spec.cache_index]) for spec in state_specs]
        return search_input, *new_states

    example_features = torch.zeros(2, window_length, feature_dim)
    example_states = [torch.zeros_like(state).contiguous() for state in encode_chunk(example_features)[1:]]
    state_axes = {spec.name: {spec.permutation.index(0): "N"} for spec in state_specs}
    new_state_axes = {f"new_{state_name}": axes for state_name, axes in state_axes.items()}
    return OnnxGraph(
        name=graph_name,
        module=_FunctionModule(model, encode_chunk),
        example_inputs=(example_features, *example_states),
        input_axes={"x": _BATCH_AXIS} | state_axes,
        output_axes={"out": _BATCH_AXIS} | new_state_axes,
        metadata=_build_streaming_metadata(encoder),
    )


def _build_decoder_graph(model: Model, transducer: Transducer) -> OnnxGraph:
    """Return the graph from `(batch, context_size)` token IDs to the `(batch, joiner_dim)` predictor projection."""

    def project_contexts(contexts: Tensor) -> Tensor:
        return transducer.from_predictor(transducer.run_predictor(contexts))

    return OnnxGraph(
        name="decoder",
        module=_FunctionModule(model, project_contexts),
        example_inputs=(torch.zeros(3, transducer.context_size, dtype=torch.int64),),
        input_axes={"y": _BATCH_AXIS},
        output_axes={"out": _BATCH_AXIS},
        metadata={"vocab_size": transducer.output.out_features, "context_size": transducer.context_size},
    )


def _build_joiner_graph(model: Model, transducer: Transducer) -> OnnxGraph:
    """Return the graph from two `(batch, joiner_dim)` projections to `(batch, vocabulary_size)` logits."""
    joiner_dim = transducer.output.in_features
    return OnnxGraph(
        name="joiner",
        module=_FunctionModule(model, transducer.run_joiner),
        example_inputs=(torch.zeros(3, joiner_dim), torch.zeros(3, joiner_dim)),
        input_axes={"encoder_out": _BATCH_AXIS, "decoder_out": _BATCH_AXIS},
        output_axes={"out": _BATCH_AXIS},
    )


def build_onnx_graphs(loaded_model: LoadedModel, streaming: bool) -> Iterator[OnnxGraph]:
    """Yield the graphs of the model's transducer and CTC heads. `streaming` requires a causal Zipformer."""
    model = loaded_model.model
    feature_config = loaded_model.feature_config
    build_encoder_graph = _build_streaming_graph if streaming else _build_offline_graph
    for head, graph_name in ENCODER_GRAPH_NAMES.items():
        if head not in model.heads:
            continue
        graph = build_encoder_graph(model, head, graph_name, feature_config.bins)
        graph.metadata["model_type"] = "zipformer2_ctc" if head == "ctc" and not streaming else "zipformer2"
        graph.metadata["sample_rate"] = feature_config.sample_rate
        graph.metadata["feature_dim"] = feature_config.bins
        yield graph
    if model.transducer is not None:
        yield _build_decoder_graph(model, model.transducer)
        yield _build_joiner_graph(model, model.transducer)
