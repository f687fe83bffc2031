"""Backward compatibility of stored files. docs/formats.md names the commit that wrote each tests/format-N/."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from runs import make_training_setup
from support import REPOSITORY_ROOT

import khumbu
from khumbu.base.hashing import compute_value_hash
from khumbu.base.tensor_files import load_tensors
from khumbu.models.directory import load_model
from khumbu.training.loop import run_training_loop

LIGHT_ENCODER_SETTINGS_BY_VERSION = {
    1: {"dim": 4, "layers": 1, "kernel": 3, "stride": 2},
    2: {"dim": 4, "layers": 1, "kernel": 3, "stride": 3, "patch_channels": 2, "gated": True},
    3: {"dim": 4, "layers": 1, "kernel": 3, "stride": 3, "patch_channels": 2, "gated": True, "chunked": True},
}
FORMAT_VERSIONS = list(LIGHT_ENCODER_SETTINGS_BY_VERSION)
ATTENTION_DECODER_SETTINGS = {
    "heads": ["ctc", "rnnt", "attention"],
    "attention": {"dim": 4, "layers": 1, "heads": 1, "feedforward_dim": 4},
}


def get_format_directory(version):
    return REPOSITORY_ROOT / f"tests/format-{version}"


@pytest.mark.parametrize("version", FORMAT_VERSIONS)
def test_stored_model_reproduces_reference_log_probs(version):
    format_directory = get_format_directory(version)
    model = load_model(format_directory / "model").model
    reference_tensors, _ = load_tensors(format_directory / "reference.safetensors")
    encoder_out = model.encode([reference_tensors["features"]])[0]
    torch.testing.assert_close(model.compute_ctc_log_probs(encoder_out), reference_tensors["log_probs"])


@pytest.mark.parametrize("version", FORMAT_VERSIONS)
def test_training_resumes_from_stored_checkpoint(tmp_path, version):
    checkpoint_directory = tmp_path / "checkpoints"
    checkpoint_directory.mkdir()
    shutil.copy(get_format_directory(version) / "epoch-1.safetensors", checkpoint_directory)
    model_settings = {
        "light": LIGHT_ENCODER_SETTINGS_BY_VERSION[version],
        "predictor_dim": 4,
        "joiner_dim": 4,
        "causal": version > 1,
    }
    if version > 2:
        model_settings |= ATTENTION_DECODER_SETTINGS
    trainer, training_set, dev_set = make_training_setup(tmp_path, model=model_settings)
    final_state = run_training_loop(trainer, training_set, dev_set, tmp_path)
    assert (final_state.step, final_state.seen, len(final_state.history)) == (20, 20, 2)
    assert ("train_loss" in final_state.history[0]) == (version > 2)


def test_stored_model_decodes_with_its_lm_and_tuned_weights():
    format_directory = get_format_directory(3)
    chirp = np.sin(np.arange(9000) ** 1.5 / 300) / 3
    transcript = khumbu.load(format_directory / "model").transcribe(chirp, vad=False)
    actual_scores = {hypothesis.text: hypothesis.score for hypothesis in transcript.nbest}
    expected_scores = json.loads((format_directory / "nbest.json").read_text())
    assert actual_scores == pytest.approx(expected_scores, abs=0.02)


@given(st.lists(st.tuples(st.text(), st.text()), max_size=4))
def test_incremental_hash_matches_hash_in_existing_stage_records(pairs):
    serialized_value = json.dumps(["train", 7, pairs]).encode()
    expected_hash = hashlib.sha256(serialized_value).hexdigest()[:16]
    assert compute_value_hash(["train", 7, iter(pairs)]) == expected_hash
