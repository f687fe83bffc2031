"""Changing a setting or an input file reruns exactly the stages that depend on it."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
from corpora import write_clips
from recipes import TINY_MODEL_SETTINGS, run_recipe
from support import write_noise

import khumbu
from khumbu.base.errors import UserError
from khumbu.config.loader import flatten_config, override_settings
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.plan import Plan

SETTINGS = [
    *TINY_MODEL_SETTINGS,
    "decode.methods=ctc-beam-lm",
    "lm.text=text.txt",
    "decode.hotwords=hotwords.txt",
    "model.heads=ctc",
]
STALE_STAGES_BY_PREFIX = {
    # The longest matching key prefix applies. If training (5) is stale, the run stops instead of retraining.
    "corpus.": {0, 1}, "corpus.train": {0, 1, 5}, "corpus.dev": {0, 1, 5}, "corpus.noise": {0, 1, 5},
    "corpus.extras": {0}, "corpus.dev_share": {1, 5}, "corpus.test_share": {1, 5}, "corpus.normalize": {1, 4, 5},
    "corpus.synthetic": {8},
    "features.": {2, 5}, "features.extractor": set(), "features.device": set(),
    "tokens.": {3, 5}, "tokens.lexicon": {3},
    "lm.": {4}, "lm.memory_gb": set(), "lm.token_order": set(), "lm.neural": set(), "lm.graph_max_ngrams": set(),
    "model.": {5}, "augment.": {5}, "loss.": {5}, "loss.engine": set(), "loss.ctc_topology": {4, 5},
    "train.": {5}, "train.init": {3, 5}, "train.device": set(), "train.gpus": set(), "train.nodes": set(),
    "train.precision": set(), "train.checkpoint_minutes": set(), "train.keep_epochs": set(), "train.cache": set(),
    "train.compile": set(), "decode.": {7}, "score.": {7, 8, 9}, "score.report_audio": {8},
}  # fmt: skip
ALTERNATIVE_VALUES = {
    "corpus.normalize": "upper", "features.extractor": "lhotse", "features.device": "auto", "tokens.unit": "char",
    "tokens.inherit": "never", "model.encoder": "zipformer", "model.heads": ["ctc", "rnnt"], "loss.engine": "builtin",
    "loss.rnnt_topology": "regular", "loss.ctc_topology": "modified", "train.optimizer": "muon", "train.device": "cpu",
    "train.precision": "fp32", "score.unit": "char", "score.normalize": "basic", "decode.methods": ["ctc-greedy"],
    "model.attention.heads": 2, "model.zipformer.kernels": [3] * 6, "lm.prune": [1], "corpus.test_share": 0.2,
    "train.compile": "never", "train.total_batch_seconds": 120,
}  # fmt: skip
FIXED_KEYS = ("name", "decode.chunk_ms", "corpus.test")
"""Changing `name` selects another experiment. This model and corpus allow only one value of the other keys."""


def run_all_stages(base_directory, *options, expect_failure=False):
    recipe = base_directory / "recipe"
    return run_recipe(
        recipe, "--stop-stage", 9, *options, recipe=recipe, settings=SETTINGS, expect_failure=expect_failure
    )


@pytest.fixture(scope="module")
def completed_run(tmp_path_factory):
    """A directory with a corpus and a completed recipe. Its sibling `backup` is a copy."""
    base_directory = tmp_path_factory.mktemp("staleness") / "base"
    table = write_clips(base_directory, 18)
    rows = table.read_text().splitlines()
    split_column = ["split", *["train"] * 12, *["dev"] * 3, *["test"] * 3]
    table.write_text("".join(f"{row},{split}\n" for row, split in zip(rows, split_column, strict=True)))
    for file_name in "text.txt", "hotwords.txt":
        (base_directory / file_name).write_text("a cat\n")
    khumbu.new_recipe(base_directory / "recipe", table)
    run_all_stages(base_directory)
    shutil.copytree(base_directory, base_directory.with_name("backup"))
    return base_directory


@pytest.fixture
def base_directory(completed_run):
    """`completed_run` restored from its backup. The path is the same, because manifests contain absolute paths."""
    shutil.rmtree(completed_run)
    return shutil.copytree(completed_run.with_name("backup"), completed_run)


def list_candidate_values(key, value, base_directory):
    if key in ALTERNATIVE_VALUES:
        return [ALTERNATIVE_VALUES[key]]
    if isinstance(value, list) and value and not isinstance(value[0], str):
        return [[*value[:-1], value[-1] + 1]]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value + 2, value / 2, 0.5]
    relative_path = "recipe/exp/default/model" if key.endswith(("init", "baselines")) else "clips.csv"
    return [base_directory / relative_path, "other", 2]


def change_setting(config, key, value, base_directory):
    """Return `config` with `key` set to the first valid candidate that differs from `value`."""
    if key == "corpus.source":
        return override_settings(config, {key: base_directory})
    for candidate in list_candidate_values(key, value, base_directory):
        if candidate != value:
            with suppress(UserError):
                return override_settings(config, {key: candidate})
    pytest.fail(f"{key} has no valid alternative value")


def test_each_setting_makes_only_dependent_stages_stale(base_directory):
    experiment = Experiment.open(base_directory / "recipe/exp/default")
    for key, value in flatten_config(experiment.config).items():
        if key in FIXED_KEYS:
            continue
        plan = Plan(replace(experiment, config=change_setting(experiment.config, key, value, base_directory)))
        stale_stages = {stage_index for stage_index in range(10) if plan.why_stale(stage_index)}
        longest_prefix = max(filter(key.startswith, STALE_STAGES_BY_PREFIX), key=len)
        assert stale_stages == STALE_STAGES_BY_PREFIX[longest_prefix], key


def replace_in_file(path, old_text, new_text):
    assert old_text in path.read_text()
    path.write_text(path.read_text().replace(old_text, new_text))


class InputChange(NamedTuple):
    relative_path: str
    modify_path: Callable[[Path], object]
    expected_stages: list[int]


INPUT_CHANGES = {
    "test speaker": InputChange("clips.csv", lambda path: replace_in_file(path, "s1,test", "s9,test"), [1, 2, 8]),
    "test transcript": InputChange(
        "clips.csv", lambda path: replace_in_file(path, "17.wav,end?", "17.wav,cat"), [1, 2, 4, 7, 8, 9]
    ),
    "test recording": InputChange("audio/17.wav", lambda path: write_noise(path, 2, seed=99), [1, 2, 7, 8, 9]),
    "dev transcript": InputChange(
        "clips.csv", lambda path: replace_in_file(path, "14.wav,The", "14.wav,cat"), [1, 2, 4, 6, 7, 8]
    ),
    "LM text": InputChange("text.txt", lambda path: replace_in_file(path, "cat", "dog"), [4, 7, 8]),
    "hotwords": InputChange("hotwords.txt", lambda path: replace_in_file(path, "cat", "dog"), [7]),
    "modification time only": InputChange("text.txt", Path.touch, []),
    "deleted model LM": InputChange("recipe/exp/default/model/lm", shutil.rmtree, [7]),
    "deleted report": InputChange("recipe/exp/default/report.html", Path.unlink, [8]),
}


@pytest.mark.slow
@pytest.mark.parametrize("change_name", INPUT_CHANGES)
def test_changed_file_reruns_only_dependent_stages(base_directory, change_name):
    shutil.rmtree(base_directory / "recipe/exp/default/checkpoints")
    change = INPUT_CHANGES[change_name]
    change.modify_path(base_directory / change.relative_path)
    stages, _ = run_all_stages(base_directory)
    # Stage 8 also reruns if the new hotwords change a hypothesis.
    assert stages == change.expected_stages or (change_name == "hotwords" and stages == [7, 8])


@pytest.mark.slow
def test_changed_training_data_stops_run_before_training(base_directory):
    write_noise(base_directory / "audio/0.wav", seed=99)
    stages, output = run_all_stages(base_directory, expect_failure=True)
    assert stages == [1, 2]
    assert "the training data changed" in output


@pytest.mark.slow
def test_user_files_in_output_directory_are_preserved(base_directory):
    lang_directory = base_directory / "recipe/data/lang"
    user_file = lang_directory / "user/notes.txt"
    user_file.parent.mkdir()
    user_file.write_text("keep")
    user_symlink = lang_directory / "link"
    user_symlink.symlink_to(base_directory / "audio")
    for _ in range(2):
        (lang_directory / "words.txt").unlink()
        assert run_all_stages(base_directory)[0] == [3]
    assert user_file.read_text() == "keep"
    assert user_symlink.readlink() == base_directory / "audio"
    options = ["--set", "lm.arpa=recipe/data/lm/word.arpa", "--set", "lm.arpa_weight=0.5"]
    _, output = run_all_stages(base_directory, *options, expect_failure=True)
    assert "is in a directory that stage 4 replaces" in output


def test_untracked_output_directory_is_not_replaced(tmp_path):
    untracked_file = tmp_path / "work/data/fbank/feats.lca"
    untracked_file.parent.mkdir(parents=True)
    untracked_file.write_text("keep")
    stages, output = run_recipe(tmp_path / "work", expect_failure=True)
    assert stages == []
    assert "data/fbank: contains files that no run" in output
    assert untracked_file.read_text() == "keep"
