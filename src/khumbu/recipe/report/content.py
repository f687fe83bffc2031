"""Collecting the data that report.html displays for an experiment."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from khumbu.base.errors import UserError
from khumbu.base.files import read_json, read_numbered_lines
from khumbu.inference.decoding.weights import TuningResult
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.provenance import collect_provenance, format_changed_settings
from khumbu.recipe.report.media import render_attention_plots, render_utterance_media
from khumbu.recipe.scores import read_selected_method
from khumbu.recipe.stage_table import DECODE
from khumbu.scoring.breakdown import compute_wer_breakdown, find_groupable_columns
from khumbu.scoring.error_counts import METRIC_NAMES
from khumbu.scoring.page import write_html_page
from khumbu.scoring.scores import ScoringResult
from khumbu.scoring.writers import group_by_correctness, write_csv

log = logging.getLogger(__name__)

_TARGET_TOTAL_CLIPS = 40
_MAX_CLIPS_PER_SPLIT = 12
_MAX_CONFUSIONS_PER_TYPE = 8
_MAX_FINDINGS = 200


def _read_optional_json(path: Path) -> Any:
    return read_json(path) if path.exists() else {}


def _get_error_type(reference: str, hypothesis: str) -> str:
    if not reference:
        return "ins"
    return "sub" if hypothesis else "del"


def build_error_details(scores: ScoringResult) -> dict[str, Any]:
    """Return a row for each utterance, and the most frequent substitutions, deletions and insertions.

    A row is `[ID, speaker, seconds, error count, reference length, alignment]`. In the alignment, a run of correct
    units is one string, and an error is a `(reference, hypothesis)` pair.
    """
    separator = "" if scores.unit == "char" else " "
    rows = []
    confusion_counts = Counter[tuple[str, str]]()
    utterances = zip(scores.utterance_ids, scores.iterate_alignments(), scores.error_counts.tolist(), strict=True)
    for utterance_id, aligned_pairs, (reference_length, *error_counts) in utterances:
        alignment: list[Any] = []
        for is_correct, pairs in group_by_correctness(aligned_pairs):
            if is_correct:
                alignment.append(separator.join(reference for reference, _ in pairs))
            else:
                alignment += pairs
                confusion_counts.update(pairs)
        metadata = scores.get_metadata(utterance_id)
        seconds = round(metadata.duration or 0, 2)
        rows.append([utterance_id, metadata.speaker or "", seconds, sum(error_counts), reference_length, alignment])
    confusions_by_type: dict[str, list[tuple[str, str, int]]] = {"sub": [], "del": [], "ins": []}
    for (reference, hypothesis), occurrence_count in confusion_counts.most_common():
        confusions = confusions_by_type[_get_error_type(reference, hypothesis)]
        if len(confusions) < _MAX_CONFUSIONS_PER_TYPE:
            confusions.append((reference, hypothesis, occurrence_count))
    return {"utterances": rows, "confusions": confusions_by_type}


def _read_word_timings(ctm_path: Path, utterance_ids: set[str]) -> dict[str, list[Any]]:
    """Return `[word, start, duration]` in seconds for each word of `utterance_ids`. The CTM file may be missing."""
    timings: dict[str, list[Any]] = {utterance_id: [] for utterance_id in utterance_ids}
    if ctm_path.exists():
        for _, line in read_numbered_lines(ctm_path):
            utterance_id, _channel, start, duration, word, _confidence = line.split()
            if utterance_id in timings:
                timings[utterance_id].append([word, float(start), float(duration)])
    return timings


def _render_worst_clips(
    experiment: Experiment, split_name: str, scores: ScoringResult, clip_count: int
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the ID and media of the up to `clip_count` utterances with the most errors, skipping unreadable audio."""
    worst_indices = np.argsort(-scores.error_totals, kind="stable")[:clip_count]
    worst_ids = {scores.utterance_ids[index] for index in worst_indices if scores.error_totals[index]}
    cuts = [cut for cut in experiment.load_feature_cuts(split_name) if cut.id in worst_ids]
    method = read_selected_method(experiment.directory)
    word_timings = _read_word_timings(experiment.get_output_directory(DECODE) / split_name / method / "ctm", worst_ids)
    attention_plots = {}
    if "attention" in experiment.config.model.heads:
        attention_plots = render_attention_plots(experiment, cuts, scores.hypotheses)
    for cut in cuts:
        try:
            media = render_utterance_media(cut)
        except UserError as error:
            log.debug("The report omits the audio of %s: %s", cut.id, error)
        else:
            yield cut.id, media | {"words": word_timings[cut.id], "attention": attention_plots.get(cut.id)}


def write_html_report(
    experiment: Experiment,
    rows: list[dict[str, Any]],
    scores_by_split: Mapping[str, ScoringResult],
    scoring_directory: Path,
) -> None:
    """Write report.html, and each split's WER breakdown as `SPLIT/audit.csv` under `scoring_directory`.

    `rows` are those of results.json. `scores_by_split` has the scores of the method that was selected on dev.
    """
    config = experiment.config
    details_by_split = {}
    for split_name, scores in scores_by_split.items():
        breakdowns = {column: compute_wer_breakdown(scores, column) for column in find_groupable_columns(scores)}
        csv_rows = [{"by": column, **row} for column, breakdown in breakdowns.items() for row in breakdown]
        write_csv(scoring_directory / split_name / "audit.csv", csv_rows)
        clips = []
        if config.score.report_audio:
            clip_count = min(_MAX_CLIPS_PER_SPLIT, _TARGET_TOTAL_CLIPS // len(scores_by_split) + 1)
            clips = list(_render_worst_clips(experiment, split_name, scores, clip_count))
        details_by_split[split_name] = build_error_details(scores) | {"audit": list(breakdowns.items()), "clips": clips}
    validation_report = _read_optional_json(experiment.manifest_directory / "report.json")
    findings = validation_report.get("findings", [])
    decode_directory = experiment.get_output_directory(DECODE)
    content = {
        "name": config.name,
        "rate": METRIC_NAMES[config.score.unit],
        "units": "characters" if config.score.unit == "char" else "words",
        "normalize": config.score_normalizer,
        "synthetic": config.corpus.synthetic,
        "chosen": read_selected_method(experiment.directory),
        "choice": TuningResult.read(decode_directory).describe_default_method(),
        "results": rows,
        "sets": list(details_by_split.items()),
        "epochs": _read_optional_json(experiment.directory / "log/training.json").get("epochs", []),
        "sweeps": _read_optional_json(decode_directory / "sweeps.json"),
        "data": {
            "sets": list(validation_report.get("sets", {}).items()),
            "findings": findings[:_MAX_FINDINGS],
            "count": len(findings),
        },
        "command": experiment.command_line,
        "provenance": collect_provenance(experiment),
        "settings": format_changed_settings(config),
    }
    write_html_page(experiment.directory / "report.html", content)
