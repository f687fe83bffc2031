"""Fine-tuning from a model directory, module freezing, and automatically selected defaults."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_tiny_config

from khumbu.base.errors import UserError
from khumbu.config.auto_defaults import compute_auto_defaults, get_explicit_keys, load_inherited_defaults
from khumbu.config.loader import load_config, override_settings
from khumbu.config.model import FbankConfig, ModelMetadata
from khumbu.config.recipe import Config
from khumbu.models.directory import save_model
from khumbu.models.model import Model
from khumbu.text.bpe import train_sentencepiece
from khumbu.training.trainer import Trainer, build_initial_model

PRETRAINED_TOKENIZER = train_sentencepiece(["ONE TWO"])
NEW_TOKENIZER = train_sentencepiece(["ZWEI DREI"])


@pytest.fixture
def pretrained_model(tmp_path):
    """A Zipformer CTC model, which is also saved as a model directory in `tmp_path`."""
    model_config = make_tiny_config(encoder="zipformer", heads="ctc")
    model = Model.build(model_config, 40, len(PRETRAINED_TOKENIZER))
    metadata = ModelMetadata(model=model_config, features=FbankConfig(bins=40), normalize="basic")
    save_model(tmp_path, model, PRETRAINED_TOKENIZER, metadata)
    return model


def make_finetune_config(model_directory, overrides=None):
    settings = load_inherited_defaults(model_directory) | {"train.init": model_directory, "train.device": "cpu"}
    return override_settings(Config(), settings | (overrides or {}))


def test_finetuning_inherits_all_weights_and_settings(tmp_path, pretrained_model):
    config = make_finetune_config(tmp_path)
    assert config.features.bins == 40
    assert config.corpus.normalize == "basic"
    model = build_initial_model(config, PRETRAINED_TOKENIZER)
    torch.testing.assert_close(model.state_dict(), pretrained_model.state_dict(), rtol=0, atol=0)


def test_new_vocabulary_and_head_retain_compatible_weights(tmp_path, pretrained_model):
    config = make_finetune_config(tmp_path, {"model.heads": ["ctc", "rnnt"]})
    model = build_initial_model(config, NEW_TOKENIZER)
    torch.testing.assert_close(model.encoder.state_dict(), pretrained_model.encoder.state_dict(), rtol=0, atol=0)
    for symbol in "<blk>", "E", "W":
        actual_row = model.ctc.weight[NEW_TOKENIZER.symbols.index(symbol)]
        expected_row = pretrained_model.ctc.weight[PRETRAINED_TOKENIZER.symbols.index(symbol)]
        assert torch.equal(actual_row, expected_row)
    new_token_row = model.ctc.weight[NEW_TOKENIZER.symbols.index("Z")]
    assert not (new_token_row == pretrained_model.ctc.weight).any()


def test_frozen_modules_are_not_updated(tmp_path, pretrained_model):
    frozen_modules = ("encoder.front_end", "encoder.stacks.0")
    config = make_finetune_config(tmp_path, {"train.freeze": list(frozen_modules)})
    trainer = Trainer.from_config(config, PRETRAINED_TOKENIZER)
    encoder_out, _ = trainer.model.encoder(torch.randn(2, 60, 40), torch.tensor([60, 50]))
    loss = trainer.model.ctc(encoder_out).square().sum()
    loss.backward()
    trainer.optimizer.step(0, learning_rate=0.01)
    updated_weights = trainer.model.state_dict()
    changed_names = {
        name for name, weight in pretrained_model.state_dict().items() if not torch.equal(weight, updated_weights[name])
    }
    assert {"ctc.weight", "encoder.stacks.1.bypass.scale"} <= changed_names
    assert not any(name.startswith(frozen_modules) for name in changed_names)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"train.freeze": "encoder.frontend"}, 'Did you mean "encoder.front_end"'),
        ({"train.freeze": ["encoder", "ctc"]}, "no trainable parameters"),
        ({"model.encoder": "light"}, "differs from the config's model"),
        ({"features.bins": 80}, "requires the feature settings"),
    ],
)
def test_invalid_finetune_settings_are_rejected(tmp_path, pretrained_model, overrides, expected_message):
    with pytest.raises(UserError, match=expected_message):
        build_initial_model(make_finetune_config(tmp_path, overrides), PRETRAINED_TOKENIZER)
    with pytest.raises(UserError, match="is not a model directory"):
        load_inherited_defaults(tmp_path / "typo")


@given(corpus_hours=st.floats(0, 20_000), on_gpu=st.booleans())
def test_auto_defaults_are_valid_and_give_enough_steps_for_any_corpus_size(corpus_hours, on_gpu):
    config = override_settings(Config(), compute_auto_defaults(Config(), (), corpus_hours, on_gpu))
    assert config.train.epochs >= 30
    step_count = config.train.epochs * corpus_hours * 3600 / config.train.batch_seconds
    if corpus_hours >= 0.5:
        assert step_count > 5000
    assert (config.model.encoder == "zipformer") == (on_gpu and corpus_hours >= 50)


def test_auto_defaults_do_not_override_explicit_settings(tmp_path):
    config_path = tmp_path / "config.yaml"
    config_path.write_text("model: {light: {dim: 32}}")
    config = load_config(config_path, ["train.epochs=30"])
    auto_defaults = compute_auto_defaults(config, set(get_explicit_keys(config)), 1000, on_gpu=True)
    config = override_settings(config, auto_defaults)
    assert config.model.encoder == "light"
    assert config.model.light.dim == 32
    assert config.train.epochs == 30
    assert config.train.batch_seconds == 1000
