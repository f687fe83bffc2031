"""Compares the LibriSpeech configs with the commands and model sizes in icefall's egs/librispeech/ASR/RESULTS.md."""

import pytest
import torch
from support import REPOSITORY_ROOT

from khumbu.config.auto_defaults import compute_auto_defaults, get_explicit_keys
from khumbu.config.loader import load_config, override_settings
from khumbu.models.model import Model


def resolve_config(name, overrides=(), corpus_hours=960):
    """Load a LibriSpeech config and apply the automatic defaults for training on a GPU."""
    config = load_config(REPOSITORY_ROOT / f"egs/librispeech/conf/{name}.yaml", overrides)
    defaults = compute_auto_defaults(config, set(get_explicit_keys(config)), corpus_hours, on_gpu=True)
    return override_settings(config, defaults)


@pytest.mark.parametrize(("name", "published_count"), [("960h", 65_805_511), ("960h-cr-ctc", 148_824_074)])
def test_parameter_count_matches_icefall(name, published_count):
    config = resolve_config(name)
    with torch.device("meta"):
        model = Model.build(config.model, config.features.bins, config.tokens.size)
    # Each of icefall's layers also has a bypass_scale vector that its forward pass never reads.
    zipformer = config.model.zipformer
    unused_count = sum(layer_count * dim for layer_count, dim in zip(zipformer.layers, zipformer.dims, strict=True))
    assert sum(parameter.numel() for parameter in model.parameters()) == published_count - unused_count


@pytest.mark.parametrize(("name", "step_seconds"), [("100h", 4 * 1000), ("960h", 4 * 1000), ("960h-cr-ctc", 2 * 1400)])
@pytest.mark.parametrize("gpu_count", [1, 2, 4, 8])
def test_effective_batch_size_matches_icefall_for_any_gpu_count(name, step_seconds, gpu_count):
    train_config = resolve_config(name, [f"train.gpus={gpu_count}"]).train
    batch_count = train_config.count_batches_per_step(gpu_count)
    assert batch_count * train_config.batch_seconds == step_seconds
    assert batch_count % gpu_count == 0


def test_100h_and_960h_configs_differ_only_in_name_and_corpus():
    subset_config = resolve_config("100h", corpus_hours=100)
    full_config = resolve_config("960h")
    assert subset_config.model_dump(exclude={"name", "corpus"}) == full_config.model_dump(exclude={"name", "corpus"})


def test_mini_gpu_does_not_inherit_total_batch_seconds():
    assert resolve_config("mini-gpu", corpus_hours=5).train.count_batches_per_step(1) == 1
