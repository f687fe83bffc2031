"""Building the training and dev sets from an experiment's feature manifests."""

import logging
import math
from copy import deepcopy
from pathlib import Path

from khumbu.base.errors import UserError, format_truncated_list
from khumbu.base.files import remove_path
from khumbu.base.hashing import compute_path_fingerprint, compute_value_hash
from khumbu.base.progress import track_progress
from khumbu.corpus.cuts import get_manifest_path
from khumbu.corpus.exclusions import report_exclusions
from khumbu.features.store import StoredFeatures
from khumbu.models.directory import WEIGHTS_FILENAME
from khumbu.models.pretrained.encoder import PretrainedEncoder
from khumbu.ops.int8 import is_int8_supported, quantize_linear_layers
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.stage_table import FEATURES, TOKENS
from khumbu.text.tokenizer import DecoderPrompt, Tokenizer
from khumbu.training.data.batches import TrainingSet
from khumbu.training.data.cache import cache_frozen_outputs
from khumbu.training.data.examples import ExampleIndex, get_offset_table_path, write_example_index
from khumbu.training.distributed.context import DistributedContext
from khumbu.training.evaluation import DevSet
from khumbu.training.trainer import Trainer

log = logging.getLogger(__name__)


def _update_example_index(experiment: Experiment, split_name: str, tokenizer: Tokenizer) -> Path:
    """Return the path of the split's example index, which is rebuilt if its manifest, tokenizer or settings changed."""
    config = experiment.config
    manifest_path = get_manifest_path(experiment.get_output_directory(FEATURES), split_name)
    tokenizer_paths = sorted(experiment.get_output_directory(TOKENS).iterdir())
    fingerprints = [compute_path_fingerprint(path) for path in (manifest_path, *tokenizer_paths)]
    cache_key = [manifest_path, fingerprints, config.model.heads, config.loss.ctc_topology, config.model.is_pretrained]
    index_path = experiment.directory / f".khumbu/index/{split_name}/{compute_value_hash(cache_key)}.jsonl"
    if not get_offset_table_path(index_path).exists():
        remove_path(index_path.parent)
        cuts = track_progress(experiment.load_feature_cuts(split_name), f"Indexing {split_name}")
        write_example_index(index_path, cuts, tokenizer, config)
    return index_path


def load_indexed_examples(
    experiment: Experiment, split_name: str, tokenizer: Tokenizer, distributed: DistributedContext
) -> ExampleIndex:
    """Open the split's example index on every rank, after rank 0 has built it if necessary."""
    index_path = distributed.run_on_rank_zero(lambda: _update_example_index(experiment, split_name, tokenizer))
    return ExampleIndex.open(index_path, tokenizer)


def _make_caching_encoder(trainer: Trainer) -> PretrainedEncoder:
    """Return the encoder for caching frozen-layer outputs.

    This is an int8 copy if `train.precision` is auto and the device supports int8, otherwise the encoder itself.
    """
    encoder = trainer.model.encoder
    assert isinstance(encoder, PretrainedEncoder)
    if trainer.config.train.precision == "auto" and is_int8_supported(trainer.model.device):
        encoder = deepcopy(encoder)
        quantize_linear_layers(encoder)
    return encoder


def _load_trainable_examples(
    experiment: Experiment, trainer: Trainer, split_name: str
) -> tuple[ExampleIndex, dict[str, str]]:
    """Return the examples that the model can be trained on, and the reason for excluding each other one, by ID.

    With `train.cache` and a pretrained encoder, the examples refer to the cached outputs of its frozen layers.
    """
    train_config = trainer.config.train
    tokenizer = trainer.objective.tokenizer
    encoder = trainer.model.encoder
    examples = load_indexed_examples(experiment, split_name, tokenizer, trainer.distributed)
    if isinstance(encoder, PretrainedEncoder) and train_config.cache and train_config.init:
        max_seconds = min(train_config.max_seconds, encoder.max_seconds)
        cache_key = [
            compute_path_fingerprint(get_manifest_path(experiment.get_output_directory(FEATURES), split_name)),
            compute_path_fingerprint(train_config.init / WEIGHTS_FILENAME),
            encoder.frozen_layer_count,
            encoder.padded_seconds,
            max_seconds,
            train_config.precision,
        ]
        cache_directory = experiment.work_directory / "data/cache" / f"{split_name}-{compute_value_hash(cache_key)}"
        max_padded_seconds = max(max_seconds, encoder.padded_seconds)
        examples = cache_frozen_outputs(
            examples,
            cache_directory,
            encoder,
            lambda: _make_caching_encoder(trainer),
            max_padded_seconds,
            trainer.distributed,
        )
    max_target_length = math.inf
    if decoder := trainer.model.attention:
        prompt = tokenizer.encode_prompt(DecoderPrompt(decoder.config.language))
        max_target_length = decoder.max_tokens - len(prompt)
    return examples.filter_trainable(encoder, train_config.max_seconds, max_target_length)


def build_dev_set(experiment: Experiment, trainer: Trainer, batch_seconds: float) -> DevSet:
    """Return the dev examples whose loss can be computed, in batches of `batch_seconds` of audio."""
    config = trainer.config
    index, exclusion_reasons = _load_trainable_examples(experiment, trainer, "dev")
    if not index:
        utterance_id, reason = next(iter(exclusion_reasons.items()))
        raise UserError(f'The loss cannot be computed for any dev utterance. "{utterance_id}": {reason}')
    if exclusion_reasons:
        excluded_ids = format_truncated_list(exclusion_reasons)
        log.warning("The dev loss excludes %s, which the model cannot be trained on.", excluded_ids)
    unit = "word" if config.tokens.unit == "phone" else config.score.unit
    examples = index.read_examples(range(len(index)))
    return DevSet(examples, trainer.objective, batch_seconds, trainer.distributed, unit, config.score_normalizer)


def build_training_set(experiment: Experiment, trainer: Trainer) -> TrainingSet:
    """Return the trainable examples with their augmentation settings, and list the others in log/left_out.tsv."""
    config = trainer.config
    examples, exclusion_reasons = _load_trainable_examples(experiment, trainer, "train")
    exclusions_path = experiment.directory / "log/left_out.tsv"
    trainer.distributed.run_on_rank_zero(
        lambda: report_exclusions("train", exclusion_reasons, len(examples), exclusions_path)
    )
    noise_features = []
    if config.corpus.noise:
        noise_features = [StoredFeatures.from_cut(cut) for cut in experiment.load_feature_cuts("noise")]
    augment_config = config.augment.model_copy(update={"tempo": 0} if config.model.is_pretrained else {})
    return TrainingSet(
        examples, config.train.batch_seconds, augment_config, config.train.seed, noise_features, config.view_count
    )
