"""Robustness to non-speech: the light encoder's speech mean normalization, and padding augmentation."""

import numpy as np
import pytest
import torch

from khumbu.config.auto_defaults import compute_auto_defaults
from khumbu.config.model import LightConfig
from khumbu.config.recipe import AugmentConfig, Config
from khumbu.models.encoder import StreamingCache
from khumbu.models.light import LightEncoder
from khumbu.training.data.augmentation import augment_features

DIGITAL_SILENCE = float(np.log(np.finfo("f4").eps))


def make_encoder(speech_mean=True, causal=False):
    torch.manual_seed(0)
    config = LightConfig(
        dim=16, layers=2, kernel=3, patch_channels=4, gated=True, chunked=causal, speech_mean=speech_mean
    )
    return LightEncoder(config, 80, causal).eval().requires_grad_(False)


def encode_utterance(encoder, features):
    encoder_out, _ = encoder(features[None], torch.tensor([len(features)]))
    return encoder_out[0]


@pytest.mark.parametrize("causal", [False, True])
def test_speech_mean_makes_encoder_output_robust_to_silence_and_gain(causal):
    speech = torch.randn(128, 80, generator=torch.Generator().manual_seed(0)) + 3
    silence = torch.full((320, 80), DIGITAL_SILENCE)
    padded_speech = torch.cat([silence, speech, silence]) - 7
    max_errors = {}
    for speech_mean in False, True:
        encoder = make_encoder(speech_mean, causal)
        # The first and last four output frames are excluded, because their receptive field includes the silence.
        actual = encode_utterance(encoder, padded_speech)[84:108]
        expected = encode_utterance(encoder, speech)[4:28]
        max_errors[speech_mean] = (actual - expected).abs().max()
    assert max_errors[True] < 0.1 * max_errors[False]


@pytest.mark.parametrize("causal", [False, True])
def test_speech_mean_ignores_batch_padding(causal):
    encoder = make_encoder(causal=causal)
    batch = 3 * torch.randn(2, 90, 80)
    batch[0, 37:] = 50
    encoder_out, _ = encoder(batch, torch.tensor([37, 90]))
    torch.testing.assert_close(encoder_out[0, :10], encode_utterance(encoder, batch[0, :37]), atol=1e-4, rtol=1e-4)


def test_speech_mean_streaming_matches_offline_encoding():
    encoder = make_encoder(causal=True)
    features = torch.randn(128, 80) + torch.linspace(-10, 5, 128)[:, None]
    cache = StreamingCache()
    chunk_outputs = []
    for chunk in features.split(32):
        cache = StreamingCache(cache.next_states)
        encoder_out, _ = encoder(chunk[None], torch.tensor([32]), cache)
        chunk_outputs.append(encoder_out[0])
    torch.testing.assert_close(torch.cat(chunk_outputs), encode_utterance(encoder, features), atol=1e-4, rtol=1e-4)


def test_speech_mean_is_enabled_by_auto_defaults_but_not_for_stored_configs():
    assert not LightConfig.model_validate({"dim": 96}).speech_mean
    assert compute_auto_defaults(Config(), (), corpus_hours=1, on_gpu=False)["model.light.speech_mean"]


def test_padding_augmentation_replaces_background_and_retains_weak_fricatives():
    features = np.full((200, 80), -10, "f4")
    features[60:120] = 2
    features[120:140, 60:] = -6
    config = AugmentConfig(tempo=0, frequency_warp=0, mask_probability=0, padding_probability=1)
    rng = np.random.default_rng(0)
    speech_offsets = set()
    digital_silence_flags = set()
    for _ in range(20):
        (augmented,) = augment_features(features, 200, config, [], rng)
        start = int(np.flatnonzero((augmented == 2).all(1))[0])
        np.testing.assert_allclose(augmented[start : start + 80], features[60:140], atol=1e-4)
        padding = np.concatenate([augmented[: start - 5], augmented[start + 85 :]])
        assert len(padding) == 110
        assert padding.mean(1).max() < -1
        speech_offsets.add(start)
        has_digital_silence = np.isclose(padding, DIGITAL_SILENCE).all(1).any()
        digital_silence_flags.add(bool(has_digital_silence))
    assert len(speech_offsets) > 10
    assert digital_silence_flags == {False, True}
