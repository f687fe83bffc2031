"""Writing of ONNX exports in fp32 and int8. The output directory is replaced only after verification succeeds."""

import logging
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from khumbu.base.errors import UserError
from khumbu.base.files import replace_atomically
from khumbu.base.optional import is_installed
from khumbu.base.version import __version__
from khumbu.export.graphs import OnnxGraph, build_onnx_graphs
from khumbu.export.runtime import OnnxModel
from khumbu.export.verification import verify_export
from khumbu.models.directory import LoadedModel
from khumbu.models.zipformer.encoder import Zipformer
from khumbu.text.bpe import SentencePieceTokenizer
from khumbu.text.tokenizer import write_symbol_table

log = logging.getLogger(__name__)

_EXPORT_FILENAME_PATTERN = re.compile(r"(encoder|decoder|joiner|ctc)(\.int8)?\.onnx|tokens\.txt")
_BYTE_LEVEL_BPE_MAX_BYTE = 0xC6


def get_unsupported_reason(loaded_model: LoadedModel) -> str | None:
    """Return the reason why `loaded_model` cannot be exported, or None if it can."""
    if loaded_model.model.encoder.input_type != "fbank":
        return "sherpa-onnx passes fbank features to CTC and transducer models, but a pretrained encoder takes samples."
    if loaded_model.model.heads == ["attention"]:
        return "sherpa-onnx cannot run this attention decoder. Add ctc or rnnt to model.heads."
    if not isinstance(loaded_model.tokenizer, SentencePieceTokenizer):
        return "sherpa-onnx builds words from SentencePiece tokens, but the model outputs phones."
    if not is_installed("onnx"):
        return "the onnx package is not installed: pip install onnx"
    return None


def _get_export_symbols(loaded_model: LoadedModel) -> list[str]:
    """Return the symbols for tokens.txt.

    If the highest UTF-8 byte in the table is 0xC6, as with ƙ or ư, sherpa-onnx assumes byte-level BPE and decodes the
    tokens incorrectly. An unused symbol with a higher byte prevents that.
    """
    symbols = loaded_model.tokenizer.symbols
    max_byte = max("".join(symbols).replace("▁", "").encode())
    if max_byte == _BYTE_LEVEL_BPE_MAX_BYTE:
        return [*symbols, "#ǀ"]
    return symbols


def _trace_graph(graph: OnnxGraph, path: Path) -> None:
    """Write `graph` to `path` with the TorchScript-based ONNX exporter."""
    export_options: dict[str, Any] = {
        "dynamo": False,
        "opset_version": 17,
        "input_names": list(graph.input_axes),
        "output_names": list(graph.output_axes),
        "dynamic_axes": graph.input_axes | graph.output_axes,
    }
    # The tracer warns that the trace might not generalize to other inputs, which `verify_export` checks.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(graph.module.eval(), graph.example_inputs, path, **export_options)


def _set_static_output_sizes(model_proto: Any, graph: OnnxGraph) -> None:
    """Set the size of every non-dynamic output axis. sherpa-onnx reads these, and the tracer leaves many symbolic."""
    example_outputs = graph.module(*graph.example_inputs)
    if not isinstance(example_outputs, tuple):
        example_outputs = (example_outputs,)
    for output_info, example_output in zip(model_proto.graph.output, example_outputs, strict=True):
        for axis, dimension in enumerate(output_info.type.tensor_type.shape.dim):
            if axis not in graph.output_axes[output_info.name]:
                dimension.dim_value = example_output.shape[axis]


def _write_int8_graph(model_proto: Any, fp32_path: Path) -> None:
    """Write a copy of `fp32_path` with dynamic int8 quantization of the MatMul nodes that have a weight matrix."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    weight_matrix_names = {tensor.name for tensor in model_proto.graph.initializer if len(tensor.dims) == 2}
    excluded_node_names = [
        node.name
        for node in model_proto.graph.node
        if node.op_type == "MatMul" and node.input[1] not in weight_matrix_names
    ]
    logging.disable(logging.WARNING)  # The quantizer logs recommendations to the root logger.
    try:
        quantize_dynamic(
            fp32_path,
            fp32_path.with_suffix(".int8.onnx"),
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            weight_type=QuantType.QUInt8,  # Products with signed weights overflow on a CPU without VNNI.
            nodes_to_exclude=excluded_node_names,
        )
    finally:
        logging.disable(logging.NOTSET)


def _write_graph(graph: OnnxGraph, output_directory: Path) -> None:
    """Write `{graph.name}.onnx` and `{graph.name}.int8.onnx` to `output_directory`."""
    import onnx

    fp32_path = output_directory / f"{graph.name}.onnx"
    _trace_graph(graph, fp32_path)
    model_proto = onnx.load(fp32_path)
    _set_static_output_sizes(model_proto, graph)
    metadata = graph.metadata | {"model_author": f"khumbu {__version__}"}
    onnx.helper.set_model_props(model_proto, {key: str(value) for key, value in metadata.items()})
    onnx.save(model_proto, fp32_path)
    _write_int8_graph(model_proto, fp32_path)


def _check_output_directory(output_directory: Path) -> None:
    """Raise `UserError` if replacing `output_directory` would delete anything except a previous export."""
    has_other_files = any(not _EXPORT_FILENAME_PATTERN.fullmatch(path.name) for path in output_directory.glob("*"))
    if output_directory.is_file() or has_other_files:
        raise UserError(f"{output_directory}: contains data that is not part of an export. Specify a new directory.")


@torch.no_grad()
def export_model(loaded_model: LoadedModel, output_directory: Path, offline: bool = False) -> None:
    """Write and verify tokens.txt and the fp32 and int8 graphs, replacing any previous export in `output_directory`.

    A causal Zipformer is exported for streaming, unless `offline` is true.
    """
    unsupported_reason = get_unsupported_reason(loaded_model)
    if unsupported_reason:
        raise UserError(f"The model cannot be exported: {unsupported_reason}")
    _check_output_directory(output_directory)

    encoder = loaded_model.model.encoder
    streaming = encoder.causal and isinstance(encoder, Zipformer) and not offline
    if encoder.causal and not streaming and not offline:
        log.info("Exporting a non-streaming model, because sherpa-onnx cannot stream the light encoder.")
    if loaded_model.model.attention is not None:
        log.info("The attention head is not exported, because sherpa-onnx cannot run it.")

    with replace_atomically(output_directory.resolve()) as temporary_directory:
        write_symbol_table(temporary_directory / "tokens.txt", _get_export_symbols(loaded_model))
        for graph in build_onnx_graphs(loaded_model, streaming):
            log.info("Exporting %s.onnx.", graph.name)
            _write_graph(graph, temporary_directory)
        for int8 in (False, True):
            verify_export(loaded_model, OnnxModel(temporary_directory, int8), int8)
