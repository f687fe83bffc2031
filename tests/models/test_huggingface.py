"""Tests of imported Hugging Face models: tiny random models, and published models with --slow."""

import json
import sys
from functools import partial

import numpy as np
import pytest
import torch
from hubs import make_tiny_wav2vec2, make_tiny_whisper, transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import khumbu
from khumbu.audio.io import read_audio
from khumbu.audio.levels import normalize_level
from khumbu.base.errors import UserError
from khumbu.corpus.datasets.synthetic import EspeakSynthesizer
from khumbu.lm.causal import CausalLm
from khumbu.models.importers.huggingface import load_pretrained_model
from khumbu.models.pretrained.encoder import PretrainedEncoder
from khumbu.scoring.error_counts import count_total_errors
from khumbu.search.attention import AttentionSearchOptions

CPU = torch.device("cpu")
WAVEFORMS = [
    np.random.default_rng(sample_count).uniform(-0.1, 0.1, sample_count).astype(np.float32)
    for sample_count in (8000, 20001, 400)
]
PUBLISHED_MODEL_NAMES = ["facebook/wav2vec2-base-960h", "openai/whisper-tiny"]


def update_json_file(path, overrides):
    """Merge `overrides` into the JSON object in `path`."""
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))


@pytest.fixture(scope="module")
def whisper_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("whisper")


@pytest.fixture(scope="module")
def reference_whisper(whisper_directory):
    """A tiny `transformers` Whisper model, which is also saved in `whisper_directory`."""
    return make_tiny_whisper(whisper_directory)


@pytest.fixture(scope="module")
def whisper_recognizer(whisper_directory, reference_whisper):
    """A recognizer with the weights of `reference_whisper`."""
    return khumbu.load(whisper_directory, "cpu", "fp32")


@pytest.mark.parametrize(
    ("family", "config_overrides"),
    [
        ("Wav2Vec2", {"conv_bias": True}),
        ("Wav2Vec2", {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "num_conv_pos_embeddings": 7}),
        ("Hubert", {"feat_proj_layer_norm": False}),
        ("WavLM", {"num_buckets": 16, "max_bucket_distance": 30}),
        ("WavLM", {"feat_extract_norm": "layer", "do_stable_layer_norm": True}),
        ("Data2VecAudio", {}),
    ],
)
@torch.no_grad()
def test_wav2vec2_family_matches_transformers(tmp_path, device, family, config_overrides):
    reference_model = make_tiny_wav2vec2(tmp_path, family, **config_overrides)
    feature_extractor = transformers.Wav2Vec2FeatureExtractor()
    reference_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    recognizer = khumbu.load(tmp_path, str(device), "fp32")
    model = recognizer.loaded_model.model
    assert isinstance(model.encoder, PretrainedEncoder) == (family != "Data2VecAudio")

    too_short_waveform = WAVEFORMS[0][:100]
    results = recognizer.transcribe([*WAVEFORMS, too_short_waveform], method="ctc-greedy", vad=False)
    encodings = model.encode(recognizer.compute_encoder_inputs(WAVEFORMS))
    for waveform, encoding, result in zip(WAVEFORMS, encodings, results, strict=False):
        inputs = feature_extractor(waveform, sampling_rate=16000, return_tensors="pt")
        expected_encoding = reference_model.base_model(**inputs)[0][0]
        torch.testing.assert_close(encoding.cpu(), expected_encoding, atol=2e-4, rtol=1e-3)
        expected_text = reference_tokenizer.decode(reference_model(**inputs).logits[0].argmax(-1))
        assert result.text == " ".join(expected_text.split())
    assert results[1].tokens
    assert results[3].text == ""


@pytest.mark.parametrize(
    "options",
    [
        {"task": "transcribe"},
        {"language": "de"},
        {"language": "en", "task": "translate"},
        {"language": "en", "prompt": "a <|de|> b"},
    ],
)
@torch.no_grad()
def test_whisper_matches_transformers(reference_whisper, whisper_recognizer, options, monkeypatch):
    tokenizer = whisper_recognizer.loaded_model.tokenizer
    generate_options = dict(options)
    prompt = generate_options.pop("prompt", None)
    if prompt:
        prompt_ids = torch.tensor([tokenizer.symbols.index("<|startofprev|>"), *tokenizer.encode(prompt)])
        assert tokenizer.language_ids["de"] not in prompt_ids
        generate_options["prompt_ids"] = prompt_ids
    # Disable temperature fallback, because random weights never emit the end-of-text token.
    monkeypatch.setattr(
        "khumbu.inference.decoding.decoder.AttentionSearchOptions", partial(AttentionSearchOptions, temperatures=())
    )

    feature_extractor = transformers.WhisperFeatureExtractor()
    results = whisper_recognizer.transcribe(WAVEFORMS[:2], method="attention-greedy", vad=False, **options)
    for waveform, result in zip(WAVEFORMS, results, strict=False):
        waveform = normalize_level(waveform, whisper_recognizer.target_level)
        features = feature_extractor(waveform, sampling_rate=16000, return_tensors="pt").input_features
        (encoding,) = whisper_recognizer.loaded_model.model.encode([torch.from_numpy(waveform)])
        torch.testing.assert_close(encoding, reference_whisper.model.encoder(features)[0][0], atol=2e-3, rtol=1e-3)

        expected_ids = reference_whisper.generate(features, max_new_tokens=12, **generate_options)[0].tolist()
        expected_tokens = [tokenizer.format_token(token_id) for token_id in expected_ids]
        assert expected_tokens
        assert [token.text for token in result.tokens][: len(expected_tokens)] == expected_tokens

        detected_language = tokenizer.symbols[reference_whisper.detect_language(features)[0]].strip("<|>")
        assert result.language == options.get("language", detected_language)
        assert all(0 <= word.start <= word.end <= len(waveform) / 16000 + 1e-3 for word in result.words)


def test_whisper_uses_hotwords_as_prompt(whisper_recognizer):
    def transcribe_text(**options):
        return whisper_recognizer.transcribe(WAVEFORMS[0], vad=False, language="en", **options).text

    assert transcribe_text(hotwords=["Ab", "c"]) == transcribe_text(prompt="Ab, c") != transcribe_text()


@given(text=st.text(max_size=12), random_token_ids=st.lists(st.integers(0, 257), max_size=12))
def test_whisper_tokenizer_round_trips_text_and_locates_words(whisper_recognizer, text, random_token_ids):
    tokenizer = whisper_recognizer.loaded_model.tokenizer
    assert tokenizer.decode(tokenizer.encode(text)) == " ".join(text.split())
    for token_ids in (tokenizer.encode(text), random_token_ids):
        decoded_text = tokenizer.decode(token_ids)
        words = decoded_text.split()
        spans = tokenizer.locate_words(token_ids, decoded_text)
        assert len(spans) == len(words)
        for word, (first_index, last_index) in zip(words, spans, strict=True):
            assert word in tokenizer.decode(token_ids[first_index : last_index + 1])


@torch.no_grad()
def test_int8_encoding_is_close_to_fp32(tmp_path):
    def encode_with_precision(precision):
        model = khumbu.load(tmp_path, "cpu", precision).loaded_model.model
        return model.encode([torch.from_numpy(WAVEFORMS[1])])[0]

    make_tiny_wav2vec2(tmp_path)
    fp32_encoding = encode_with_precision("fp32")
    int8_encoding = encode_with_precision("auto")
    assert 0 < (int8_encoding - fp32_encoding).norm() < 0.1 * fp32_encoding.norm()


def test_unsupported_models_and_options_are_rejected(tmp_path, whisper_recognizer, monkeypatch):
    transformers.GPT2Config().save_pretrained(tmp_path / "gpt2")
    make_tiny_wav2vec2(tmp_path / "headless", class_suffix="Model")
    make_tiny_wav2vec2(tmp_path / "ctc")
    for directory_name, expected_message in (
        ("gpt2", 'is a "gpt2" model, not Whisper'),
        ("headless", "was only pretrained.*khumbu new --init"),
    ):
        with pytest.raises(UserError, match=expected_message):
            khumbu.load(tmp_path / directory_name)

    for recognizer, options, expected_message in (
        (khumbu.load(tmp_path / "ctc"), {"method": "rnnt-beam"}, "needs the rnnt head"),
        (khumbu.load(tmp_path / "ctc"), {"language": "de"}, "Only Whisper takes a language"),
        (whisper_recognizer, {"language": "dee"}, 'Did you mean "de"'),
    ):
        with pytest.raises(UserError, match=expected_message):
            recognizer.transcribe(np.zeros(800), **options)

    (tmp_path / "ctc/model.safetensors").write_bytes(b"truncated")
    with pytest.raises(UserError, match="Restore its files"):
        khumbu.load(tmp_path / "ctc")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="Check its name on huggingface.co, and the network"):  # noqa: RUF043
        khumbu.load("nobody/nothing")

    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="pip install transformers"):
        khumbu.load("nobody/nothing")


def test_repository_code_is_not_executed(tmp_path):
    marker_path = tmp_path / "executed"
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text(f"open({str(marker_path)!r}, 'w')")
    with pytest.raises(UserError, match="cannot be loaded"):
        khumbu.load(tmp_path)
    assert not marker_path.exists()


def test_remote_attention_kernel_in_config_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    make_tiny_wav2vec2(tmp_path, "Data2VecAudio")
    kernel_settings = {"attn_implementation": "nobody/kernel", "_attn_implementation_internal": "nobody/kernel"}
    update_json_file(tmp_path / "config.json", kernel_settings)
    encoder = load_pretrained_model(str(tmp_path)).model.encoder
    assert encoder.network.config._attn_implementation == "eager"


@pytest.mark.slow
@pytest.mark.parametrize("model_name", PUBLISHED_MODEL_NAMES)
def test_published_model_transcripts_match_transformers(shared, model_name):
    audio_paths = sorted(shared.glob("librispeech/dev-clean-2/84/*/*.opus"))[:3]
    waveforms = [read_audio(path)[0] for path in audio_paths]
    is_whisper = "whisper" in model_name
    pipeline_options = {"generate_kwargs": {"num_beams": 1}} if is_whisper else {}
    pipeline = transformers.pipeline("automatic-speech-recognition", model_name, device=CPU)
    expected_texts = [output["text"].strip() for output in pipeline(waveforms, **pipeline_options)]

    # VAD is disabled because transformers does not trim silence.
    method = "attention-greedy" if is_whisper else "ctc-greedy"
    results = khumbu.load(model_name, "cpu", "fp32").transcribe(waveforms, method=method, vad=False)
    assert [result.text for result in results] == expected_texts

    attenuated_results = khumbu.load(model_name).transcribe([waveform / 100 for waveform in waveforms])
    assert count_total_errors(map(str, results), map(str, attenuated_results), "word", "basic").error_rate < 15


@pytest.mark.slow
@pytest.mark.parametrize("model_name", PUBLISHED_MODEL_NAMES)
def test_published_model_transcribes_quiet_and_short_speech_but_not_noise(model_name):
    rng = np.random.default_rng(0)
    recognizer = khumbu.load(model_name)
    synthesizer = EspeakSynthesizer()

    room_noise = np.convolve(rng.normal(0, 3e-4, 80000), np.hanning(40), "same")
    white_noise = rng.normal(0, 0.1, 80000)
    nonspeech_results = recognizer.transcribe([np.zeros(80000), white_noise, room_noise])
    assert [result.text for result in nonspeech_results] == ["", "", ""]

    quiet_speech = 0.005 * synthesizer.synthesize_speech("the weather is good", "m3", 150, 50)
    single_word = synthesizer.synthesize_speech("yes", "m3", 130, 50)
    quiet_result, single_word_result = recognizer.transcribe([quiet_speech, single_word])
    assert quiet_result.text
    assert single_word_result.text.lower().strip(".!") == "yes"


@pytest.mark.slow
def test_published_causal_lm_ranks_word_order_and_matches_transformers():
    model_name = "distilbert/distilgpt2"
    texts = ["THE CAT SAT ON THE MAT", "MAT THE ON SAT CAT THE", "", "YES"]
    scores = CausalLm(model_name, CPU).score_texts(texts)
    assert scores[0] > scores[1]

    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    token_ids = tokenizer("<|endoftext|>Yes.", return_tensors="pt").input_ids
    with torch.no_grad():
        mean_loss = transformers.AutoModelForCausalLM.from_pretrained(model_name)(token_ids, labels=token_ids).loss
    predicted_token_count = token_ids.shape[1] - 1
    assert scores[3] == pytest.approx(-float(mean_loss) * predicted_token_count, abs=1e-3)


@pytest.mark.parametrize(
    "generation_overrides", [{"language": "german"}, {"language": "<|de|>"}, {"forced_decoder_ids": [[1, 261]]}]
)
def test_whisper_language_defaults_to_generation_config(tmp_path, generation_overrides):
    make_tiny_whisper(tmp_path)
    update_json_file(tmp_path / "generation_config.json", generation_overrides)
    recognizer = khumbu.load(tmp_path)
    waveform = np.random.default_rng(0).normal(0, 0.1, 8000)
    assert recognizer.loaded_model.config.attention.language == "de"
    assert recognizer.transcribe(waveform, vad=False).language == "de"
    assert recognizer.transcribe(waveform, vad=False, language="en").language == "en"


def test_whisper_with_unsupported_activation_is_rejected(tmp_path):
    make_tiny_whisper(tmp_path)
    update_json_file(tmp_path / "config.json", {"activation_function": "relu"})
    with pytest.raises(UserError, match="differs from Whisper"):
        khumbu.load(tmp_path)


def test_chunked_wav2vec2_front_end_matches_transformers_in_fp32_and_int8(tmp_path):
    """The first waveform spans several front end chunks, and is batched with a shorter one."""
    reference_model = make_tiny_wav2vec2(tmp_path)
    waveforms = [torch.randn(sample_count) / 10 for sample_count in (70_011, 9000)]
    normalized_waveforms = [(waveform - waveform.mean()) / waveform.std(unbiased=False) for waveform in waveforms]
    with torch.no_grad():
        expected = torch.cat(
            [reference_model.base_model(waveform[None]).last_hidden_state[0] for waveform in normalized_waveforms]
        )
        for precision, tolerance in (("fp32", 1e-4), ("auto", 0.1)):
            model = khumbu.load(tmp_path, "cpu", precision).loaded_model.model
            actual = torch.cat(model.encode(waveforms))
            assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("make_model", "removed_key"),
    [
        (make_tiny_whisper, "encoder.layers.1."),
        (make_tiny_wav2vec2, "encoder.layers.1."),
        (make_tiny_wav2vec2, "lm_head."),
    ],
)
def test_error_lists_missing_weights(tmp_path, make_model, removed_key):
    make_model(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    remaining_weights = {key: tensor.clone() for key, tensor in weights.items() if removed_key not in key}
    save_file(remaining_weights, tmp_path / "model.safetensors", {"format": "pt"})
    missing_count = len(weights) - len(remaining_weights)
    with pytest.raises(UserError, match=f"lacks {missing_count} weights.*{removed_key}"):
        khumbu.load(tmp_path)


def test_error_lists_weights_of_layers_missing_from_config(tmp_path):
    make_tiny_wav2vec2(tmp_path)
    update_json_file(tmp_path / "config.json", {"num_hidden_layers": 1})
    with pytest.raises(UserError, match=r"does not describe: .*encoder\.layers\.1\."):
        khumbu.load(tmp_path)
