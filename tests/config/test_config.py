"""Tests for config loading, validation errors and the generated settings table."""

from pathlib import Path

import pytest
from support import REPOSITORY_ROOT

from khumbu.base.errors import UserError
from khumbu.config.loader import dump_config, load_config
from khumbu.config.reference import format_settings_table


@pytest.mark.parametrize(
    "path",
    [REPOSITORY_ROOT / "conf/recipe.yaml", *REPOSITORY_ROOT.glob("egs/*/conf/*.yaml")],
    ids=lambda path: path.stem,
)
def test_bundled_configs_round_trip_through_yaml(tmp_path, path):
    config = load_config(path, ["name=007", "corpus.dir=no: [way"])
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "saved.yaml") == config
    assert config.name == "007"


def test_load_config_applies_precedence_and_resolves_paths(tmp_path):
    (tmp_path / "base.yaml").write_text("train: {epochs: 3, seed: 4}\nlm: {arpa: lm/a.arpa}\nmodel: {joiner_dim: 8}")
    (tmp_path / "sub").mkdir()
    text = "\ufeffbase: ../base.yaml\r\ntrain.epochs: 5\r\nlm:\r\n  text: ['{corpus}/a', '{work}/b']\r\nloss:\r\n"
    (tmp_path / "sub/c.yaml").write_bytes(text.encode())
    overrides = ["model.predictor_dim=64", "model.preset=zipformer-s", "train.lr=1e-3", "decode.hotwords=a b.txt"]
    config = load_config(tmp_path / "sub/c.yaml", overrides, tmp_path / "w", Path("/corpus"))
    assert (config.train.epochs, config.train.seed, config.train.lr) == (5, 4, 0.001)
    assert (config.model.encoder, config.model.predictor_dim, config.model.joiner_dim) == ("zipformer", 64, 512)
    assert (config.lm.arpa, config.lm.text) == (tmp_path / "lm/a.arpa", (Path("/corpus/a"), tmp_path / "w/b"))
    assert config.decode.hotwords == Path.cwd() / "a b.txt"


@pytest.mark.parametrize(
    ("text", "overrides", "expected_message"),
    [
        ("train:\n  seed: 1\n  epoch: 3", [], 'c.yaml:3: unknown setting "train.epoch". Did you mean "train.epochs"'),
        ("", ["trian.lr=1"], '--set trian.lr=1: unknown setting "trian.lr". Did you mean "train.lr"'),
        ("\ntrain: {epochs: many}", [], "c.yaml:2: train.epochs cannot be 'many'"),
        ("train: {seed: 1}\ntrain: {seed: 2}", [], "c.yaml:2: train.seed is already set at .*c.yaml:1"),
        ("train: 3", [], "c.yaml:1: train is a section"),
        ("train:\n\tseed: 1", [], "c.yaml:2: is not valid YAML"),
        ("base: c.yaml", [], "inherits from itself"),
        ("", ["train.epochs"], "expected KEY=VALUE"),
        ("", ["name=../up"], "name cannot be"),
        ("", ["model.preset=zipformer"], "unknown preset"),
        ("", ["decode.methods=[ctc-beam-lodr]"], 'Unknown decoding method "ctc-beam-lodr"'),
        ("model: {heads: ctc}", ["decode.methods=rnnt-beam"], "model.heads lacks rnnt"),
        ("tokens: {unit: phone}", [], "needs tokens.lexicon"),
        ("corpus: {dev: test}", [], 'part "test" is listed twice'),
        ("model: {zipformer: {layers: [1, 2]}}", [], "layers has 2 entries"),
    ],
)
def test_invalid_config_raises_descriptive_error(tmp_path, text, overrides, expected_message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=expected_message):
        load_config(tmp_path / "c.yaml", overrides)


def test_documented_settings_table_is_up_to_date():
    documentation = (REPOSITORY_ROOT / "docs/config.md").read_text()
    assert documentation.endswith(format_settings_table()), (
        "Replace the table with the output of `python -m khumbu.config.reference`."
    )
