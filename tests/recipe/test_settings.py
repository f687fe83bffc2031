"""For each type of model, every setting of the config schema takes effect or is rejected."""

import shutil
import sys
from contextlib import contextmanager, suppress
from typing import Literal, get_args, get_origin

import pytest
from hubs import make_tiny_wav2vec2, make_tiny_whisper
from recipes import run_recipe
from support import REPOSITORY_ROOT, write_librispeech_subset
from test_pretrained_recipes import run_stage_jobs

from khumbu.base.errors import UserError
from khumbu.base.files import read_json
from khumbu.config.applicability import matches_key
from khumbu.config.auto_defaults import exclude_explicit_keys
from khumbu.config.loader import dump_config, flatten_config, iterate_config_fields, load_config, override_settings
from khumbu.config.recipe import Config
from khumbu.config.section import ConfigSection
from khumbu.recipe.auto_settings import resolve_auto_settings, save_auto_settings
from khumbu.recipe.checks.settings import validate_auto_settings, validate_settings
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.plan import Plan
from khumbu.recipe.pretrained import resolve_model_directory
from khumbu.recipe.stage_table import FEATURES, SCORE, TRAIN

DEFAULT_VALUES = flatten_config(Config())
LIGHT_MODEL_SETTINGS = ["model.light.dim=8", "model.light.layers=1"]
SETTINGS_BY_MODEL_TYPE = {
    "light ctc": [*LIGHT_MODEL_SETTINGS, "model.heads=ctc"],
    "light attention": [*LIGHT_MODEL_SETTINGS, "model.heads=attention"],
    "causal light rnnt": [*LIGHT_MODEL_SETTINGS, "model.heads=rnnt", "model.causal=true"],
    "light hmm": [*LIGHT_MODEL_SETTINGS, "model.heads=hmm", "tokens.unit=phone", "tokens.lexicon={models}/lexicon.txt"],
    "zipformer": ["model.preset=zipformer-tiny"],
    "wav2vec2": ["train.init={models}/wav2vec2"],
    "whisper": ["train.init={models}/whisper"],
    "whisper encoder": [
        *LIGHT_MODEL_SETTINGS,
        "train.init={models}/whisper",
        "model.heads=[ctc, rnnt]",
        "model.pretrained.top=true",
    ],
}
ALTERNATIVE_VALUES = {
    "features.device": "auto",
    "features.speeds": [0.9, 1.0],
    "lm.prune": [1],
    "model.attention.alignment_heads": [1],
    "model.attention.language": "de",
    "model.heads": ["rnnt", "ctc"],
    "decode.methods": ["ctc-greedy"],
    "decode.chunk_ms": [320],
    "train.device": "cpu",
    "train.freeze": ["encoder.norm"],
}
IGNORED_READER_MODULES = (
    "pydantic",
    "khumbu.config",
    "khumbu.recipe.checks.settings",
    "khumbu.recipe.checks.requirements",
    "khumbu.recipe.stage_inputs",
    "khumbu.recipe.stage_table",
    "khumbu.recipe.plan",
    "khumbu.recipe.stages.model_readme",
    "khumbu.recipe.provenance",
)
"""Modules that read settings only to validate, hash or report them."""


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory):
    """A directory with the model directories `wav2vec2` and `whisper`, and a lexicon."""
    directory = tmp_path_factory.mktemp("models")
    for name, make_model in ("wav2vec2", make_tiny_wav2vec2), ("whisper", make_tiny_whisper):
        make_model(directory / "hub" / name)
        shutil.copytree(resolve_model_directory(directory / "hub" / name, directory), directory / name)
    (directory / "lexicon.txt").write_text("A a\nB b\nCA c a\n")
    return directory


def start_experiment(work_directory, overrides, config_text=""):
    """Load and validate an experiment as `khumbu recipe start` does, without saving it."""
    config_path = work_directory / "recipe.yaml"
    config_path.write_text(config_text)
    config = load_config(config_path, overrides, work_directory)
    experiment = resolve_auto_settings(Experiment(work_directory, config, work_directory))
    validate_settings(experiment, config_path, overrides)
    return experiment


def list_candidate_values(key, annotation, value):
    if key in ALTERNATIVE_VALUES:
        return [ALTERNATIVE_VALUES[key]]
    if get_origin(annotation) is Literal:
        return list(reversed(get_args(annotation)))
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [2 * value, value / 2, 1]
    if value and isinstance(value, list) and not isinstance(value[0], str):
        return [[*value[:-1], value[-1] + 2]]
    return [0.5, 6, "other"]


def find_alternative_value(config, key, annotation):
    """Return a valid value of `key` other than its current and default values, in the syntax of --set, or None."""
    current_value = flatten_config(config)[key]
    for value in list_candidate_values(key, annotation, current_value):
        with suppress(UserError):
            if flatten_config(override_settings(config, {key: value}))[key] not in (current_value, DEFAULT_VALUES[key]):
                return str(value)
    return None


def is_rejected(work_directory, overrides, auto_settings):
    """Return whether `overrides` fail validation, either at the start of the run or with `auto_settings` applied."""
    try:
        experiment = start_experiment(work_directory, overrides)
        applicable_settings = exclude_explicit_keys(auto_settings, experiment.explicit_keys)
        validate_auto_settings(experiment, override_settings(experiment.config, applicable_settings))
    except UserError:
        return True
    return False


@contextmanager
def record_config_reads(monkeypatch):
    """Yield a set that collects the key of each setting read by code outside `IGNORED_READER_MODULES`."""
    keys_by_field = {}
    for key, section, name in iterate_config_fields():
        for section_class in section.__mro__:
            keys_by_field[section_class, name] = key
    read_keys = set()

    def get_attribute(section, name):
        if key := keys_by_field.get((type(section), name)):
            caller = sys._getframe(1)
            while caller.f_globals["__name__"] in ("khumbu.config.recipe", "khumbu.config.model"):  # A property.
                caller = caller.f_back
            if not caller.f_globals["__name__"].startswith(IGNORED_READER_MODULES):
                read_keys.add(key)
        return object.__getattribute__(section, name)

    with monkeypatch.context() as patch:
        patch.setattr(ConfigSection, "__getattribute__", get_attribute, raising=False)
        yield read_keys


KEYS_READ_OUTSIDE_STAGES_2_TO_8 = (
    # Stages 0 and 1 and the launchers read these for every model type.
    "corpus.* train.gpus train.nodes "
    # decoding.json stores these for `khumbu transcribe`, where any method can be selected.
    "decode.lattice_beam decode.max_states decode.paths decode.hotword_bonus"
)


@pytest.fixture(scope="module")
def prepared_work_directory(tmp_path_factory):
    """A work directory after stage 1."""
    directory = tmp_path_factory.mktemp("prepared")
    for part, utterance_count in ("train", 4), ("dev", 2), ("test", 2):
        write_librispeech_subset(directory / "corpus" / part, ["A B", "B CA"] * (utterance_count // 2), 0.6)
    run_recipe(directory / "work", "--corpus-dir", directory / "corpus", "--stop-stage", 1)
    return directory / "work"


@pytest.mark.slow
@pytest.mark.parametrize("model_type", SETTINGS_BY_MODEL_TYPE)
def test_each_setting_is_rejected_or_read_by_a_stage(
    models_directory, prepared_work_directory, tmp_path, monkeypatch, model_type
):
    """Runs the stages and records which settings they read, independently of the rules in `applicability.py`."""
    work_directory = shutil.copytree(prepared_work_directory, tmp_path / "work")
    overrides = [override.format(models=models_directory) for override in SETTINGS_BY_MODEL_TYPE[model_type]]
    overrides += ["corpus.dev=dev", "train.epochs=1", "decode.beam=2"]
    experiment = start_experiment(work_directory, overrides)
    Plan(experiment).prepare_run(0, 0)
    with record_config_reads(monkeypatch) as read_keys:
        for stage_index in range(FEATURES, SCORE + 1):
            stage_experiment = Experiment.open(experiment.directory)
            plan = Plan(stage_experiment)
            plan.start_stage(stage_index)
            run_stage_jobs(stage_experiment, stage_index)
            plan.finish_stage(stage_index)

    (tmp_path / "fresh").mkdir()
    auto_settings = read_json(experiment.get_marker_path(TRAIN, "chosen"))
    ignored_keys = []
    for key, section, name in iterate_config_fields():
        if key in read_keys or matches_key(key, KEYS_READ_OUTSIDE_STAGES_2_TO_8):
            continue
        value = find_alternative_value(experiment.config, key, section.model_fields[name].annotation)
        if value is not None and not is_rejected(tmp_path / "fresh", [*overrides, f"{key}={value}"], auto_settings):
            ignored_keys.append(key)
    assert not ignored_keys, f"Accepted, but never read: {ignored_keys}"


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("whisper", ["lm.text=a.txt"], "lm.text has no effect without a method that uses it: .* attention-beam-lm"),
        ("whisper", ["lm.arpa=a.arpa"], "lm.arpa has no effect"),
        ("whisper", ["train.lr=1e-5"], "use train.pretrained_lr"),
        ("whisper", ["augment.tempo=0.3"], "augment.tempo has no effect"),
        ("whisper", ["model.attention.language=xx"], "uses the language that the model detects most often"),
        ("whisper", ["model.pretrained.heads=4"], "the weights of train.init have 2"),
        ("wav2vec2", ["features.bins=40"], "the weights of train.init have 80"),
        ("wav2vec2", ["model.light.dim=8"], "without model.pretrained.top"),
        ("wav2vec2", ["train.epochs=0", "train.seed=1"], "train.epochs is 0"),
        ("wav2vec2", ["train.compile=always"], "train.compile has no effect"),
        ("light ctc", ["tokens.lexicon=a.txt"], "--set tokens.lexicon=a.txt: .* without tokens.unit: phone"),
        ("light ctc", ["tokens.unit=char", "tokens.size=50"], "without tokens.unit: bpe"),
        ("light ctc", ["loss.ctc_weight=0.3"], "without a second head"),
        ("light ctc", ["model.zipformer.query_dim=8"], "without model.encoder: zipformer"),
        ("light ctc", ["lm.arpa=a.arpa", "lm.text=a.txt"], "lm.arpa_weight below 1"),
        ("light ctc", ["lm.arpa_weight=0.5"], "without lm.arpa"),
        ("light ctc", ["decode.methods=ctc-greedy", "decode.hotwords=a.txt"], "such as ctc-beam"),
        ("light ctc", ["augment.noise_probability=0.9"], "without corpus.noise"),
        ("light ctc", ["corpus.dev=dev", "corpus.dev_share=0.2"], "remove corpus.dev"),
        ("zipformer", ["train.weight_decay=0.1"], "without train.optimizer: muon"),
    ],
)
def test_inapplicable_setting_is_rejected_with_its_requirement(
    models_directory, tmp_path, model_type, settings, message
):
    overrides = [override.format(models=models_directory) for override in SETTINGS_BY_MODEL_TYPE[model_type]]
    start_experiment(tmp_path, overrides)
    with pytest.raises(UserError, match=message):
        start_experiment(tmp_path, [*overrides, *settings])


def test_lm_text_applies_to_whisper_with_an_lm_method(models_directory, tmp_path):
    overrides = [f"train.init={models_directory}/whisper", "lm.text=a.txt", "decode.methods=attention-beam-lm"]
    assert start_experiment(tmp_path, overrides).config.methods[0].required_resources == ("word",)


def test_override_supersedes_architecture_setting_but_not_lm_text(models_directory, tmp_path, caplog):
    caplog.set_level("INFO", "khumbu")
    start_experiment(tmp_path, ["model.heads=ctc"], "model.joiner_dim: 8")
    assert "recipe.yaml:1: model.joiner_dim does not apply" in caplog.text
    with pytest.raises(UserError, match=r"recipe\.yaml:2: model\.joiner_dim has no effect"):
        start_experiment(tmp_path, [], "model.heads: ctc\nmodel.joiner_dim: 8")
    with pytest.raises(UserError, match=r"lm\.text has no effect"):
        start_experiment(tmp_path, [f"train.init={models_directory}/whisper"], "lm.text: a.txt")


def test_inapplicable_settings_of_saved_configs_and_trained_experiments_are_accepted(tmp_path):
    saved_text = dump_config(override_settings(Config(), {"model.heads": ["ctc"], "model.joiner_dim": 8}))
    assert start_experiment(tmp_path, [], saved_text).config.model.joiner_dim == 8
    (tmp_path / "exp/default/model").mkdir(parents=True)
    (tmp_path / "exp/default/config.yaml").write_text(saved_text)
    assert start_experiment(tmp_path, ["model.heads=ctc", "model.joiner_dim=8"]).is_trained


def test_setting_made_inapplicable_by_auto_settings_is_rejected(tmp_path):
    experiment = start_experiment(tmp_path, ["train.weight_decay=0.1"])
    with pytest.raises(UserError, match=r"for this corpus and device, train\.weight_decay has no effect"):
        save_auto_settings(experiment, {"model.encoder": "zipformer"})


@pytest.mark.parametrize(
    "path",
    [REPOSITORY_ROOT / "conf/recipe.yaml", *REPOSITORY_ROOT.glob("egs/*/conf/*.yaml")],
    ids=lambda path: path.stem,
)
def test_shipped_configs_are_accepted(models_directory, tmp_path, path):
    config = load_config(path, [], tmp_path)
    if config.train.init:
        family = "whisper" if "whisper" in str(config.train.init) else "wav2vec2"
        train_config = config.train.model_copy(update={"init": models_directory / family})
        decode_config = config.decode.model_copy(update={"baselines": ()})
        config = config.model_copy(update={"train": train_config, "decode": decode_config})
    experiment = resolve_auto_settings(Experiment(tmp_path, config, tmp_path))
    validate_settings(experiment, path, [])
    assert experiment.config.name == config.name
