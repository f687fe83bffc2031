"""Checks for missing packages and files, which run before the first stage instead of failing in a later one."""

from khumbu.base.errors import UserError
from khumbu.base.optional import format_install_hint, is_installed
from khumbu.config.model import METADATA_FILE_NAME, ModelMetadata
from khumbu.config.recipe import Config
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.stage_table import STAGES


def _check_packages(config: Config) -> None:
    packages_by_feature = {}
    if config.features.extractor == "kaldifeat":
        packages_by_feature["features.extractor: kaldifeat"] = "kaldifeat"
    if config.loss.engine == "k2":
        packages_by_feature["loss.engine: k2"] = "k2"
    if config.training_needs_k2:
        packages_by_feature["Training with the modified CTC topology"] = "k2"
    for method in config.methods:
        if method.needs_k2:
            packages_by_feature[f"The method {method}"] = "k2"
    for feature, package in packages_by_feature.items():
        if not is_installed(package):
            raise UserError(f"{feature} needs {package}, which is not installed. {format_install_hint(package)}")


def _check_inputs_exist(experiment: Experiment) -> None:
    config = experiment.config
    if config.corpus.source and not experiment.corpus_directory.exists():
        raise UserError(f"{experiment.corpus_directory}: no such corpus. Correct corpus.source in the config.")
    for directory in config.corpus.dir, config.corpus.manifests:
        if directory and not directory.is_dir() and not config.corpus.source:
            raise UserError(f"{directory}: no such corpus directory. Set --corpus-dir to the unpacked corpus.")
    for directory in config.decode.baselines:
        if not (directory / METADATA_FILE_NAME).exists() or not ModelMetadata.read(directory).model.heads:
            raise UserError(f"{directory}: is not a model with an output head. Correct decode.baselines.")
    for path in config.tokens.lexicon, *config.lm.text, config.lm.arpa, config.lm.rescore_arpa, config.decode.hotwords:
        if path and not path.exists() and not path.is_relative_to(experiment.download_directory):
            raise UserError(f"{path}: no such file. Correct its path in the config or in --set.")


def _check_inputs_are_outside_outputs(experiment: Experiment) -> None:
    config = experiment.config
    paths = [config.corpus.manifests, config.tokens.lexicon, *config.lm.text, config.lm.arpa, config.lm.rescore_arpa]
    for path in filter(None, paths):
        for stage_index, stage in enumerate(STAGES):
            replaces_shared_directory = stage.is_shared and not stage.writes_in_place
            if replaces_shared_directory and path.is_relative_to(experiment.get_output_directory(stage_index)):
                raise UserError(
                    f"{path}: is in a directory that stage {stage_index} replaces. Copy it elsewhere first."
                )


def check_requirements(experiment: Experiment) -> None:
    """Raise a `UserError` if a required package or input file is missing, or if a stage would replace an input."""
    _check_packages(experiment.config)
    _check_inputs_exist(experiment)
    _check_inputs_are_outside_outputs(experiment)
