"""Signal handling, multi-rank training and fine-tuning through run.sh."""

import os
import random
import shutil
import signal
import time

import pytest
import yaml
from recipes import TINY_MODEL_SETTINGS, run_recipe, start_recipe

from khumbu.base.tensor_files import load_tensors
from khumbu.corpus.datasets.synthetic import synthesize_corpus
from khumbu.training.checkpoints import CheckpointManager, read_training_state

pytestmark = pytest.mark.slow
SETTINGS = [*TINY_MODEL_SETTINGS, "train.epochs=12", "train.batch_seconds=4", "train.checkpoint_minutes=0.001"]
STOP_AFTER_TRAINING = ("--stop-stage", 5)


@pytest.fixture(scope="module")
def prepared_work_directory(tmp_path_factory):
    """A work directory after stage 4."""
    directory = tmp_path_factory.mktemp("prepared")
    synthesize_corpus(directory / "corpus", {"train": 52, "dev": 6, "test": 8})
    run_recipe(directory / "work", "--corpus-dir", directory / "corpus", "--stop-stage", 4, settings=SETTINGS)
    return directory / "work"


@pytest.fixture
def work_directory(prepared_work_directory, tmp_path):
    return shutil.copytree(prepared_work_directory, tmp_path / "work")


def list_checkpoint_names(work_directory):
    return {path.name for path in work_directory.glob("exp/default/checkpoints/epoch-*")}


def start_and_wait_for_checkpoint(work_directory, settings=SETTINGS):
    existing_names = list_checkpoint_names(work_directory)
    process = start_recipe(work_directory, *STOP_AFTER_TRAINING, settings=settings)
    while list_checkpoint_names(work_directory) <= existing_names:
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.005)
    return process


def find_latest_checkpoint(work_directory, experiment_name="default"):
    return CheckpointManager(work_directory / "exp" / experiment_name / "checkpoints", 1).find_latest_checkpoint()


def test_training_is_bit_identical_after_ten_random_kills(work_directory):
    rng = random.Random(0)
    for _ in range(10):
        process = start_and_wait_for_checkpoint(work_directory)
        time.sleep(rng.uniform(0, 0.3))
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        assert process.returncode == -signal.SIGKILL
    assert "Resuming from" in run_recipe(work_directory, *STOP_AFTER_TRAINING, settings=SETTINGS)[1]
    run_recipe(work_directory, *STOP_AFTER_TRAINING, "--name", "uninterrupted", settings=SETTINGS)
    actual = load_tensors(find_latest_checkpoint(work_directory))[0]
    expected = load_tensors(find_latest_checkpoint(work_directory, "uninterrupted"))[0]
    assert [name for name in expected if actual[name].numpy().tobytes() != expected[name].numpy().tobytes()] == []


@pytest.mark.parametrize(
    ("send_signal", "signal_number", "world_size"),
    [(os.killpg, signal.SIGINT, 1), (os.kill, signal.SIGTERM, 1), (os.killpg, signal.SIGTERM, 2)],
)
def test_signal_saves_checkpoint_before_run_sh_exits(work_directory, send_signal, signal_number, world_size):
    settings = [*SETTINGS, "train.checkpoint_minutes=10", f"train.gpus={world_size}"]
    process = start_and_wait_for_checkpoint(work_directory, settings)
    send_signal(process.pid, signal_number)
    process.wait(60)
    checkpoint_path = find_latest_checkpoint(work_directory)
    output = process.communicate()[0]
    assert process.returncode == 128 + signal_number
    assert "Traceback" not in output
    assert f"saved as {checkpoint_path.name}" in output
    training_state = read_training_state(checkpoint_path)
    assert training_state.batch > 0
    assert (training_state.seen > training_state.step) == (world_size == 2)
    if world_size == 2:  # Training resumes with a different world size.
        _, output = run_recipe(work_directory, *STOP_AFTER_TRAINING, settings=SETTINGS)
        assert f"Resuming from {checkpoint_path.name}" in output


def test_auto_settings_persist_and_are_inherited_by_fine_tuning(work_directory):
    fine_tuning_settings = ["train.epochs=2", "decode.methods=ctc-greedy"]
    settings = ["model.light.layers=1", *fine_tuning_settings]
    assert "model.light.patch_channels=32, " in run_recipe(work_directory, "--stop-stage", 6, settings=settings)[1]
    assert run_recipe(work_directory, "--stop-stage", 6, settings=settings)[0] == []
    _, output = run_recipe(work_directory, settings=[*settings, "model.light.patch_channels=0"], expect_failure=True)
    assert "from 32 to 0" in output

    config_path = work_directory / "tune.yaml"
    config_path.write_text("corpus: {dev: dev}\ntrain: {init: exp/default/model, freeze: encoder.embed}")
    _, output = run_recipe(work_directory, "--config", config_path, "--name", "tuned", settings=fine_tuning_settings)
    assert "Randomly initialized: nothing." in output
    base_config = yaml.safe_load((work_directory / "exp/default/config.yaml").read_text())
    tuned_config = yaml.safe_load((work_directory / "exp/tuned/config.yaml").read_text())
    assert base_config["model"] == tuned_config["model"]
    assert tuned_config["train"]["lr"] < base_config["train"]["lr"]
    options = ["--config", config_path, "--name", "vocabulary", *STOP_AFTER_TRAINING]
    _, output = run_recipe(work_directory, *options, settings=[*fine_tuning_settings, "tokens.size=60"])
    assert " tokens." in output.partition("Randomly initialized: ")[2].splitlines()[0]


def test_error_on_multiple_ranks_is_printed_once(work_directory):
    settings = [*SETTINGS, "train.gpus=2", "train.freeze=nothing"]
    _, output = run_recipe(work_directory, settings=settings, expect_failure=True)
    assert output.count('train.freeze names "nothing"') == 1
