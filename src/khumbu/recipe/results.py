"""Stage 8: computing error rates and writing the results files."""

from pathlib import Path
from textwrap import indent
from typing import Any

from khumbu.base.files import read_json, read_numbered_lines, replace_atomically, write_json, write_text
from khumbu.inference.decoding.weights import TuningResult
from khumbu.recipe.experiment import RESULTS_LINE_PREFIX, Experiment
from khumbu.recipe.provenance import collect_provenance, format_changed_settings
from khumbu.recipe.scores import (
    UTTERANCE_METADATA_FILENAME,
    extract_utterance_metadata,
    read_selected_method,
    score_decoded_split,
)
from khumbu.recipe.stage_table import DECODE
from khumbu.scoring.error_counts import METRIC_NAMES
from khumbu.scoring.scores import ScoringResult
from khumbu.scoring.tables import format_confidence_interval, format_markdown_table
from khumbu.scoring.writers import write_ctm_and_stm, write_scoring_details, write_wer_summary


def _read_method_statistics(experiment: Experiment, decode_directory: Path) -> dict[str, dict[str, Any]]:
    """Return the latency statistics of each decoded method. Without methods.json, list the config's methods."""
    path = decode_directory / "methods.json"
    return read_json(path) if path.exists() else {str(method): {} for method in experiment.config.methods}


def _score_split(
    experiment: Experiment, split_name: str, output_directory: Path
) -> tuple[list[dict[str, Any]], ScoringResult]:
    """Score every method on one split, and write the details to `output_directory`.

    Returns the split's rows of results.json, and the scores of the method that was selected on dev.
    """
    config = experiment.config
    decode_directory = experiment.get_output_directory(DECODE) / split_name
    metadata = {cut.id: extract_utterance_metadata(cut) for cut in experiment.load_feature_cuts(split_name)}
    write_json(output_directory / UTTERANCE_METADATA_FILENAME, metadata)
    oracle_errors = read_json(decode_directory / "oracle_errors.json")
    selected_method = read_selected_method(experiment.directory)
    rows = []
    for method, statistics in _read_method_statistics(experiment, decode_directory).items():
        scores = score_decoded_split(
            experiment.directory, split_name, method, config.score.unit, config.score_normalizer, metadata
        )
        row = {"set": split_name, "method": method, **scores.to_dict(), **statistics}
        if method in oracle_errors:
            row["oracle_wer"] = round(100 * oracle_errors[method] / row["words"], 4)
        if config.corpus.synthetic:
            row["synthetic"] = True
        rows.append(row)
        write_scoring_details(output_directory, f"{split_name}-{method}", scores)
        ctm_path = decode_directory / method / "ctm"
        if ctm_path.exists():
            ctm_lines = (line for _, line in read_numbered_lines(ctm_path))
            write_ctm_and_stm(output_directory, f"{split_name}-{method}", scores, ctm_lines)
        if method == selected_method:
            selected_scores = scores
    wer_by_method = {str(row["method"]): row["wer"] for row in rows}
    write_wer_summary(output_directory / f"wer-summary-{split_name}.txt", wer_by_method)
    return rows, selected_scores


def _format_table_notes(experiment: Experiment, rows: list[dict[str, Any]]) -> str:
    config = experiment.config
    selection_reason = TuningResult.read(experiment.get_output_directory(DECODE)).describe_default_method()
    sentences = [f"Normaliser {config.score_normalizer}."]
    resampling_units = sorted({row["resampled"] for row in rows if row.get("resampled")})
    if resampling_units:
        sentences.append(f"Intervals resample {' or '.join(resampling_units)}.")
    if config.corpus.synthetic:
        sentences.append("The speech is synthetic.")
    return f"(*) The model's default: {selection_reason}. Weights are tuned on dev.\n{' '.join(sentences)}"


def _format_results_table(experiment: Experiment, rows: list[dict[str, Any]]) -> str:
    """Return `rows` as a Markdown table, followed by notes on the default method and the scoring."""
    config = experiment.config
    selected_method = read_selected_method(experiment.directory)
    metric_header = f"{METRIC_NAMES[config.score.unit]} %"
    length_header = "Chars" if config.score.unit == "char" else "Words"
    header = ["Set", "Method", metric_header, "95% interval", "Errors", length_header, "Sub", "Del", "Ins", "Oracle %"]
    if config.decode.chunk_ms:
        header.append("Delay ms")
    table = [header]
    for row in rows:
        method_label = f"{row['method']} *" if row["method"] == selected_method else row["method"]
        cells = [row["set"], method_label, f"{row['wer']:.2f}", format_confidence_interval(row)]
        cells += (str(row[key]) for key in ("errors", "words", "sub", "del", "ins"))
        cells.append(f"{row['oracle_wer']:.2f}" if "oracle_wer" in row else "")
        if config.decode.chunk_ms:
            cells.append(f"{row['delay_ms']:d}" if "delay_ms" in row else "")
        table.append(cells)
    return f"{format_markdown_table(table, 2)}\n\n{_format_table_notes(experiment, rows)}"


def _format_results_markdown(experiment: Experiment, rows: list[dict[str, Any]]) -> str:
    config = experiment.config
    heading = f"# Results of {config.name}"
    if config.corpus.synthetic:
        heading += ", on synthetic speech"
    paragraphs = (
        heading,
        indent(experiment.command_line, "    "),
        _format_results_table(experiment, rows),
        "\n".join(f"- {label}: {description}." for label, description in collect_provenance(experiment).items()),
        "These settings differ from the defaults. `config.yaml` has all of them.",
        indent(format_changed_settings(config), "    "),
    )
    return "\n\n".join(paragraphs) + "\n"


def format_terminal_results(experiment: Experiment) -> str:
    """Return the table of results.json and the line with the experiment directory, which end a run's output."""
    rows = read_json(experiment.directory / "results.json")
    return f"\n{_format_results_table(experiment, rows)}\n{RESULTS_LINE_PREFIX}{experiment.directory}"


def write_results(experiment: Experiment) -> None:
    """Score the output of stage 7, and write results.json, RESULTS.md, report.html and scoring/."""
    from khumbu.recipe.report.content import write_html_report

    rows: list[dict[str, Any]] = []
    scores_by_split = {}
    with replace_atomically(experiment.directory / "scoring") as scoring_directory:
        for split_name in experiment.evaluation_splits:
            split_rows, selected_scores = _score_split(experiment, split_name, scoring_directory / split_name)
            rows += split_rows
            scores_by_split[split_name] = selected_scores
        write_html_report(experiment, rows, scores_by_split, scoring_directory)
    markdown = _format_results_markdown(experiment, rows)
    write_json(experiment.directory / "results.json", rows)
    write_text(experiment.directory / "RESULTS.md", markdown)
