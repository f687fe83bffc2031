"""Tests of the encoders, the transducer predictor, Zipformer's regularizers and model directories."""

import json
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_character_tokenizer, make_tiny_config, make_tiny_model
from torch.nn import functional

from khumbu.base.errors import UserError
from khumbu.config.loader import load_config
from khumbu.config.model import FbankConfig, ModelMetadata
from khumbu.inference.encoding import compute_search_inputs
from khumbu.models.directory import load_model, save_model
from khumbu.models.model import Model
from khumbu.models.zipformer.constraints import Balancer, Whitener
from khumbu.models.zipformer.schedules import StepScheduler
from khumbu.text.bpe import train_sentencepiece

parametrize_encoders = pytest.mark.parametrize("encoder_name", ["light", "zipformer"])


def make_perturbed_model(**settings):
    """Return a tiny model with noise added to every parameter, so that no initial 0 or 1 cancels a term."""
    torch.manual_seed(0)
    model = Model.build(make_tiny_config(**settings), feature_dim=80, vocabulary_size=10).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return model


@parametrize_encoders
@pytest.mark.parametrize("causal", [False, True])
@given(lengths=st.lists(st.integers(1, 150), min_size=1, max_size=3))
def test_encoding_is_independent_of_batch(encoder_name, causal, device, lengths):
    model = make_perturbed_model(encoder=encoder_name, causal=causal).to(device)
    inputs = [3 * torch.randn(length, 80) - 5 for length in (*lengths, 200)]
    for features, batched_encoding in zip(inputs, model.encode(inputs), strict=True):
        assert len(batched_encoding) == max(0, model.encoder.compute_output_length(len(features)))
        torch.testing.assert_close(batched_encoding, model.encode([features])[0], atol=1e-4, rtol=1e-4)


@parametrize_encoders
def test_causal_encoder_output_is_independent_of_future_frames(encoder_name):
    features = torch.randn(200, 80)
    model = make_perturbed_model(encoder=encoder_name, causal=True)
    # The common prefix is two chunks of 32 feature frames, plus Zipformer's 13 frames of lookahead.
    modified_features = torch.cat([features[:77], torch.randn(123, 80)])
    encoding, modified_encoding = model.encode([features, modified_features])
    torch.testing.assert_close(encoding[:16], modified_encoding[:16])
    assert not torch.allclose(encoding[20], modified_encoding[20])


@pytest.mark.parametrize(("preset", "expected_millions"), [("s", 23.3), ("m", 65.6), ("l", 148.4)])
def test_zipformer_preset_parameter_counts_match_paper(tmp_path, preset, expected_millions):
    config_path = tmp_path / "config.yaml"
    config_path.write_text(f"model: {{preset: zipformer-{preset}, heads: rnnt}}")
    with torch.device("meta"):
        model = Model.build(load_config(config_path).model, feature_dim=80, vocabulary_size=500)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    assert parameter_count / 1e6 == pytest.approx(expected_millions, abs=0.07)


def test_predictor_matches_grouped_convolution():
    transducer = make_perturbed_model(context=3).transducer
    targets = torch.randint(1, 10, (2, 6))
    embeddings = transducer.embedding(functional.pad(targets, (1, 0))).transpose(1, 2)
    expected = transducer.conv(functional.pad(embeddings, (2, 0))).relu().transpose(1, 2)
    torch.testing.assert_close(transducer.run_predictor_on_targets(targets, blank_id=0), expected)


def test_balancer_adds_normalized_penalty_gradient():
    torch.manual_seed(0)
    x = (torch.randn(3, 50, 4) * torch.tensor([0.01, 1, 9, 1]) + torch.tensor([0, 2, -9, 0])).requires_grad_()
    output_grad = torch.randn_like(x)
    mean_to_stddev = x.mean((0, 1)) / x.std((0, 1), unbiased=False)
    rms = x.square().mean((0, 1)).sqrt()
    ratio_penalty = (mean_to_stddev - mean_to_stddev.clamp(-0.345, 0.345)).abs()
    rms_penalty = (rms.clamp(0.25, 5) / rms).log().abs()
    (penalty_grad,) = torch.autograd.grad((ratio_penalty + rms_penalty).sum(), x)
    penalty_grad = penalty_grad / penalty_grad.square().mean((0, 1)).sqrt().clamp(min=1e-20)

    scheduler = StepScheduler()
    balancer = Balancer(scheduler, positive_fraction_range=(0.3, 0.7), magnitude_range=(0.2, 4), probability=1)
    scheduler.set_step(0)
    (actual_grad,) = torch.autograd.grad(balancer(x), x, output_grad)
    torch.testing.assert_close(actual_grad, output_grad + 0.04 * output_grad.abs() * penalty_grad)


@pytest.mark.parametrize(("limit", "expected_strength"), [(1.5, 0.01), (100, 0)])
def test_whitener_adds_metric_gradient_only_above_limit(monkeypatch, limit, expected_strength):
    monkeypatch.setattr(Whitener, "PROBABILITY", 1)
    torch.manual_seed(0)
    x = (torch.randn(60, 8) + 3 * torch.randn(60, 1)).requires_grad_()
    output_grad = torch.randn_like(x)
    eigenvalues = torch.cat([torch.linalg.eigvalsh(group.T.cov()) for group in x.chunk(2, 1)])
    whitening_metric = eigenvalues.square().mean() / eigenvalues.mean().square()
    (metric_grad,) = torch.autograd.grad(whitening_metric, x)

    scheduler = StepScheduler()
    whitener = Whitener(scheduler, limit, limit_growth_factor=1, group_count=2)
    scheduler.set_step(0)
    (actual_grad,) = torch.autograd.grad(whitener(x), x, output_grad)
    correction = expected_strength * output_grad.norm() * metric_grad / metric_grad.norm()
    torch.testing.assert_close(actual_grad, output_grad + correction)


def test_regularizers_activate_independently_with_scheduled_probability():
    random.seed(0)
    scheduler = StepScheduler()
    balancers = [Balancer(scheduler, probability=((0, 0.5), (8000, 0.1))) for _ in range(2)]
    flag_history = []
    for _ in range(2000):
        scheduler.set_step(4000)
        active_flags = [float(balancer.settings[0]) for balancer in balancers]
        assert active_flags == [balancer.should_apply() for balancer in balancers]
        flag_history.append(active_flags)
    flags = torch.tensor(flag_history)
    assert flags.mean(0).tolist() == pytest.approx([0.3, 0.3], abs=0.03)
    assert float(flags.prod(1).mean()) == pytest.approx(0.09, abs=0.02)


@pytest.fixture
def saved_model(tmp_path):
    """A tiny Zipformer model, with `tmp_path` as its model directory."""
    tokenizer = train_sentencepiece(["ONE TWO"])
    config = make_tiny_config(encoder="zipformer")
    model = Model.build(config, feature_dim=40, vocabulary_size=len(tokenizer))
    metadata = ModelMetadata(model=config, features=FbankConfig(bins=40), normalize="basic")
    save_model(tmp_path, model, tokenizer, metadata)
    return model


def test_load_model_restores_weights_and_metadata(tmp_path, saved_model):
    loaded_model = load_model(tmp_path)
    torch.testing.assert_close(loaded_model.model.state_dict(), saved_model.state_dict(), rtol=0, atol=0)
    assert loaded_model.feature_config.bins == 40
    assert loaded_model.text_normalization == "basic"
    assert (tmp_path / "tokens.txt").read_text().startswith("<blk> 0\n<sos/eos> 1\n<unk> 2\n")


def test_invalid_model_directory_is_rejected(tmp_path, saved_model):
    train_sentencepiece(["QUITE ANOTHER TEXT"]).save(tmp_path)
    with pytest.raises(UserError, match="the weights do not match"):
        load_model(tmp_path)

    weights_path = tmp_path / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-9])
    with pytest.raises(UserError, match="truncated"):
        load_model(tmp_path)

    (tmp_path / "model.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        load_model(tmp_path)


@pytest.mark.parametrize("thread_count", [2, 4])
def test_multithreaded_encoding_matches_single_threaded(thread_count):
    loaded_model = make_tiny_model(make_character_tokenizer("ab"))
    inputs = [torch.randn(1400 + 17 * index, 80) for index in range(20)]
    expected = compute_search_inputs(loaded_model, inputs, ["ctc"])["ctc"]
    torch.set_num_threads(thread_count)
    try:
        actual = compute_search_inputs(loaded_model, inputs, ["ctc"])["ctc"]
        assert torch.get_num_threads() == thread_count
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
