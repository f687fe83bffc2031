"""`khumbu new`: generating a recipe directory for the user's corpus."""

import json
import logging
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from khumbu.base.errors import UserError
from khumbu.base.files import replace_atomically
from khumbu.base.hub import is_hub_name
from khumbu.base.paths import STAGES_DIRECTORY
from khumbu.config.auto_defaults import compute_auto_defaults, load_inherited_defaults
from khumbu.config.loader import override_settings
from khumbu.config.model import ModelMetadata
from khumbu.config.recipe import Config
from khumbu.corpus.clips import ReadOptions, get_split_role
from khumbu.corpus.cuts import read_cuts
from khumbu.corpus.importer import import_corpus
from khumbu.recipe.pretrained import resolve_model_directory
from khumbu.text.bpe import compute_default_vocabulary_size
from khumbu.text.segmentation import contains_unspaced_script
from khumbu.text.tokenizer_loader import load_tokenizer

log = logging.getLogger(__name__)

_TEMPLATE_DIRECTORY = STAGES_DIRECTORY / "conf/new"
_HELD_OUT_FRACTION = 0.1
"""The fraction of train that is held out for a missing dev or test split."""
_MIN_HOURS_FROM_SCRATCH = 0.5
_MAX_UTTERANCE_SECONDS = 120
"""The upper limit for a generated `train.max_seconds`."""


class ConfigSection(NamedTuple):
    """A comment in the generated config file, and the settings below it."""

    comment: str
    settings: dict[str, Any]


class _CorpusStatistics(NamedTuple):
    word_count: float
    max_duration_seconds: float
    characters_per_second: float
    """The 98th percentile over utterances, or 0 for a corpus of 10,000 words or more."""


def _compute_corpus_statistics(manifest_path: Path) -> _CorpusStatistics:
    sizes = ((cut.duration, len(cut.text), len(cut.text.split())) for cut in read_cuts(manifest_path))
    durations, character_counts, word_counts = np.fromiter(sizes, "3f8").T
    word_count = word_counts.sum()
    # The character rate approximates the token rate only in a small corpus, where most tokens are single characters.
    characters_per_second = float(np.percentile(character_counts / durations, 98)) if word_count < 10_000 else 0
    return _CorpusStatistics(word_count, max(durations), characters_per_second)


def _format_config_path(recipe_directory: Path, path: Path, preserve_symlinks: bool = False) -> str:
    """Return `path` as the config in `recipe_directory/conf` refers to it.

    A path under the recipe's parent directory is made relative, so that the two can be moved together.
    """
    path = path.absolute()
    recipe_directory = recipe_directory.resolve()
    if not preserve_symlinks:
        path = path.parent.resolve() / path.name if path.is_file() else path.resolve()
    elif ".." in path.parts:
        suffix_start = len(path.parts) - path.parts[::-1].index("..")
        path = Path(*path.parts[:suffix_start]).resolve().joinpath(*path.parts[suffix_start:])
    if path.is_relative_to(recipe_directory.parent):
        return os.path.relpath(path, recipe_directory / "conf")
    return str(path)


def _format_model_reference(recipe_directory: Path, model_path: Path | None) -> str:
    """Return the value of `train.init` for `model_path`, which may be a Hub name, or "" for None."""
    if model_path is None:
        return ""
    return str(model_path) if is_hub_name(model_path) else _format_config_path(recipe_directory, model_path)


def _read_model_heads(initial_model: Path | None) -> Sequence[str]:
    return load_inherited_defaults(initial_model)["model.heads"] if initial_model else Config().model.heads


def _make_corpus_section(source: str, split_names: Sequence[str]) -> ConfigSection:
    names_by_role = {
        role: [name for name in split_names if get_split_role(name) == role] for role in ("train", "dev", "test")
    }
    if not names_by_role["train"]:
        raise UserError(
            f"The corpus has {', '.join(split_names)}, but no train split. Add one, or use --columns split="
        )
    settings: dict[str, Any] = {"corpus.source": source}
    for role, names in names_by_role.items():
        if names:
            settings[f"corpus.{role}"] = names
        else:
            settings[f"corpus.{role}_share"] = _HELD_OUT_FRACTION
    comment = "The corpus, which local/data.sh reads."
    if not all(names_by_role.values()):
        comment += " A fraction of train is held out, by speaker if there is one for each split."
    return ConfigSection(comment, settings)


def _make_text_sections(
    character_counts: Mapping[str, int], word_count: int, initial_model: Path | None
) -> list[ConfigSection]:
    """Return the sections for text normalization and tokenization."""
    # For fine-tuning, the transcripts are normalized to the form that the model's tokenizer produces.
    normalizer = load_tokenizer(initial_model).normalizer_name if initial_model else "lower"
    comment = "`lower` drops case and punctuation, `basic` and `upper` also split at hyphens, `none` keeps all."
    sections = [ConfigSection(comment, {"corpus.normalize": normalizer})]
    unspaced_count = sum(
        occurrences for character, occurrences in character_counts.items() if contains_unspaced_script(character)
    )
    if 2 * unspaced_count > sum(character_counts.values()):
        heads = _read_model_heads(initial_model)
        methods = [f"{head}-{search}" for head in heads for search in ("greedy", "beam", "beam-tokenlm")]
        settings = {"score.unit": "char", "decode.methods": methods}
        if initial_model is None:
            settings["tokens.unit"] = "char"
        comment = "The script has no spaces, so tokens, LMs and error rates use characters."
        sections.append(ConfigSection(comment, settings))
    elif initial_model is None:
        alphabet = {character.lower() for character in character_counts if character.isalnum()}
        vocabulary_size = compute_default_vocabulary_size(len(alphabet) + 1, word_count)
        sections.append(ConfigSection("The SentencePiece vocabulary size.", {"tokens.size": vocabulary_size}))
    return sections


def _make_training_sections(
    train_hours: float, statistics: _CorpusStatistics, initial_model: Path | None, model_reference: str
) -> list[ConfigSection]:
    """Return the model and training sections, scaled to `train_hours` and to this machine's device type."""
    import torch

    has_gpu = torch.cuda.is_available()
    base_config = Config()
    if initial_model:
        inherited_settings = {**load_inherited_defaults(initial_model), "train.init": initial_model}
        base_config = override_settings(base_config, inherited_settings)
    auto_defaults = compute_auto_defaults(base_config, (), train_hours, has_gpu)
    scale_description = f"sized for {train_hours:.2g} hours on a {'GPU' if has_gpu else 'CPU'}"

    if initial_model:
        model_comment = "The model to fine-tune, and any baselines to score without fine-tuning."
        model_settings: dict[str, Any] = {"train.init": model_reference}
        if ModelMetadata.read(initial_model).model.heads:
            model_settings["decode.baselines"] = [model_reference]
    else:
        model_comment = f"The model, {scale_description}."
        model_settings = {key: value for key, value in auto_defaults.items() if key.startswith("model.")}
        # Each token needs one encoder frame, even after augmentation has shortened the utterance.
        if "model.light.dim" in model_settings and statistics.characters_per_second > 18:
            model_settings["model.light.stride"] = 3 if statistics.characters_per_second < 25 else 2

    training_comment = (
        f"Training, {scale_description}. The batch size, learning rate and augmentation are selected when it starts."
    )
    training_settings = {"train.epochs": auto_defaults["train.epochs"]}
    if statistics.max_duration_seconds > base_config.train.max_seconds:
        training_settings["train.max_seconds"] = min(math.ceil(statistics.max_duration_seconds), _MAX_UTTERANCE_SECONDS)
    return [ConfigSection(model_comment, model_settings), ConfigSection(training_comment, training_settings)]


def _format_config(sections: Sequence[ConfigSection]) -> str:
    """Return the text of recipe.yaml. Values are written as JSON, which is valid YAML and quotes every path."""
    blocks = ["# Made by `khumbu new`. Any setting in khumbu's docs/config.md can be added.\n"]
    for comment, settings in sections:
        lines = (f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in settings.items())
        blocks.append(f"# {comment}\n{''.join(lines)}")
    return "\n".join(blocks)


def _build_import_arguments(read_options: ReadOptions) -> list[str]:
    """Return the options of `khumbu data import` that correspond to `read_options`."""
    arguments = [f"--columns={role}={column}" for role, column in read_options.columns.items()]
    if read_options.allow_commands:
        arguments.append("--allow-commands")
    if read_options.keep_empty:
        arguments.append("--keep-empty")
    if read_options.lhotse_recipe:
        arguments.append(f"--lhotse-recipe={read_options.lhotse_recipe}")
    arguments += (f"--lhotse-option={key}={json.dumps(value)}" for key, value in read_options.lhotse_options.items())
    return arguments


def _format_data_script(extra_sources: Sequence[str], read_options: ReadOptions) -> str:
    """Return the text of local/data.sh. `extra_sources` are absolute, or relative to the recipe's conf/ directory."""
    quoted_sources = [
        shlex.quote(path) if path.startswith("/") else f'"$conf"/{shlex.quote(path)}' for path in extra_sources
    ]
    substitutions = {"SOURCES": " ".join(quoted_sources), "OPTIONS": shlex.join(_build_import_arguments(read_options))}
    template = (_TEMPLATE_DIRECTORY / "data.sh").read_text()
    return re.sub(r"\((SOURCES|OPTIONS)\)", lambda match: f"({substitutions[match[1]]})", template)


def _reject_existing_path(recipe_directory: Path) -> None:
    if os.path.lexists(recipe_directory):
        raise UserError(f"{recipe_directory}: exists, and is never overwritten. Specify a new directory.")


def _write_recipe_files(recipe_directory: Path, config_text: str, data_script: str) -> None:
    is_source_checkout = (STAGES_DIRECTORY / "src").is_dir()
    command = [str(STAGES_DIRECTORY / "utils/khumbu")] if is_source_checkout else [sys.executable, "-P", "-m", "khumbu"]
    executable_files = {
        "run.sh": (_TEMPLATE_DIRECTORY / "run.sh").read_text().replace("(KHUMBU)", f"({shlex.join(command)})"),
        "local/data.sh": data_script,
    }
    regular_files = {
        "cmd.sh": (STAGES_DIRECTORY / "cmd.sh").read_text(),
        "conf/recipe.yaml": config_text,
        ".gitignore": "/.khumbu/\n/download/\n/data/\n/exp/\n",
    }
    with replace_atomically(recipe_directory) as partial_directory:
        for relative_path, text in (executable_files | regular_files).items():
            path = partial_directory / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
            if relative_path in executable_files:
                path.chmod(0o755)
        _reject_existing_path(recipe_directory)


def create_recipe(
    recipe_directory: Path,
    sources: Sequence[Path],
    read_options: ReadOptions | None = None,
    initial_model_path: Path | None = None,
    report_callback: Callable[[dict[str, Any]], None] | None = None,
) -> None:
    """Validate the corpus in `sources`, and write a recipe that is scaled to that corpus and to this machine.

    `initial_model_path` is a model to fine-tune. `report_callback` receives the data validation report.
    """
    read_options = read_options or ReadOptions()
    _reject_existing_path(recipe_directory)
    model_reference = _format_model_reference(recipe_directory, initial_model_path)
    with TemporaryDirectory() as temporary_name:
        scratch_directory = Path(temporary_name)
        initial_model = initial_model_path and resolve_model_directory(initial_model_path, scratch_directory)
        _read_model_heads(initial_model)  # Rejects an invalid model before the corpus is read.
        report = import_corpus(sources, scratch_directory, read_options, report_callback, is_output_persistent=False)
        statistics = _compute_corpus_statistics(scratch_directory / "cuts.jsonl.gz")
        # Symbolic links are preserved, so that changing a link's target changes the recipe's corpus.
        first_source, *extra_sources = (
            _format_config_path(recipe_directory, source, preserve_symlinks=True) for source in sources
        )
        corpus_section = _make_corpus_section(first_source, list(report["sets"]))
        train_fraction = 1 - sum(value for key, value in corpus_section.settings.items() if key.endswith("_share"))
        train_summaries = [summary for name, summary in report["sets"].items() if get_split_role(name) == "train"]
        train_hours = train_fraction * sum(summary["hours"] for summary in train_summaries)
        sections = [
            corpus_section,
            *_make_text_sections(report["characters"], int(train_fraction * statistics.word_count), initial_model),
            *_make_training_sections(train_hours, statistics, initial_model, model_reference),
        ]
        data_script = _format_data_script(extra_sources, read_options)
        _write_recipe_files(recipe_directory, _format_config(sections), data_script)
    if initial_model is None and train_hours < _MIN_HOURS_FROM_SCRATCH:
        log.warning(
            "%.0f minutes of audio are little to train on from scratch. To fine-tune, use --init openai/whisper-base.",
            60 * train_hours,
        )
