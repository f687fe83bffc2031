"""The definition of every recipe stage: its outputs, jobs, settings and dependencies.

A new stage needs one entry in `STAGES`, and a script in `steps/` that `run.sh` calls to launch its jobs.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from khumbu.base.optional import is_installed
from khumbu.config.loader import flatten_config
from khumbu.config.recipe import Config
from khumbu.recipe import stage_inputs
from khumbu.recipe.stage_inputs import ExperimentLayout, get_lm_resource_names

DOWNLOAD, MANIFESTS, FEATURES, TOKENS, LM, TRAIN, AVERAGE, DECODE, SCORE, EXPORT = range(10)

_UNTRACKED_KEYS = (
    # Results agree within tolerance across engines and devices.
    "features.extractor", "features.device", "loss.engine", "train.device", "train.precision",
    "train.gpus", "train.nodes", "train.compile",
    # These affect only resource usage and intermediate files.
    "lm.memory_gb", "train.checkpoint_minutes", "train.keep_epochs", "train.cache",
    # These are paths. The files are tracked by their content hashes instead.
    "tokens.lexicon", "lm.text", "lm.arpa", "lm.rescore_arpa", "train.init", "decode.hotwords",
)  # fmt: skip
"""Config keys whose values never make a stage stale."""

_LM_RESOURCES_BY_KEY = {
    "lm.token_order": {"token"},
    "lm.graph_max_ngrams": {"hlg", "lg"},
    "lm.neural": {"neural"},
    "lm.neural_dim": {"neural"},
    "lm.neural_epochs": {"neural"},
    "lm.neural_max_tokens": {"neural"},
}
"""Config keys that are tracked only if stage 4 builds one of the listed LM resources."""

_CORPUS_KEYS = (
    "corpus.train",
    "corpus.dev",
    "corpus.test",
    "corpus.noise",
    "corpus.dir",
    "corpus.source",
    "corpus.manifests",
)


@dataclass(frozen=True)
class Job:
    """A function that `khumbu stage NAME EXP_DIR` calls with the experiment and `argument_count` integers."""

    name: str
    function_path: str
    """`module.function`, relative to `khumbu.recipe`. The module is imported only when the job runs."""
    argument_count: int = 0
    """0 for a single job, 1 for a merge (the shard count), 2 for a shard (its number and the shard count)."""
    is_compute_job: bool = False
    """Whether `configure_compute_process` is called first."""
    is_distributed: bool = False
    """Whether the job is relaunched under torchrun if `train.nodes * train.gpus` is above 1."""
    get_shard_device: Callable[[Config], str] | None = None
    """Returns the device setting of a sharded job. With `auto` or `cuda`, each shard is assigned one GPU."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    """Everything that planning, job dispatch, output handling and status reporting need to know about a stage."""

    title: str
    jobs: tuple[Job, ...] = ()
    log_patterns: tuple[str, ...] = ()
    """Glob patterns of the jobs' log files, relative to the log directory."""

    output_path: str
    """The output directory, relative to the work directory if `is_shared`, otherwise to the experiment directory."""
    is_shared: bool = False
    """Whether all experiments in a work directory share the output."""
    writes_in_place: bool = False
    """Whether files are written at their final paths, rather than to a partial directory that is renamed at the end."""
    list_in_place_outputs: Callable[[ExperimentLayout], list[Path]] = lambda _: []
    """Returns the outputs that the stage has written at their final paths."""
    extra_directory_patterns: tuple[str, ...] = ()
    """Glob patterns of other directories that the stage writes to, relative to the same root as `output_path`."""
    cache_paths: tuple[str, ...] = ()
    """Cache directories that the stage uses, relative to the work directory."""
    is_resumable: bool = True
    """Whether the partial directory of an interrupted run with equal settings and inputs is reused."""
    invalidates_output_on_start: bool = False
    """Whether the previous output counts as stale as soon as the stage starts."""
    is_protected: bool = False
    """Whether the run stops, instead of rerunning the stage, if that would overwrite a trained model."""
    superseded_by: int | None = None
    """The index of a later stage. Once its output exists, this stage's output may be deleted."""

    config_keys: tuple[str, ...] = ()
    """The config keys that the stage depends on. A section name with a trailing dot stands for all of its keys."""
    dependencies: dict[int, tuple[str, ...]] = field(default_factory=dict)
    """The names of the output hashes that the stage depends on, by the index of the stage that produces them."""
    compute_input_hashes: Callable[[ExperimentLayout], dict[str, str]] = lambda _: {}
    """Returns the hashes of the stage's external inputs, by name."""
    records_input_files: bool = False
    """Whether the stage lists the files that it read in its output directory. A change to one makes it stale."""

    def get_settings(self, config: Config) -> dict[str, Any]:
        """Return the values of the tracked `config_keys`, including the two keys that are derived from `config`."""
        lm_names = get_lm_resource_names(config)
        uses_pretrained_model = config.model.is_pretrained or config.decode.baselines
        pretrained_precision = "fp32" if uses_pretrained_model and config.inference_precision == "fp32" else None
        values = flatten_config(config)
        values["the set of LMs"] = lm_names
        values["the precision of pretrained layers"] = pretrained_precision
        unused_lm_keys = (key for key, resources in _LM_RESOURCES_BY_KEY.items() if resources.isdisjoint(lm_names))
        ignored_keys = {*_UNTRACKED_KEYS, *unused_lm_keys}
        return {key: value for key, value in values.items() if self._depends_on_key(key) and key not in ignored_keys}

    def _depends_on_key(self, key: str) -> bool:
        section_name = key.partition(".")[0]
        return key in self.config_keys or f"{section_name}." in self.config_keys


def list_output_files(directory: Path) -> list[Path]:
    """Return the files and symbolic links under `directory`, recursively and without following links."""
    return [path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir()]


def _list_downloads(experiment: ExperimentLayout) -> list[Path]:
    """Return the non-hidden entries in the top two levels of the download directory."""
    return [path for pattern in ("[!.]*", "[!.]*/[!.]*") for path in experiment.download_directory.glob(pattern)]


def _list_checkpoints(experiment: ExperimentLayout) -> list[Path]:
    return list_output_files(experiment.get_output_directory(TRAIN))


def _list_decoding_resources(experiment: ExperimentLayout) -> list[Path]:
    """Return the files that decoding adds to the model directory."""
    model_directory = experiment.get_output_directory(AVERAGE)
    return [model_directory / "decoding.json", *list_output_files(model_directory / "lm")]


def _list_results(experiment: ExperimentLayout) -> list[Path]:
    return [experiment.directory / name for name in ("results.json", "RESULTS.md", "report.html", "scoring")]


STAGES = (
    Stage(
        title="download",
        output_path="download",
        is_shared=True,
        writes_in_place=True,
        list_in_place_outputs=_list_downloads,
        config_keys=(*_CORPUS_KEYS, "corpus.extras"),
        compute_input_hashes=stage_inputs.hash_data_script,
    ),
    Stage(
        title="manifests",
        jobs=(Job("manifests", "stages.manifests.make_manifests"),),
        log_patterns=("prepare.log", "manifests.log"),
        output_path="data/manifests",
        is_shared=True,
        is_resumable=False,
        config_keys=(*_CORPUS_KEYS, "corpus.dev_share", "corpus.test_share", "corpus.normalize"),
        dependencies={DOWNLOAD: ()},
        compute_input_hashes=stage_inputs.hash_corpus_inputs,
        records_input_files=True,
    ),
    Stage(
        title="features",
        jobs=(
            Job(
                "features",
                "stages.features.compute_shard",
                argument_count=2,
                is_compute_job=True,
                get_shard_device=lambda config: config.features.device,
            ),
            Job("merge-features", "stages.features.merge_shards", argument_count=1),
        ),
        log_patterns=("features.*.log",),
        output_path="data/fbank",
        is_shared=True,
        config_keys=("features.",),
        dependencies={MANIFESTS: ("the manifests",)},
    ),
    Stage(
        title="tokens",
        jobs=(Job("tokens", "stages.tokens.make_lang"),),
        log_patterns=("tokens.log",),
        output_path="data/lang",
        is_shared=True,
        config_keys=("tokens.",),
        dependencies={MANIFESTS: ("the training text",)},
        compute_input_hashes=stage_inputs.hash_tokenizer_inputs,
    ),
    Stage(
        title="language models",
        jobs=(Job("lm", "stages.lm.make_lms"),),
        log_patterns=("lm.log",),
        output_path="data/lm",
        is_shared=True,
        config_keys=("lm.", "corpus.normalize", "loss.ctc_topology", "the set of LMs"),
        dependencies={MANIFESTS: ("the training text", "the dev text"), TOKENS: ("the tokens",)},
        compute_input_hashes=stage_inputs.hash_lm_inputs,
    ),
    Stage(
        title="training",
        jobs=(Job("train", "stages.training.train_model", is_compute_job=True, is_distributed=True),),
        log_patterns=("train.log",),
        output_path="checkpoints",
        writes_in_place=True,
        list_in_place_outputs=_list_checkpoints,
        extra_directory_patterns=("log/**",),
        cache_paths=("data/cache", "data/pretrained"),
        is_protected=True,
        superseded_by=AVERAGE,
        config_keys=(
            "model.",
            "loss.",
            "augment.",
            "train.",
            # The keys of earlier stages are included, so that a conflicting run stops before it reruns any of them.
            "features.",
            "tokens.",
            "corpus.train",
            "corpus.dev",
            "corpus.noise",
            "corpus.dev_share",
            "corpus.test_share",
            "corpus.normalize",
        ),
        dependencies={FEATURES: ("the training data",), TOKENS: ("the tokens",)},
        compute_input_hashes=stage_inputs.hash_training_inputs,
    ),
    Stage(
        title="averaging",
        jobs=(Job("average", "stages.averaging.average_model", is_compute_job=True),),
        log_patterns=("average.log",),
        output_path="model",
        dependencies={TRAIN: ("the checkpoints",), FEATURES: ("the dev data",), TOKENS: ()},
    ),
    Stage(
        title="decoding",
        jobs=(
            Job("tune", "stages.decoding.tune_weights", is_compute_job=True),
            Job(
                "decode",
                "stages.decoding.decode_shard",
                argument_count=2,
                is_compute_job=True,
                get_shard_device=lambda config: config.train.device,
            ),
            Job("merge-decode", "stages.decoding_merge.merge_shards", argument_count=1),
        ),
        log_patterns=("tune.log", "decode.*.log"),
        output_path="decode",
        list_in_place_outputs=_list_decoding_resources,
        extra_directory_patterns=("model",),
        config_keys=("decode.", "score.unit", "score.normalize", "the precision of pretrained layers"),
        dependencies={FEATURES: ("the dev data", "the test data"), LM: ("the LMs",), AVERAGE: ("the model",)},
        compute_input_hashes=stage_inputs.hash_decoding_inputs,
    ),
    Stage(
        title="scoring",
        jobs=(Job("score", "results.write_results"),),
        log_patterns=("score.log",),
        output_path=".",
        writes_in_place=True,
        list_in_place_outputs=_list_results,
        invalidates_output_on_start=True,
        config_keys=("score.", "corpus.synthetic"),
        dependencies={MANIFESTS: ("the speakers and columns", "the data check"), DECODE: ("the transcripts",)},
        compute_input_hashes=lambda _: {"its layout": "2"},  # The version of the output format.
    ),
    Stage(
        title="export",
        jobs=(Job("export", "stages.export.export_and_score_model", is_compute_job=True),),
        log_patterns=("export.log",),
        output_path="onnx",
        config_keys=("score.unit", "score.normalize"),
        dependencies={FEATURES: ("the test data",), AVERAGE: ("the model",)},
        compute_input_hashes=lambda _: {"whether onnx is installed": str(is_installed("onnx"))},
    ),
)
"""The stages in execution order. Hash names such as "the tokens" are stored in stage records, and must not change."""

JOBS_BY_NAME = {job.name: job for stage in STAGES for job in stage.jobs}
