"""Inference on an export with ONNX Runtime, equivalent to sherpa-onnx's, for verification and scoring."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from khumbu.base.arrays import Array
from khumbu.models.transducer import CONTEXT_PADDING_ID
from khumbu.search.greedy import CtcGreedySearch
from khumbu.text.tokenizer import Tokenizer

_ERROR_LOG_SEVERITY = 3
_SHERPA_ONNX_BLANK_ID = 0


class OnnxModel:
    """The fp32 or int8 graphs in `export_directory`. Each graph is loaded on first use and runs on the CPU."""

    def __init__(self, export_directory: Path, int8: bool = False) -> None:
        self._export_directory = export_directory
        self._suffix = ".int8.onnx" if int8 else ".onnx"
        self._get_session = cache(self._create_session)

    def _create_session(self, graph_name: str) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = _ERROR_LOG_SEVERITY
        path = self._export_directory / (graph_name + self._suffix)
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run_graph(self, graph_name: str, *inputs: Array) -> list[Array]:
        """Run a graph on positional `inputs`, and return all of its outputs."""
        session = self._get_session(graph_name)
        input_names = [input_info.name for input_info in session.get_inputs()]
        return session.run(None, dict(zip(input_names, inputs, strict=True)))

    def get_metadata(self, graph_name: str) -> dict[str, str]:
        """Return the custom metadata of a graph. Only a streaming graph has the key `T`, its window length."""
        return self._get_session(graph_name).get_modelmeta().custom_metadata_map

    def get_window_length(self, graph_name: str) -> int:
        """Return the input window length of a streaming graph in feature frames, or 0 for a non-streaming graph."""
        return int(self.get_metadata(graph_name).get("T", 0))

    def _make_initial_states(self, graph_name: str, batch_size: int) -> list[Array]:
        """Return zeros for every state input of a streaming graph."""
        states: list[Array] = []
        for input_info in self._get_session(graph_name).get_inputs()[1:]:
            shape = [batch_size if size == "N" else size for size in input_info.shape]
            dtype = np.int64 if "int" in input_info.type else np.float32
            states.append(np.zeros(shape, dtype))
        return states

    def encode(self, graph_name: str, features: Array, lengths: Array) -> list[Array]:
        """Run the `encoder` or `ctc` graph on `(batch, frames, bins)` features with `(batch,)` lengths in frames.

        Return one `(output_frames, channels)` array per utterance. A streaming graph ignores `lengths`, and processes
        every complete window, including padding.
        """
        window_length = self.get_window_length(graph_name)
        if not window_length:
            outputs, output_lengths = self.run_graph(graph_name, features, lengths)
            return [output[:length] for output, length in zip(outputs, output_lengths, strict=True)]

        window_shift = int(self.get_metadata(graph_name)["decode_chunk_len"])
        states = self._make_initial_states(graph_name, len(features))
        chunk_outputs = []
        for start in range(0, features.shape[1] - window_length + 1, window_shift):
            chunk_output, *states = self.run_graph(graph_name, features[:, start : start + window_length], *states)
            chunk_outputs.append(chunk_output)
        return list(np.concatenate(chunk_outputs, 1))

    def _run_greedy_transducer_search(self, encoder_out: Array, tokenizer: Tokenizer) -> list[int]:
        """Return the token IDs for `(frames, joiner_dim)` encoder output, with at most one token per frame."""
        context_size = int(self.get_metadata("decoder")["context_size"])
        tokens = [CONTEXT_PADDING_ID] * (context_size - 1) + [tokenizer.blank_id]
        decoder_out = None
        for frame in encoder_out:
            if decoder_out is None:
                (decoder_out,) = self.run_graph("decoder", np.array([tokens[-context_size:]]))
            (logits,) = self.run_graph("joiner", frame[None], decoder_out)
            token = int(logits.argmax())
            if token not in (_SHERPA_ONNX_BLANK_ID, tokenizer.unknown_id):
                tokens.append(token)
                decoder_out = None
        return tokens[context_size:]

    def transcribe(self, head: str, features: Array, tokenizer: Tokenizer) -> str:
        """Return the greedy transcript of `(frames, bins)` features with the `ctc` or `rnnt` head.

        For a streaming graph, the last frame is repeated for one window, so that all input frames are decoded.
        """
        graph_name = "ctc" if head == "ctc" else "encoder"
        tail_padding = self.get_window_length(graph_name)
        padded_features = np.pad(features, ((0, tail_padding), (0, 0)), "edge")
        (search_input,) = self.encode(graph_name, padded_features[None], np.array([len(padded_features)]))
        if head == "ctc":
            search = CtcGreedySearch(tokenizer, 1)
            search.advance([torch.from_numpy(search_input)])
            return search.get_hypotheses()[0][0].text
        return tokenizer.decode(self._run_greedy_transducer_search(search_input, tokenizer))
