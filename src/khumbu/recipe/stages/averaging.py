"""Stage 6: averaging checkpoints into a model directory."""

import logging

from khumbu.base.errors import UserError
from khumbu.base.hashing import compute_file_hash
from khumbu.config.model import METADATA_FILE_NAME, ModelMetadata
from khumbu.models.directory import WEIGHTS_FILENAME, load_model, save_model
from khumbu.models.model import Model
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.stage_table import AVERAGE, TOKENS, TRAIN
from khumbu.recipe.stages.model_readme import write_model_readme
from khumbu.recipe.stages.training_data import build_dev_set
from khumbu.text.tokenizer import Tokenizer
from khumbu.text.tokenizer_loader import load_tokenizer
from khumbu.training.averaging import average_checkpoints
from khumbu.training.checkpoints import CheckpointManager
from khumbu.training.trainer import Trainer, build_initial_model

log = logging.getLogger(__name__)


def _build_averaged_model(experiment: Experiment, tokenizer: Tokenizer) -> Model:
    """Return the average of the last epoch checkpoints, or the existing model if the checkpoints were deleted."""
    config = experiment.config
    checkpoint_directory = experiment.get_output_directory(TRAIN)
    model_directory = experiment.get_output_directory(AVERAGE)
    checkpoint_paths = CheckpointManager(checkpoint_directory, config.train.keep_epochs).list_epoch_checkpoints()
    if not checkpoint_paths:
        if not (model_directory / METADATA_FILE_NAME).exists():
            raise UserError(
                f"{checkpoint_directory}: contains no checkpoint. Restore it, or train under another --name."
            )
        log.info("The checkpoints have been deleted, so the existing model is reused.")
        return load_model(model_directory).model
    trainer = Trainer.from_config(config, tokenizer)
    dev_set = build_dev_set(experiment, trainer, config.train.batch_seconds)
    epoch_count = average_checkpoints(trainer.model, checkpoint_paths, dev_set)
    log.info("Selected on dev: the last %s.", "epoch alone" if epoch_count == 1 else f"{epoch_count} epochs")
    return trainer.model


def average_model(experiment: Experiment) -> None:
    """Write the model directory, with the averaged weights, or with the initial weights if `train.epochs` is 0."""
    config = experiment.config
    output_directory = experiment.get_partial_directory(AVERAGE)
    tokenizer = load_tokenizer(experiment.get_output_directory(TOKENS))
    if config.train.epochs:
        model = _build_averaged_model(experiment, tokenizer)
    else:
        model = build_initial_model(config, tokenizer)
    metadata = ModelMetadata(model=config.model, features=config.features.fbank, normalize=config.corpus.normalize)
    save_model(output_directory, model, tokenizer, metadata)
    write_model_readme(output_directory)
    experiment.write_output_hashes(AVERAGE, {"the model": compute_file_hash(output_directory / WEIGHTS_FILENAME)})
