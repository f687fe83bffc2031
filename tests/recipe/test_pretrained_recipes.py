"""Recipes that start from pretrained models, tested with tiny randomly initialized ones."""

import importlib
import itertools
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hubs import make_tiny_wav2vec2, make_tiny_whisper
from recipes import read_results, run_recipe
from support import write_librispeech_subset

import khumbu
from khumbu.base.errors import UserError
from khumbu.base.files import read_json
from khumbu.base.tensor_files import load_tensors
from khumbu.config.loader import load_config, override_settings
from khumbu.corpus.cuts import Cut
from khumbu.models.directory import load_model
from khumbu.recipe.auto_settings import resolve_auto_settings
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.plan import Plan
from khumbu.recipe.stage_table import AVERAGE, DECODE, FEATURES, SCORE, STAGES, TOKENS, TRAIN
from khumbu.recipe.stages import decoding, training, training_data
from khumbu.training.data.batches import Batch
from khumbu.training.trainer import Trainer


def run_stage_jobs(experiment, stage_index):
    """Run the stage's jobs in this process, as shard 1 of 1, and return exit code 0."""
    for job in STAGES[stage_index].jobs:
        module_name, function_name = job.function_path.rsplit(".", 1)
        job_function = getattr(importlib.import_module(f"khumbu.recipe.{module_name}"), function_name)
        job_function(experiment, *[1] * job.argument_count)
    return 0


@pytest.fixture(scope="module")
def fixture_directory(tmp_path_factory):
    """A directory with a corpus, a work directory after stage 1, three Hugging Face models and a config."""
    directory = tmp_path_factory.mktemp("pretrained")
    for part, utterance_count in ("train", 6), ("dev", 2), ("test", 2):
        write_librispeech_subset(directory / "corpus" / part, ["A B", "B CA"] * (utterance_count // 2), 0.6)
    run_recipe(directory / "work", "--corpus-dir", directory / "corpus", "--stop-stage", 1)
    make_tiny_wav2vec2(directory / "wav2vec2")
    make_tiny_wav2vec2(directory / "hubert", "Hubert", "Model")
    make_tiny_whisper(directory / "whisper")
    (directory / "recipe.yaml").write_text("corpus.dev: dev\ndecode.beam: 2\nmodel.attention.language: null\n")
    return directory


def run_experiment(work_directory, fixture_directory, settings, last_stage=SCORE):
    """Run stages 2 to `last_stage` in this process, and return the experiment with its saved config."""
    if not work_directory.exists():
        shutil.copytree(fixture_directory / "work", work_directory)
    config = load_config(fixture_directory / "recipe.yaml", settings, work_directory)
    experiment = resolve_auto_settings(Experiment(work_directory, config, fixture_directory))
    Plan(experiment).prepare_run(0, 0)
    for stage_index in range(FEATURES, last_stage + 1):
        experiment = Experiment.open(experiment.directory)
        Plan(experiment).run_stage(stage_index, partial(run_stage_jobs, experiment, stage_index))
    return Experiment.open(experiment.directory)


def make_trainer(experiment):
    return Trainer.from_config(experiment.config, load_model(experiment.config.train.init).tokenizer)


def load_training_batch(experiment, trainer, example_count):
    index, _ = training_data._load_trainable_examples(experiment, trainer, "train")
    examples = index.read_examples(range(example_count))
    return Batch.from_examples(examples, [example.features.load() for example in examples])


def test_whisper_is_fully_fine_tuned_and_scored_with_its_baseline(fixture_directory, tmp_path):
    base_model = shutil.copytree(fixture_directory / "whisper", tmp_path / "base")
    settings = [f"train.init={base_model}", f"decode.baselines={base_model}"]
    settings += ["train.epochs=2", "train.pretrained_lr=0.01"]
    experiment = run_experiment(tmp_path / "work", fixture_directory, settings)
    assert experiment.config.model.attention.language in ("en", "de")
    rows = read_results(tmp_path / "work")
    test_methods = [method for split_name, method in rows if split_name == "test"]
    assert test_methods == ["attention-greedy", "attention-beam", "attention-beam@base"]
    assert {row["normalize"] for row in rows.values()} == {"basic"}
    first_epoch, second_epoch = read_json(experiment.directory / "log/training.json")["epochs"]
    assert second_epoch["loss"] < first_epoch["loss"]
    model_directory = shutil.move(experiment.directory / "model", tmp_path / "standalone")
    shutil.rmtree(base_model)
    shutil.rmtree(tmp_path / "work")
    recognizer = khumbu.load(model_directory)
    assert recognizer.loaded_model.model.encoder.compute_output_length(16000) == 50  # Padding to 30 s would give 1,500.
    assert recognizer.transcribe(np.ones(8000) / 9, vad=False).language == experiment.config.model.attention.language


@pytest.mark.parametrize(("model_name", "heads"), [("whisper", "[ctc, rnnt]"), ("hubert", "[ctc, attention]")])
def test_new_heads_train_a_light_encoder_on_frozen_layers(fixture_directory, tmp_path, model_name, heads):
    settings = [f"train.init={fixture_directory / model_name}", f"model.heads={heads}"]
    settings += ["model.light.dim=8", "train.epochs=1", "decode.methods=ctc-greedy"]
    experiment = run_experiment(tmp_path / "work", fixture_directory, settings, last_stage=AVERAGE)
    initial_state = load_model(experiment.config.train.init).model.state_dict()
    trained_model = load_model(experiment.get_output_directory(AVERAGE))
    final_state = trained_model.model.state_dict()
    assert all(torch.equal(value, final_state[key]) for key, value in initial_state.items() if "encoder.layers" in key)
    checkpoint_state = load_tensors(experiment.get_output_directory(TRAIN) / "epoch-1.safetensors", "model/")[0]
    assert any("top" in key for key in checkpoint_state)
    assert not any("front_end" in key or "encoder.layers" in key for key in checkpoint_state)
    assert len(trained_model.tokenizer) < 20


def test_frozen_layer_cache_preserves_loss_and_resumes(fixture_directory, tmp_path):
    settings = [f"train.init={fixture_directory / 'wav2vec2'}", "train.frozen_layers=1"]
    settings += ["train.precision=fp32", "train.epochs=1", "features.speeds=[0.9, 1]"]
    experiment = run_experiment(tmp_path / "work", fixture_directory, settings, last_stage=TOKENS)
    trainer = make_trainer(experiment)
    losses = []
    for use_cache in True, False, True:
        trainer.config = override_settings(trainer.config, {"train.cache": use_cache})
        batch = load_training_batch(experiment, trainer, 12)
        losses.append(trainer.objective.compute_losses(trainer.model.eval(), batch)[0]["ctc"].per_utterance)
        assert batch.features.ndim == (3 if use_cache else 2)
        assert batch.audio_seconds == pytest.approx(6 * (0.6 + 0.6 / 0.9), rel=0.05)
        # Simulates a process that was killed before it wrote the cache's table.
        for table_path in experiment.work_directory.glob("data/cache/*/0.npy"):
            table_path.unlink()
    cached_loss, uncached_loss, resumed_loss = losses
    torch.testing.assert_close(cached_loss, uncached_loss, rtol=2e-3, atol=0)
    assert torch.equal(cached_loss, resumed_loss)


def test_pretrained_weights_use_pretrained_learning_rate(fixture_directory, tmp_path):
    settings = [f"train.init={fixture_directory / 'wav2vec2'}", "model.heads=[ctc, rnnt]", "train.frozen_layers=1"]
    settings += ["train.pretrained_lr=1e-5", "train.lr=0.01"]
    experiment = run_experiment(tmp_path / "work", fixture_directory, settings, last_stage=TOKENS)
    trainer = make_trainer(experiment)
    batch = load_training_batch(experiment, trainer, 6)
    initial_state = {name: value.clone() for name, value in trainer.model.state_dict().items()}
    trainer.train_step([batch], 0, 0.01, 1)
    final_state = trainer.model.state_dict()
    max_updates = {name: float((value - initial_state[name]).abs().max()) for name, value in final_state.items()}
    assert max_updates["encoder.layers.0.feed.expand.weight"] == 0
    assert max_updates["encoder.layers.1.feed.expand.weight"] == pytest.approx(1e-5, rel=0.05)
    assert max_updates["transducer.output.bias"] == pytest.approx(0.01, rel=0.05)


def test_zero_epochs_scores_initial_model(fixture_directory, tmp_path):
    settings = [f"train.init={fixture_directory / 'wav2vec2'}", "train.epochs=0", "decode.methods=ctc-greedy"]
    experiment = run_experiment(tmp_path / "work", fixture_directory, settings)
    audio_paths = sorted(fixture_directory.glob("corpus/test/*/*/*.flac"))
    expected = khumbu.load(fixture_directory / "wav2vec2").transcribe(audio_paths, method="ctc-greedy")
    lines = (experiment.get_output_directory(DECODE) / "test/ctc-greedy/text").read_text().splitlines()
    assert [line.partition(" ")[2] for line in lines] == list(map(str, expected))
    with pytest.raises(UserError, match="lacks the rnnt head"):
        run_experiment(tmp_path / "work", fixture_directory, [*settings, "name=other", "model.heads=[ctc, rnnt]"])


def test_whisper_trains_with_most_frequently_detected_language(fixture_directory, tmp_path, monkeypatch, caplog):
    detections = itertools.cycle(["de", "en"])  # No language has a majority.
    monkeypatch.setattr(training, "detect_languages", lambda *_: [next(detections)])
    caplog.set_level("INFO", "khumbu")
    settings = [f"train.init={fixture_directory / 'whisper'}", "train.epochs=1"]
    experiment = run_experiment(tmp_path / "work", fixture_directory, settings, last_stage=TRAIN)
    assert experiment.is_trained
    assert experiment.config.model.attention.language == "de"
    assert 'language token "de", detected in 3 of 6 sampled utterances' in caplog.text


def test_cut_longer_than_whisper_window_is_decoded_in_segments(fixture_directory, tmp_path):
    settings = [f"train.init={fixture_directory / 'whisper'}", "train.epochs=0"]
    experiment = run_experiment(tmp_path / "work", fixture_directory, settings, last_stage=AVERAGE)
    write_librispeech_subset(tmp_path / "long", ["A"], 31)
    cut = Cut.from_file("long", next(tmp_path.glob("long/*/*/*.flac")), (496000, 16000, 1), "A", None)
    results = decoding._ShardDecoder(experiment).decode_cuts(lambda: [cut])
    assert results["texts"]["attention-beam"] == {"long": ""}  # The audio is noise.


def test_new_accepts_hugging_face_model(fixture_directory, tmp_path, cli):
    model_path = fixture_directory / "wav2vec2"
    rows = (f"{audio_path},a b\n" for audio_path in fixture_directory.glob("corpus/*/*/*/*.flac"))
    (tmp_path / "list.csv").write_text("audio,text\n" + "".join(rows))
    result = cli("new", tmp_path / "recipe", "--from", tmp_path / "list.csv", "--init", model_path)
    assert result.exit_code == 0, result.output
    config = load_config(tmp_path / "recipe/conf/recipe.yaml")
    assert config.train.init == model_path
    assert config.decode.baselines == (model_path,)
    assert config.corpus.normalize == "upper"


def test_hub_name_is_not_resolved_as_relative_path(tmp_path):
    (tmp_path / "local").mkdir()
    (tmp_path / "a.yaml").write_text("train.init: openai/whisper-base\ndecode.baselines: local/model")
    config = load_config(tmp_path / "a.yaml")
    assert config.train.init == Path("openai/whisper-base")
    assert config.decode.baselines == (tmp_path / "local/model",)
