"""Hashes of the external files that each stage reads.

The keys of the returned dictionaries are stored in stage records. Renaming one makes existing outputs stale.
"""

from itertools import chain
from pathlib import Path
from typing import Protocol

from khumbu.base.hashing import (
    compute_file_hash,
    compute_path_fingerprint,
    compute_tree_fingerprint,
    compute_value_hash,
)
from khumbu.config.recipe import Config
from khumbu.corpus.cuts import get_manifest_path, read_cuts


class ExperimentLayout(Protocol):
    """The part of `Experiment` that stage definitions use. `Experiment` itself depends on those definitions."""

    @property
    def config(self) -> Config: ...

    @property
    def directory(self) -> Path: ...

    @property
    def work_directory(self) -> Path: ...

    @property
    def recipe_directory(self) -> Path: ...

    @property
    def corpus_directory(self) -> Path: ...

    @property
    def download_directory(self) -> Path: ...

    @property
    def manifest_directory(self) -> Path: ...

    def get_output_directory(self, stage_index: int) -> Path: ...


def get_lm_resource_names(config: Config) -> list[str]:
    """Return the sorted names of the LMs and decoding graphs that stage 4 builds.

    The inexpensive LMs are always included, so that most changes to `decode.methods` do not rerun the stage.
    """
    required_names = (name for method in config.methods for name in method.required_resources)
    return sorted({"word", "rescore", "lodr", *required_names})


def _fingerprint_paths(paths_by_key: dict[str, Path | None]) -> dict[str, str]:
    return {key: compute_path_fingerprint(path) for key, path in paths_by_key.items() if path}


def _hash_initial_model(config: Config, *file_names: str) -> dict[str, str]:
    """Hash the named files of `train.init` by content, so that a copy of the model has the same hash."""
    model_directory = config.train.init
    if not model_directory:
        return {}
    paths = (model_directory / name for name in file_names)
    return {"train.init": " ".join(compute_file_hash(path) for path in paths if path.exists())}


def hash_data_script(experiment: ExperimentLayout) -> dict[str, str]:
    """Return the fingerprint of the recipe's `local/data.sh`."""
    return {"local/data.sh": compute_path_fingerprint(experiment.recipe_directory / "local/data.sh")}


def hash_corpus_inputs(experiment: ExperimentLayout) -> dict[str, str]:
    """Return the fingerprints of the data script and, unless `corpus.source` is set, of the corpus directory tree.

    A `corpus.source` may share its directory with unrelated files, so the importer records the files that it reads.
    """
    hashes = hash_data_script(experiment)
    if not experiment.config.corpus.source:
        corpus_roots = [experiment.corpus_directory, experiment.download_directory]
        excluded_directories = [experiment.work_directory / "data", experiment.work_directory / "exp"]
        hashes["the corpus"] = compute_tree_fingerprint(corpus_roots, excluded_directories)
    return hashes


def hash_tokenizer_inputs(experiment: ExperimentLayout) -> dict[str, str]:
    """Return the hashes of the lexicon and of the tokenizer of `train.init`, and the heads of a Whisper model."""
    config = experiment.config
    hashes = _fingerprint_paths({"tokens.lexicon": config.tokens.lexicon})
    hashes |= _hash_initial_model(config, "bpe.model", "characters.json", "whisper.json")
    if config.model.encoder == "whisper":
        hashes["model.heads"] = " ".join(config.model.heads)
    if config.needs_bigram_counts:
        hashes["the need for bigram counts"] = "true"
    return hashes


def hash_lm_inputs(experiment: ExperimentLayout) -> dict[str, str]:
    """Return the fingerprints of the ARPA files, the LM text and a local pretrained neural LM."""
    config = experiment.config
    paths_by_key = {"lm.arpa": config.lm.arpa, "lm.rescore_arpa": config.lm.rescore_arpa}
    if config.lm.neural.startswith("/") and "neural" in get_lm_resource_names(config):
        paths_by_key["lm.neural"] = Path(config.lm.neural)
    hashes = _fingerprint_paths(paths_by_key)
    hashes["lm.text"] = " ".join(map(compute_path_fingerprint, config.lm.text))
    if config.lm.text:  # Stage 4 removes the test transcripts from lm.text, so they are an input too.
        manifest_paths = (get_manifest_path(experiment.manifest_directory, name) for name in config.corpus.test)
        cuts = chain.from_iterable(read_cuts(path, resolve_paths=False) for path in manifest_paths if path.exists())
        hashes["the test text"] = compute_value_hash(cut.text for cut in cuts)
    return hashes


def hash_training_inputs(experiment: ExperimentLayout) -> dict[str, str]:
    """Return the hash of the weights of `train.init`, if that is set."""
    return _hash_initial_model(experiment.config, "model.safetensors")


def hash_decoding_inputs(experiment: ExperimentLayout) -> dict[str, str]:
    """Return the fingerprints of `decode.hotwords` and of each model in `decode.baselines`."""
    decode_config = experiment.config.decode
    hashes = _fingerprint_paths({"decode.hotwords": decode_config.hotwords})
    for model_directory in decode_config.baselines:
        hashes[f"the baseline {model_directory}"] = compute_tree_fingerprint([model_directory])
    return hashes
