"""Conversion of the weights of `transformers` models to khumbu's `state_dict` keys and tensor shapes."""

from typing import Any

import torch
from torch import Tensor

StateDict = dict[str, Tensor]


def _convert_modules(prefix: str, *modules: Any) -> StateDict:
    """Return the weight and bias of the layer at `prefix`, concatenating `modules` along their output channels.

    A missing bias becomes zeros. A 1D convolution becomes a linear layer over its input window, in frame-major order.
    """
    weight = torch.cat([module.weight for module in modules])
    if weight.ndim == 3:
        weight = weight.mT.flatten(1)
    biases = [torch.zeros(len(module.weight)) if module.bias is None else module.bias for module in modules]
    return {f"{prefix}.weight": weight, f"{prefix}.bias": torch.cat(biases)}


def _convert_transformer_layer(
    prefix: str,
    attention: Any,
    attention_norm: Any,
    feed_forward_input: Any,
    feed_forward_output: Any,
    feed_forward_norm: Any,
) -> StateDict:
    """Return the self-attention and feed-forward weights of the Transformer layer at `prefix`."""
    return (
        _convert_modules(f"{prefix}.attend.expand", attention.q_proj, attention.k_proj, attention.v_proj)
        | _convert_modules(f"{prefix}.attend.project", attention.out_proj)
        | _convert_modules(f"{prefix}.attend_norm", attention_norm)
        | _convert_modules(f"{prefix}.feed.expand", feed_forward_input)
        | _convert_modules(f"{prefix}.feed.project", feed_forward_output)
        | _convert_modules(f"{prefix}.feed_norm", feed_forward_norm)
    )


def _convert_whisper_layer(prefix: str, layer: Any) -> StateDict:
    return _convert_transformer_layer(
        prefix, layer.self_attn, layer.self_attn_layer_norm, layer.fc1, layer.fc2, layer.final_layer_norm
    )


def convert_whisper_weights(hf_model: Any, mel_filters: Any) -> StateDict:
    """Return the `state_dict` for a `transformers.WhisperModel` and its `(frequencies, mel_bins)` filterbank array."""
    encoder = hf_model.encoder
    decoder = hf_model.decoder
    state_dict = {
        "encoder.front_end.filters": torch.tensor(mel_filters, dtype=torch.float32),
        "encoder.front_end.positions": encoder.embed_positions.weight,
        "attention.positions": decoder.embed_positions.weight,
        "attention.output.weight": decoder.embed_tokens.weight,
    }
    state_dict |= _convert_modules("encoder.front_end.first", encoder.conv1)
    state_dict |= _convert_modules("encoder.front_end.second", encoder.conv2)
    state_dict |= _convert_modules("encoder.norm", encoder.layer_norm)
    state_dict |= _convert_modules("attention.norm", decoder.layer_norm)
    for layer_index, layer in enumerate(encoder.layers):
        state_dict |= _convert_whisper_layer(f"encoder.layers.{layer_index}", layer)
    for layer_index, layer in enumerate(decoder.layers):
        prefix = f"attention.layers.{layer_index}"
        cross_attention = layer.encoder_attn
        state_dict |= _convert_whisper_layer(prefix, layer)
        state_dict |= _convert_modules(f"{prefix}.listen_norm", layer.encoder_attn_layer_norm)
        state_dict |= _convert_modules(f"{prefix}.query", cross_attention.q_proj)
        state_dict |= _convert_modules(f"{prefix}.audio", cross_attention.k_proj, cross_attention.v_proj)
        state_dict |= _convert_modules(f"{prefix}.project", cross_attention.out_proj)
    return state_dict


def _convert_wav2vec2_front_end(hf_model: Any) -> StateDict:
    """Return the weights of the feature encoder, the feature projection and the position convolution."""
    prefix = "encoder.front_end"
    position_conv = hf_model.encoder.pos_conv_embed.conv
    feature_projection = hf_model.feature_projection
    state_dict = {f"{prefix}.positions.weight": position_conv.weight, f"{prefix}.positions.bias": position_conv.bias}
    state_dict |= _convert_modules(f"{prefix}.project", feature_projection.projection)
    if hasattr(feature_projection, "layer_norm"):
        state_dict |= _convert_modules(f"{prefix}.project_norm", feature_projection.layer_norm)
    for layer_index, layer in enumerate(hf_model.feature_extractor.conv_layers):
        conv_name = "first" if layer_index == 0 else f"convs.{layer_index - 1}"
        state_dict |= _convert_modules(f"{prefix}.{conv_name}", layer.conv)
        if hasattr(layer, "layer_norm"):
            state_dict |= _convert_modules(f"{prefix}.norms.{layer_index}", layer.layer_norm)
    return state_dict


def convert_wav2vec2_weights(hf_model: Any) -> StateDict:
    """Return the encoder's `state_dict` for a `transformers` wav2vec 2.0, HuBERT or WavLM base model."""
    encoder = hf_model.encoder
    state_dict = _convert_wav2vec2_front_end(hf_model)
    state_dict |= _convert_modules("encoder.norm", encoder.layer_norm)
    for layer_index, layer in enumerate(encoder.layers):
        prefix = f"encoder.layers.{layer_index}"
        attention = layer.attention
        state_dict |= _convert_transformer_layer(
            prefix,
            attention=attention,
            attention_norm=layer.layer_norm,
            feed_forward_input=layer.feed_forward.intermediate_dense,
            feed_forward_output=layer.feed_forward.output_dense,
            feed_forward_norm=layer.final_layer_norm,
        )
        if hasattr(attention, "gru_rel_pos_linear"):
            # WavLM uses only the sums of the first four and of the last four outputs of its gate projection.
            gate_state_dict = _convert_modules(f"{prefix}.gate", attention.gru_rel_pos_linear)
            state_dict |= {key: tensor.unflatten(0, (2, 4)).sum(1) for key, tensor in gate_state_dict.items()}
            state_dict[f"{prefix}.gate_scale"] = attention.gru_rel_pos_const.flatten()
            state_dict["encoder.offsets"] = encoder.layers[0].attention.rel_attn_embed.weight
    return state_dict
