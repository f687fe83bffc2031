"""Stage 5: selecting the automatic settings, and training the model."""

import logging
import math
from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from khumbu.base.devices import select_device
from khumbu.base.errors import DeadlineReached
from khumbu.base.files import write_json
from khumbu.base.hashing import compute_file_hash
from khumbu.config.auto_defaults import compute_auto_defaults
from khumbu.config.loader import override_settings
from khumbu.config.recipe import Config
from khumbu.features.waveform import PRETRAINED_SAMPLE_RATE
from khumbu.jobs.task import get_deadline, write_pause_marker
from khumbu.models.directory import WEIGHTS_FILENAME, load_model
from khumbu.recipe.auto_settings import save_auto_settings
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.provenance import get_cpu_name
from khumbu.recipe.stage_table import TOKENS, TRAIN
from khumbu.recipe.stages.training_data import build_dev_set, build_training_set, load_indexed_examples
from khumbu.search.attention import build_cross_attention_cache, detect_languages
from khumbu.text.tokenizer import DecoderPrompt, Tokenizer
from khumbu.text.tokenizer_loader import load_tokenizer
from khumbu.training.acceleration import get_typical_batch, should_compile, try_compile_encoder
from khumbu.training.batch_size_finder import find_max_batch_seconds
from khumbu.training.checkpoints import CheckpointManager
from khumbu.training.data.batches import TrainingSet
from khumbu.training.data.examples import ExampleIndex
from khumbu.training.distributed.context import DistributedContext, init_distributed
from khumbu.training.gmm import bootstrap_gmm
from khumbu.training.loop import run_training_loop
from khumbu.training.trainer import Trainer

log = logging.getLogger(__name__)

_MAX_LANGUAGE_DETECTION_UTTERANCES = 9


def _detect_language_setting(config: Config, tokenizer: Tokenizer, examples: ExampleIndex) -> dict[str, str]:
    """Return `model.attention.language` as the language that Whisper detects most often in a sample of `examples`.

    The result is empty if that key is already set, or if `train.init` is not a multilingual model.
    """
    tokenizer.validate_prompt(DecoderPrompt(config.model.attention.language))
    if not tokenizer.language_ids or config.model.attention.language or not config.train.init:
        return {}
    model = load_model(config.train.init).model.to(select_device(config.train.device))
    decoder = model.attention
    assert decoder is not None
    stride = math.ceil(len(examples) / _MAX_LANGUAGE_DETECTION_UTTERANCES)
    max_sample_count = round(model.encoder.max_seconds * PRETRAINED_SAMPLE_RATE)
    language_counts = Counter[str]()
    with torch.no_grad():
        for example in examples.read_examples(range(0, len(examples), stride)):
            samples = torch.from_numpy(example.features.load()[:max_sample_count])
            encoder_output = model.encode([samples])[0]
            if len(encoder_output):
                languages = detect_languages(decoder, tokenizer, build_cross_attention_cache(decoder, [encoder_output]))
                language_counts.update(languages)
    language = language_counts.most_common(1)[0][0] if language_counts else next(iter(tokenizer.language_ids))
    log.info(
        'Training with the language token "%s", detected in %d of %d sampled utterances. If Whisper lacks the '
        "corpus's language, this token is its substitute. model.attention.language selects another.",
        language,
        language_counts[language],
        language_counts.total(),
    )
    return {"model.attention.language": language}


def _prepare_training(experiment: Experiment, distributed: DistributedContext) -> tuple[Trainer, TrainingSet, float]:
    """Select the automatic settings, and test them against the device's memory.

    Returns the trainer, the training set, and the seconds of audio in the largest batch that fits in memory.
    """
    config = experiment.config
    explicit_keys = experiment.explicit_keys
    tokenizer = load_tokenizer(experiment.get_output_directory(TOKENS))
    examples = load_indexed_examples(experiment, "train", tokenizer, distributed)
    needs_auto_settings = explicit_keys is not None and not distributed.run_on_rank_zero(lambda: experiment.is_trained)
    uses_gpu = select_device(config.train.device).type == "cuda"
    auto_settings: dict[str, Any] = {}
    if needs_auto_settings:
        unperturbed_hours = examples.total_hours / len(config.features.speeds)
        auto_settings = compute_auto_defaults(config, explicit_keys or (), unperturbed_hours, uses_gpu)
    auto_settings |= distributed.run_on_rank_zero(lambda: _detect_language_setting(config, tokenizer, examples))
    trainer = Trainer.from_config(override_settings(config, auto_settings), tokenizer, distributed)
    training_set = build_training_set(experiment, trainer)
    if trainer.model.hmm is not None:
        log.info("Training a monophone GMM for the first alignments.")
        gmm = bootstrap_gmm(training_set.examples, trainer.model.encoder)
        trainer.objective = replace(trainer.objective, gmm=gmm)
    if should_compile(trainer):
        try_compile_encoder(trainer, get_typical_batch(training_set))
    max_batch_seconds = find_max_batch_seconds(trainer, training_set)
    if max_batch_seconds < training_set.batch_seconds:
        if "train.batch_seconds" in auto_settings:
            auto_settings["train.batch_seconds"] = max_batch_seconds
            trainer.config = override_settings(config, auto_settings)
            training_set = replace(training_set, batch_seconds=max_batch_seconds)
        else:
            log.warning(
                "Only %.0f s of audio fit in memory at once, so each batch uses gradient accumulation.",
                max_batch_seconds,
            )
    trainer.reset_graphs()
    if needs_auto_settings:
        distributed.run_on_rank_zero(lambda: save_auto_settings(experiment, auto_settings))
    return trainer, training_set, max_batch_seconds


def _describe_training_setup(trainer: Trainer, world_size: int) -> dict[str, Any]:
    """Return the entries of log/training.json that are known before training starts."""
    model = trainer.model
    if model.device.type == "cuda":
        device_name = torch.cuda.get_device_name(model.device)
    else:
        device_name = f"{torch.get_num_threads()} CPU threads"
    return {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "engine": trainer.objective.loss_engine.name,
        "precision": "bf16" if trainer.use_bf16 else "fp32",
        "compiled": trainer.compiled_encoder is not None,
        "device": device_name if world_size == 1 else f"{world_size} ranks of {device_name}",
        "processor": get_cpu_name(),
        "torch": str(torch.__version__),
    }


def train_model(experiment: Experiment) -> None:
    """Train the model or resume from the newest checkpoint, and write log/training.json. Every rank calls this.

    With `train.epochs` 0 and `train.init`, nothing is trained. At the scheduler's deadline, a pause marker is written.
    """
    train_config = experiment.config.train
    if not train_config.epochs and train_config.init:
        log.info("train.epochs is 0, so %s is used without training.", train_config.init)
        weights_hash = compute_file_hash(train_config.init / WEIGHTS_FILENAME)
        experiment.write_output_hashes(TRAIN, {"the checkpoints": weights_hash})
        return
    with init_distributed(train_config.device) as distributed:
        if not distributed.is_rank_zero:
            logging.getLogger("khumbu").setLevel(logging.ERROR)
        trainer, training_set, max_batch_seconds = _prepare_training(experiment, distributed)
        setup = _describe_training_setup(trainer, distributed.world_size)
        log.info("{parameters:,} parameters, {engine} loss engine, {precision} on {device}".format(**setup))
        dev_set = build_dev_set(experiment, trainer, max_batch_seconds)
        try:
            final_state = run_training_loop(trainer, training_set, dev_set, experiment.directory, get_deadline())
        except DeadlineReached:  # Returning normally lets torchrun and srun shut down cleanly.
            distributed.run_on_rank_zero(write_pause_marker)
            return
        if distributed.is_rank_zero:
            summary = {**setup, "seconds": final_state.seconds, "epochs": final_state.history}
            write_json(experiment.directory / "log/training.json", summary)
            checkpoints = CheckpointManager(experiment.get_output_directory(TRAIN), trainer.config.train.keep_epochs)
            newest_checkpoint_path = checkpoints.list_epoch_checkpoints()[0]
            experiment.write_output_hashes(TRAIN, {"the checkpoints": compute_file_hash(newest_checkpoint_path)})
