"""An experiment's config and the paths of its files."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from khumbu.base.files import read_json, write_json
from khumbu.config.loader import load_config
from khumbu.config.recipe import Config
from khumbu.corpus.cuts import Cut, get_manifest_path, read_cuts
from khumbu.recipe.stage_table import AVERAGE, DOWNLOAD, FEATURES, MANIFESTS, STAGES, TRAIN

RESULTS_LINE_PREFIX = "Results, report.html and model: "
"""The last line that a run prints is this prefix followed by the experiment directory."""


@dataclass(frozen=True)
class Experiment:
    """A config applied to a work directory. Its own outputs are in `WORK/exp/NAME`."""

    work_directory: Path
    config: Config
    recipe_directory: Path
    command_line: str = ""
    """The command line of the run, which the results quote."""
    explicit_keys: frozenset[str] | None = None
    """The config keys that the user set. Training selects values for some other keys, unless this is None."""

    @classmethod
    def open(cls, directory: Path) -> "Experiment":
        """Load the experiment that `khumbu recipe start` has set up in `directory`, which is `WORK/exp/NAME`."""
        run_metadata = read_json(directory / ".khumbu/run.json")
        stored_keys = run_metadata.get("given")
        return cls(
            work_directory=directory.absolute().parents[1],
            config=load_config(directory / "config.yaml"),
            recipe_directory=Path(run_metadata["recipe_dir"]),
            command_line=run_metadata["command"],
            explicit_keys=None if stored_keys is None else frozenset(stored_keys),
        )

    @property
    def directory(self) -> Path:
        return self.work_directory / "exp" / self.config.name

    def get_root_directory(self, stage_index: int) -> Path:
        """Return the work directory for a shared stage, and the experiment directory for any other."""
        return self.work_directory if STAGES[stage_index].is_shared else self.directory

    def get_output_directory(self, stage_index: int) -> Path:
        """Return the directory that contains the stage's completed output."""
        return self.get_root_directory(stage_index) / STAGES[stage_index].output_path

    def get_partial_directory(self, stage_index: int) -> Path:
        """Return the directory that the stage writes to while it runs, unless it writes in place."""
        return self.get_output_directory(stage_index).with_suffix(".partial")

    def get_log_directory(self, stage_index: int) -> Path:
        """Return the directory that contains the logs of the stage's jobs."""
        return self.work_directory / "data/log" if STAGES[stage_index].is_shared else self.directory / "log"

    def get_marker_path(self, stage_index: int, kind: str) -> Path:
        """Return the path of a stage's state file. `kind` is `started`, `chosen`, `products` or `done`."""
        return self.get_root_directory(stage_index) / f".khumbu/stage-{stage_index}.{kind}.json"

    def write_output_hashes(self, stage_index: int, output_hashes: dict[str, str]) -> None:
        """Store the running stage's `output_hashes`. A later stage becomes stale if a hash that it depends on changes.

        From this call until the stage is recorded as done, its previous output counts as stale.
        """
        write_json(self.get_marker_path(stage_index, "products"), output_hashes)

    @property
    def is_trained(self) -> bool:
        """Whether a checkpoint or an averaged model exists, which a run must not overwrite."""
        return any(self.get_output_directory(TRAIN).glob("epoch-*")) or self.get_output_directory(AVERAGE).exists()

    @property
    def message_log_path(self) -> Path:
        """The file through which jobs forward their log messages to the terminal."""
        return self.directory / ".khumbu/messages.jsonl"

    @property
    def download_directory(self) -> Path:
        return self.get_output_directory(DOWNLOAD)

    @property
    def manifest_directory(self) -> Path:
        return self.get_output_directory(MANIFESTS)

    @property
    def corpus_directory(self) -> Path:
        """The path of the corpus in the config, or the download directory if the config has none."""
        corpus_config = self.config.corpus
        return corpus_config.manifests or corpus_config.dir or corpus_config.source or self.download_directory

    @property
    def evaluation_splits(self) -> list[str]:
        """The names of the splits that are decoded and scored: dev, then the test splits."""
        return ["dev", *self.config.corpus.test]

    @property
    def split_names(self) -> list[str]:
        """The names of all splits: train, the evaluation splits, and noise if `corpus.noise` is set."""
        names = ["train", *self.evaluation_splits]
        if self.config.corpus.noise:
            names.append("noise")
        return names

    def load_cuts(self, split_name: str) -> Iterator[Cut]:
        """Iterate over the split's cuts as stage 1 wrote them."""
        return read_cuts(get_manifest_path(self.manifest_directory, split_name))

    def load_feature_cuts(self, split_name: str) -> Iterator[Cut]:
        """Iterate over the split's cuts as stage 2 wrote them, with references to their features."""
        return read_cuts(get_manifest_path(self.get_output_directory(FEATURES), split_name))
