"""Tests of the ONNX export with ONNX Runtime, and with sherpa-onnx under --slow."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import make_character_tokenizer, make_tiny_model

import khumbu
from khumbu.audio.io import read_audio
from khumbu.base.errors import UserError
from khumbu.corpus.datasets.layouts import list_clips
from khumbu.export import graphs
from khumbu.export.onnx_writer import export_model
from khumbu.export.runtime import OnnxModel
from khumbu.inference.recognizer import Recognizer
from khumbu.models.importers.icefall import import_icefall
from khumbu.scoring.error_counts import count_total_errors
from khumbu.text.bpe import train_sentencepiece

pytest.importorskip("onnx")
BPE_TOKENIZER = train_sentencepiece(["one two three", "four five"], 20)
SINGLE_STACK_ZIPFORMER = {
    "downsampling": 2,
    "layers": 1,
    "dims": 16,
    "unmasked_dims": 16,
    "feedforward_dims": 16,
    "heads": 2,
    "kernels": 5,
}
SAMPLE_RATE = 16000
SHERPA_BATCH_SIZE = 10


@pytest.mark.parametrize(
    "settings",
    [
        {"light": {"dim": 16, "layers": 1, "patch_channels": 4, "gated": True, "stride": 3}, "context": 1},
        {
            "light": {"dim": 16, "layers": 1, "gated": True, "chunked": True},
            "causal": True,
            "heads": ["ctc", "attention"],
        },
        {"encoder": "zipformer", "zipformer": SINGLE_STACK_ZIPFORMER, "heads": ["rnnt"]},
        {"encoder": "zipformer", "zipformer": SINGLE_STACK_ZIPFORMER, "heads": ["ctc"], "causal": True},
    ],
)
@torch.no_grad()
def test_onnx_output_matches_pytorch_for_varied_input_lengths(tmp_path, settings):
    loaded_model = make_tiny_model(BPE_TOKENIZER, **settings)
    model = loaded_model.model
    export_model(loaded_model, tmp_path / "onnx")
    assert (tmp_path / "onnx/tokens.txt").read_text().startswith("<blk> 0\n")

    onnx_model = OnnxModel(tmp_path / "onnx")
    head = model.heads[0]
    graph_name = "ctc" if head == "ctc" else "encoder"
    window_length = onnx_model.get_window_length(graph_name)
    for frame_count in (2, 33, 100, 2777):
        features = torch.randn(frame_count + window_length, 80)
        (actual,) = onnx_model.encode(graph_name, features[None].numpy(), np.array([len(features)]))
        expected = model.compute_search_input(head, model.encode([features])[0])
        if window_length:  # A streaming graph does not process the frames after the last complete window.
            assert len(actual) > len(expected) - 12
        else:
            assert len(actual) == len(expected)
        np.testing.assert_allclose(actual, expected[: len(actual)], atol=2e-3)


def test_failed_verification_preserves_previous_export(tmp_path, monkeypatch):
    settings = {"heads": ["ctc"], "light": {"dim": 8, "layers": 1}}
    loaded_model = make_tiny_model(BPE_TOKENIZER, **settings)
    mismatched_model = make_tiny_model(BPE_TOKENIZER, seed=1, **settings).model
    build_offline_graph = graphs._build_offline_graph

    def build_mismatched_graph(_model, *arguments):
        return build_offline_graph(mismatched_model, *arguments)

    monkeypatch.setattr(graphs, "_build_offline_graph", build_mismatched_graph)
    (tmp_path / "ctc.onnx").write_text("previous export")
    with pytest.raises(UserError, match="differs from PyTorch"):
        export_model(loaded_model, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous export"]


def test_unsupported_models_and_directories_with_other_files_are_rejected(tmp_path):
    (tmp_path / "notes.txt").write_text("user data")
    for loaded_model, expected_message in (
        (make_tiny_model(BPE_TOKENIZER, heads=["attention"]), "cannot run this attention decoder"),
        (replace(make_tiny_model(BPE_TOKENIZER), tokenizer=make_character_tokenizer("a")), "SentencePiece"),
        (make_tiny_model(BPE_TOKENIZER), "contains data that is not part of an export"),
    ):
        with pytest.raises(UserError, match=expected_message):
            export_model(loaded_model, tmp_path)


def load_sherpa_recognizer(export_directory, head, streaming, suffix):
    """Return a sherpa-onnx recognizer for the graphs of `head` whose file names end with `suffix`."""
    sherpa_onnx = pytest.importorskip("sherpa_onnx")
    recognizer_class = sherpa_onnx.OnlineRecognizer if streaming else sherpa_onnx.OfflineRecognizer
    tokens_path = str(export_directory / "tokens.txt")
    if head == "rnnt":
        graph_paths = {name: str(export_directory / (name + suffix)) for name in ("encoder", "decoder", "joiner")}
        return recognizer_class.from_transducer(tokens=tokens_path, **graph_paths)
    load_ctc_recognizer = recognizer_class.from_zipformer2_ctc if streaming else recognizer_class.from_zipformer_ctc
    return load_ctc_recognizer(tokens=tokens_path, model=str(export_directory / f"ctc{suffix}"))


def transcribe_with_sherpa(export_directory, head, waveforms, streaming=False, suffix=".onnx"):
    """Return sherpa-onnx's transcript of each 16 kHz waveform, with normalized whitespace."""
    recognizer = load_sherpa_recognizer(export_directory, head, streaming, suffix)
    streams = [recognizer.create_stream() for _ in waveforms]
    for stream, waveform in zip(streams, waveforms, strict=True):
        stream.accept_waveform(SAMPLE_RATE, waveform)
    if not streaming:
        for start in range(0, len(streams), SHERPA_BATCH_SIZE):
            recognizer.decode_streams(streams[start : start + SHERPA_BATCH_SIZE])
        return [" ".join(stream.result.text.split()) for stream in streams]
    while ready_streams := list(filter(recognizer.is_ready, streams)):
        recognizer.decode_streams(ready_streams)
    return [" ".join(recognizer.get_result(stream).split()) for stream in streams]


def count_equal_texts(expected_texts, actual_texts):
    return sum(expected == actual for expected, actual in zip(expected_texts, actual_texts, strict=True))


def synthesize_chirps():
    """Return 3 s modulated tones, mixed with noise and a 7.8 kHz tone, where fbank implementations often differ."""
    rng = np.random.default_rng(0)
    times = np.arange(3 * SAMPLE_RATE) / SAMPLE_RATE
    high_tone = np.sin(2 * np.pi * 7800 * times)
    waveforms = []
    for frequency in range(400, 8000, 700):
        chirp = np.sin(2 * np.pi * frequency * times * (1 + np.sin(5 * times) / 9)) * np.sin(9 * times)
        noise = rng.normal(0, 0.01, len(times))
        waveforms.append((0.3 * chirp + 0.2 * high_tone + noise).astype(np.float32))
    return waveforms


def join_tokens_before(result, end_seconds):
    """Return the text of the tokens of `result` that start before `end_seconds`."""
    text = "".join(token.text for token in result.tokens if token.start < end_seconds - 0.01)
    return " ".join(text.replace("▁", " ").split())


@pytest.fixture(scope="module")
def an4_test_set(shared):
    """The waveforms and the reference transcripts of the AN4 test set."""
    clips = list_clips("an4", shared / "an4", "test")
    return [read_audio(clip.audio)[0] for clip in clips], [clip.text for clip in clips]


@pytest.mark.slow
def test_sherpa_onnx_matches_khumbu_on_imported_icefall_model(shared, an4_test_set, tmp_path, cli):
    import_icefall(shared / "icefall/an4/pretrained.pt", tmp_path / "model", shared / "icefall/an4/bpe.model")
    assert cli("export", tmp_path / "model", tmp_path / "onnx").exit_code == 0
    waveforms, references = an4_test_set
    for head in ("ctc", "rnnt"):
        results = khumbu.load(tmp_path / "model").transcribe(waveforms, method=f"{head}-greedy", vad=False)
        fp32_texts = transcribe_with_sherpa(tmp_path / "onnx", head, waveforms)
        int8_texts = transcribe_with_sherpa(tmp_path / "onnx", head, waveforms, suffix=".int8.onnx")
        assert count_equal_texts([result.text for result in results], fp32_texts) >= 128
        fp32_error_rate = count_total_errors(references, fp32_texts).error_rate
        int8_error_rate = count_total_errors(references, int8_texts).error_rate
        assert int8_error_rate <= fp32_error_rate + 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "streaming"),
    [({}, False), ({"encoder": "zipformer", "causal": True, "left_context_frames": 32}, True)],
)
def test_sherpa_onnx_matches_khumbu_offline_and_streaming(tmp_path, settings, streaming):
    loaded_model = make_tiny_model(BPE_TOKENIZER, **settings)
    model = loaded_model.model
    recognizer = Recognizer(loaded_model, tmp_path)
    waveforms = synthesize_chirps()

    # Standardize the outputs of the heads' input layers, so that the random model's transcripts depend on the audio.
    encoder_out = torch.cat(model.encode(recognizer.compute_encoder_inputs(waveforms))).detach()
    for layer in (model.ctc, model.transducer.from_encoder):
        layer.weight.data /= layer(encoder_out).std(0).detach()[:, None]
        layer.bias.data -= layer(encoder_out).mean(0).detach()
    for output_layer in (model.ctc, model.transducer.output):
        output_layer.bias.data[1:3] = -99  # Suppress <sos/eos> and <unk>.
    export_model(loaded_model, tmp_path / "onnx")

    # In streaming, sherpa-onnx does not process the frames after the last complete window.
    decoded_seconds = 2.56 if streaming else math.inf
    for head in ("ctc", "rnnt"):
        results = recognizer.transcribe(waveforms, method=f"{head}-greedy", vad=False)
        expected_texts = [join_tokens_before(result, decoded_seconds) for result in results]
        assert len(set(expected_texts)) > 1
        actual_texts = transcribe_with_sherpa(tmp_path / "onnx", head, waveforms, streaming)
        # Rounding can change one transcript in which two tokens have nearly equal scores.
        assert count_equal_texts(expected_texts, actual_texts) >= len(waveforms) - 1


@pytest.mark.slow
def test_sherpa_onnx_does_not_decode_characters_as_byte_level_bpe(tmp_path):
    tokenizer = train_sentencepiece(["ƙa aƙ"], character_level=True)
    loaded_model = make_tiny_model(tokenizer, heads="ctc")
    loaded_model.model.ctc.bias.data[tokenizer.symbols.index("ƙ")] = 99
    export_model(loaded_model, tmp_path / "onnx")
    assert transcribe_with_sherpa(tmp_path / "onnx", "ctc", [np.ones(8000, np.float32) / 9]) == ["ƙ"]
