"""Streaming recognition: equivalence with offline decoding, batching, endpointing and `khumbu transcribe --stream`."""

import json

import numpy as np
import pytest
import soundfile
import tones
import torch
from click.testing import CliRunner
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import make_character_tokenizer, make_lm, make_tiny_model

from khumbu.audio.levels import measure_level
from khumbu.base.errors import UserError
from khumbu.cli.main import main
from khumbu.config.model import ModelMetadata
from khumbu.inference.recognizer import Recognizer
from khumbu.inference.streaming import StreamUpdate
from khumbu.inference.transcript import Span, Transcript
from khumbu.models.directory import save_model
from khumbu.recipe.stages.decoding_streams import compute_word_latencies

LIGHT_ENCODER_CONFIG = {"dim": 24, "layers": 2, "patch_channels": 4, "gated": True}
ENCODER_VARIANTS = {
    "zipformer": {"encoder": "zipformer", "chunk_frames": 8, "left_context_frames": 16},
    "chunked": {"light": LIGHT_ENCODER_CONFIG | {"chunked": True}},
    "unchunked": {"light": LIGHT_ENCODER_CONFIG | {"stride": 3}},
}


def make_causal_recognizer(model_directory, encoder_variant="chunked", device="cpu", **config_overrides):
    model_settings = ENCODER_VARIANTS[encoder_variant] | config_overrides
    loaded_model = make_tiny_model(make_character_tokenizer("abc "), causal=True, **model_settings)
    loaded_model.model.to(device)
    return Recognizer(loaded_model, model_directory)


def make_noisy_tones(sample_count, seed=0):
    samples = tones.synthesize_recording([(0.1, 3)] * 9, seed).samples[:sample_count]
    noise = np.random.default_rng(seed).normal(0, 0.01, sample_count).astype("f4")
    return samples + noise


def decode_stream(stream, samples, split_indices=()):
    """Feed `samples` to `stream` in chunks that end at `split_indices`, finish it, and return all updates."""
    updates = []
    for chunk in np.split(samples, sorted(split_indices)):
        updates += stream.feed(chunk)
    return updates + stream.finish()


def get_timed_tokens(transcript):
    return [(token.text, token.start) for token in transcript.tokens]


@pytest.mark.parametrize("encoder_variant", ENCODER_VARIANTS)
@settings(max_examples=12)
@given(
    st.integers(1600, 40000),
    st.lists(st.integers(0, 40000), max_size=6),
    st.sampled_from(["ctc-beam", "rnnt-beam", "ctc-greedy"]),
)
@example(5200, [], "ctc-beam")  # The last chunk has one frame.
def test_streaming_equals_offline_decoding_for_any_input_split(
    tmp_path, device, encoder_variant, sample_count, split_indices, method
):
    recognizer = make_causal_recognizer(tmp_path, encoder_variant, device)
    samples = make_noisy_tones(sample_count)
    recognizer.target_level = measure_level(samples)  # Only offline decoding applies level normalization.
    updates = decode_stream(recognizer.stream(method=method, endpoint=None, vad=False), samples, split_indices)
    expected = recognizer.transcribe(samples, method=method, vad=False)
    if updates:
        assert updates[-1].final
        assert not any(update.final for update in updates[:-1])
    if expected.text:
        actual = updates[-1].transcript
        assert get_timed_tokens(actual) == get_timed_tokens(expected)
        assert actual.nbest[0].score == pytest.approx(expected.nbest[0].score, abs=2e-3)


@pytest.mark.parametrize("encoder_variant", ["zipformer", "chunked"])
def test_chunk_ms_option_equals_model_configured_with_that_chunk_size(tmp_path, encoder_variant):
    samples = make_noisy_tones(30000)
    stream = make_causal_recognizer(tmp_path, encoder_variant).stream(chunk_ms=80, endpoint=None, vad=False)
    updates = decode_stream(stream, samples)
    expected = make_causal_recognizer(tmp_path, encoder_variant, chunk_frames=4).transcribe(samples, vad=False)
    assert expected.tokens
    assert get_timed_tokens(updates[-1].transcript) == get_timed_tokens(expected)


@pytest.mark.parametrize("encoder_variant", ["zipformer", "chunked"])
def test_batched_streams_finish_and_restart_independently_with_lm_and_hotwords(tmp_path, encoder_variant):
    make_lm(tmp_path / "lm.arpa", ["a b", "ab c", "c c ab"])
    recognizer = make_causal_recognizer(tmp_path, encoder_variant)
    options = {"vad": False, "lm": tmp_path / "lm.arpa", "hotwords": ["ba"]}
    streams = recognizer.streams(2, endpoint=None, **options)
    clips = [make_noisy_tones(20000 + 3000 * seed, seed) for seed in range(3)]

    streams.feed([clips[0][:7000], clips[1]])
    second_updates = streams.finish([1])[1]
    streams.feed([None, clips[2][:9000]])
    streams.feed([clips[0][7000:], clips[2][9000:]])
    first_updates, third_updates = streams.finish()

    actual = [get_timed_tokens(updates[-1].transcript) for updates in (first_updates, second_updates, third_updates)]
    expected = [get_timed_tokens(transcript) for transcript in recognizer.transcribe(clips, **options)]
    assert actual == expected


@pytest.fixture
def tone_recognizer(tmp_path, monkeypatch):
    """The tone recognizer, patched to be causal. Its encoder is frame-wise, so it ignores the streaming cache."""
    monkeypatch.setattr("khumbu.audio.vad._compute_speech_probabilities", tones.compute_energy_vad)
    recognizer = tones.make_tone_recognizer(tmp_path)
    encoder = recognizer.loaded_model.model.encoder
    original_forward = encoder.forward
    encoder.forward = lambda features, lengths, cache=None: original_forward(features, lengths)
    encoder.causal = True
    encoder.chunk_frames = 16
    encoder.get_streaming_window = lambda chunk_frames: (2 * chunk_frames, 2 * chunk_frames)
    return recognizer


def test_pause_triggers_endpoint_and_word_at_end_of_stream_is_decoded(tone_recognizer):
    silence = np.zeros(16000 * 7, "f4")
    first_utterance = np.concatenate([tones.synthesize_text("ab c"), silence[:8000], tones.synthesize_text(" b")])
    last_utterance = tones.synthesize_text("a a a a a")[:-700]
    samples = np.concatenate([silence, first_utterance, silence, last_utterance])
    updates = decode_stream(tone_recognizer.stream(method="ctc-beam"), samples, range(0, len(samples), 999))

    final_updates = [update for update in updates if update.final]
    assert [update.transcript.text for update in final_updates] == ["ab c b", "a a a a a"]
    endpoint_latency = final_updates[0].processed_seconds - final_updates[0].transcript.words[-1].end
    assert 1 <= endpoint_latency < 1.4
    expected_start = (len(samples) - len(last_utterance)) / 16000
    assert final_updates[1].transcript.words[0].start == pytest.approx(expected_start, abs=0.04)
    assert updates[0].transcript.text in ("a", "ab")
    assert updates == decode_stream(tone_recognizer.stream(method="ctc-beam"), samples)


def test_stream_buffer_and_hypothesis_length_are_bounded(tone_recognizer):
    streams = tone_recognizer.streams(1, method="ctc-greedy")
    samples, words, _ = tones.synthesize_recording([(70, 330)])
    final_texts = []
    for chunk in np.array_split(samples, 200):
        (updates,) = streams.feed([chunk])
        final_texts += [update.transcript.text for update in updates if update.final]
        assert len(streams._streams[0].samples) < 16000 * 7
        assert len(streams._search.get_hypotheses()[0][0].tokens) < 520
    assert len(final_texts) == 2

    (last_updates,) = streams.finish()
    decoded_letters = "".join([*final_texts, last_updates[-1].transcript.text]).replace(" ", "")
    # Each forced endpoint may be inside a letter's tone, and so change the letter count by one.
    assert abs(len(decoded_letters) - len("".join(words))) <= len(final_texts)


def test_vad_suppresses_updates_for_noise(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, 48000)
    assert decode_stream(make_causal_recognizer(tmp_path).stream(), noise) == []
    assert decode_stream(make_causal_recognizer(tmp_path).stream(vad=False), noise) != []


def test_streaming_rejects_noncausal_model(tmp_path):
    recognizer = Recognizer(make_tiny_model(make_character_tokenizer("a")), tmp_path)
    with pytest.raises(UserError, match=r"model\.causal: true"):
        recognizer.stream()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"chunk_ms": 100}, "multiple of 80"), ({"method": "attention-beam"}, "cannot stream")],
)
def test_streaming_rejects_unsupported_chunk_size_or_method(tmp_path, options, expected_message):
    recognizer = make_causal_recognizer(tmp_path, "zipformer", heads=["ctc", "attention"])
    with pytest.raises(UserError, match=expected_message):
        recognizer.stream(**options)


def test_streaming_from_stdin_equals_file_transcription(tmp_path, cli):
    loaded_model = make_causal_recognizer(tmp_path).loaded_model
    metadata = ModelMetadata(model=loaded_model.config, features=loaded_model.feature_config)
    save_model(tmp_path, loaded_model.model, loaded_model.tokenizer, metadata)
    audio_path = tmp_path / "stdin.wav"
    soundfile.write(audio_path, make_noisy_tones(20000), 8000)
    pcm_samples, _ = soundfile.read(audio_path, dtype="int16")
    stdin_bytes = pcm_samples.tobytes() + b"\0"  # The extra byte is an incomplete sample.
    command = ["transcribe", str(tmp_path), "--no-vad"]

    stdin_arguments = [*command, "--stream", "-", "--rate=8000"]
    stdin_result = CliRunner().invoke(main, stdin_arguments, stdin_bytes, catch_exceptions=False)
    assert stdin_result.stdout == cli(*command, audio_path).stdout
    assert stdin_result.stdout != "stdin\n"
    json_lines = cli(*command, "--stream", audio_path, "--format=json").stdout.splitlines()
    assert json.loads(json_lines[0])["final"] is False
    assert json.loads(json_lines[-1])["final"] is True
    assert "need --stream" in cli(*command, "-").stderr


def test_word_latency_is_measured_until_word_is_stable():
    def make_update(text, processed_seconds):
        words = [Span(word, start=0, end=1, confidence=1) for word in text.split()]
        return StreamUpdate(Transcript(text, words, [], []), final=False, processed_seconds=processed_seconds)

    updates = [make_update("a", 2), make_update("x b", 3), make_update("a", 4), make_update("a b", 6)]
    assert compute_word_latencies(updates) == [3, 5]


def test_training_mode_samples_four_chunk_sizes(tmp_path):
    recognizer = make_causal_recognizer(tmp_path, light=LIGHT_ENCODER_CONFIG | {"chunked": True, "dropout": 0})
    encoder = recognizer.loaded_model.model.encoder.train()
    features = torch.randn(1, 200, 80)
    distinct_outputs = set()
    for _ in range(60):
        encoder_out, _ = encoder(features, torch.tensor([200]))
        distinct_outputs.add(round(encoder_out[0, 0, 0].item(), 5))
    assert len(distinct_outputs) == 4
