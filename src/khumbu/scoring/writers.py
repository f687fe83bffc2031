"""Writers for scoring results in the icefall, sclite and CSV formats."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from khumbu.base.files import escape_spreadsheet_cell, open_atomic, write_text
from khumbu.scoring.error_counts import AlignedPair, ErrorCounts
from khumbu.scoring.scores import ScoringResult
from khumbu.text.scoring_normalizers import SCORING_NORMALIZERS
from khumbu.text.segmentation import split_words


class _UtteranceUnits(NamedTuple):
    utterance_id: str
    reference: list[str]
    hypothesis: list[str]


def group_by_correctness(pairs: Iterable[AlignedPair]) -> Iterator[tuple[bool, list[AlignedPair]]]:
    """Yield `(is_correct, pairs)` for each maximal run of correct or of incorrect pairs in an alignment."""
    for is_correct, group in groupby(pairs, lambda pair: pair[0] == pair[1]):
        yield is_correct, list(group)


def _join_units(units: Iterable[str]) -> str:
    """Join the non-empty `units` with spaces. Return icefall's epsilon symbol `*` if there are none."""
    return " ".join(filter(None, units)) or "*"


def _format_alignment(pairs: Iterable[AlignedPair]) -> str:
    """Return the aligned text, with each run of errors written as `(reference->hypothesis)`."""
    spans = []
    for is_correct, group in group_by_correctness(pairs):
        reference, hypothesis = map(_join_units, zip(*group, strict=True))
        spans.append(reference if is_correct else f"({reference}->{hypothesis})")
    return " ".join(spans)


def _format_confusion_lines(pair_counts: Counter[AlignedPair]) -> Iterator[str]:
    """Yield the substitution, deletion and insertion sections of an `errs-` file, in order of decreasing count."""
    confusions = [
        (pair_count, reference, hypothesis)
        for (reference, hypothesis), pair_count in pair_counts.items()
        if reference != hypothesis
    ]
    confusions.sort(reverse=True)
    yield "\nSUBSTITUTIONS: count ref -> hyp"
    for pair_count, reference, hypothesis in confusions:
        if reference and hypothesis:
            yield f"{pair_count}   {reference} -> {hypothesis}"
    yield "\nDELETIONS: count ref"
    for pair_count, reference, hypothesis in confusions:
        if not hypothesis:
            yield f"{pair_count}   {reference}"
    yield "\nINSERTIONS: count hyp"
    for pair_count, reference, hypothesis in confusions:
        if not reference:
            yield f"{pair_count}   {hypothesis}"


def _format_word_statistics_lines(pair_counts: Counter[AlignedPair]) -> Iterator[str]:
    """Yield the per-word section of an `errs-` file, in order of decreasing error count."""
    yield "\nPER-WORD STATS: word  corr tot_errs count_in_ref count_in_hyp"
    reference_counts = Counter[str]()
    hypothesis_counts = Counter[str]()
    for (reference, hypothesis), pair_count in pair_counts.items():
        reference_counts[reference] += pair_count
        hypothesis_counts[hypothesis] += pair_count
    error_counts = {
        word: reference_counts[word] + hypothesis_counts[word] - 2 * pair_counts[word, word]
        for word in reference_counts + hypothesis_counts
        if word
    }
    for word in sorted(error_counts, key=lambda word: (-error_counts[word], word)):
        correct_count = pair_counts[word, word]
        yield f"{word}   {correct_count} {error_counts[word]} {reference_counts[word]} {hypothesis_counts[word]}"


def _format_error_statistics_lines(scores: ScoringResult) -> Iterator[str]:
    """Yield the lines of an `errs-` file, in the format of icefall's `write_error_stats`."""
    totals = ErrorCounts(*scores.error_counts.sum(0).tolist())
    correct_count = totals.reference_length - totals.deletions - totals.substitutions
    yield f"%WER = {totals.error_rate:.2f}"
    yield (
        f"Errors: {totals.insertions} insertions, {totals.deletions} deletions, {totals.substitutions} substitutions, "
        f"over {totals.reference_length} reference words ({correct_count} correct)"
    )
    yield f"Counted by {scores.unit}, under the normaliser {scores.normalizer}."
    yield "\nPER-UTT DETAILS: corr or (ref->hyp)"
    pair_counts = Counter[AlignedPair]()
    for utterance_id, alignment in zip(scores.utterance_ids, scores.iterate_alignments(), strict=True):
        yield f"{utterance_id}:\t{_format_alignment(alignment)}"
        pair_counts.update(alignment)
    yield from _format_confusion_lines(pair_counts)
    yield from _format_word_statistics_lines(pair_counts)


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write `rows` as CSV, with the keys of the first row as the header. Cells that look like formulas are escaped."""

    def escape_cells(cells: Iterable[Any]) -> list[Any]:
        return [escape_spreadsheet_cell(cell) if isinstance(cell, str) else cell for cell in cells]

    with open_atomic(path) as file:
        file.write("\ufeff")  # Excel needs the byte order mark to detect UTF-8.
        writer = csv.writer(file, lineterminator="\n")
        if rows:
            writer.writerow(escape_cells(rows[0].keys()))
        for row in rows:
            writer.writerow(escape_cells(row.values()))


def _format_recogs_lines(utterance: _UtteranceUnits) -> str:
    utterance_id, reference, hypothesis = utterance
    return f"{utterance_id}:\tref={reference}\n{utterance_id}:\thyp={hypothesis}\n"


def _format_trn_line(utterance_id: str, words: Sequence[str]) -> str:
    line = f"{' '.join(words)} ({utterance_id})\n"
    return f" {line}" if line.startswith(";;") else line  # In the first column, ";;" would start a comment.


def write_scoring_details(output_directory: Path, name: str, scores: ScoringResult) -> None:
    """Write the per-utterance results to `output_directory`.

    The files are icefall's `recogs-{name}.txt` and `errs-{name}.txt`, sclite's `ref.trn` and `{name}.trn`, and
    `{name}.csv`.
    """
    utterances = [
        _UtteranceUnits(utterance_id, *unit_sequences)
        for utterance_id, unit_sequences in zip(scores.utterance_ids, scores.iterate_unit_sequences(), strict=True)
    ]
    write_text(output_directory / f"recogs-{name}.txt", "".join(map(_format_recogs_lines, utterances)))
    write_text(output_directory / f"errs-{name}.txt", "\n".join(_format_error_statistics_lines(scores)) + "\n")
    reference_lines = (_format_trn_line(utterance.utterance_id, utterance.reference) for utterance in utterances)
    write_text(output_directory / "ref.trn", "".join(reference_lines))
    hypothesis_lines = (_format_trn_line(utterance.utterance_id, utterance.hypothesis) for utterance in utterances)
    write_text(output_directory / f"{name}.trn", "".join(hypothesis_lines))
    csv_rows = [
        {
            "id": utterance.utterance_id,
            "speaker": scores.get_metadata(utterance.utterance_id).speaker,
            **ErrorCounts(*error_counts).to_dict(),
            "reference": " ".join(utterance.reference),
            "hypothesis": " ".join(utterance.hypothesis),
        }
        for utterance, error_counts in zip(utterances, scores.error_counts.tolist(), strict=True)
    ]
    write_csv(output_directory / f"{name}.csv", csv_rows)


def write_wer_summary(path: Path, error_rates: Mapping[str, float]) -> None:
    """Write `error_rates`, in percent by decoding method, in increasing order as an icefall `wer-summary-` file."""
    methods = sorted(error_rates, key=error_rates.__getitem__)
    lines = (f"{method}\t{error_rates[method]:.2f}\n" for method in methods)
    write_text(path, "settings\tWER\n" + "".join(lines))


def write_ctm_and_stm(output_directory: Path, name: str, scores: ScoringResult, ctm_lines: Iterable[str]) -> None:
    """Write `ctm_lines` to `{name}.ctm` and the references to `ref.stm`, in `output_directory`.

    Both files are normalized with `scores.normalizer`, and sorted by utterance id as sclite requires.
    """
    normalize_text = SCORING_NORMALIZERS[scores.normalizer]

    def split_normalized_words(text: str) -> list[str]:
        return [word.text for word in split_words(normalize_text(text))]

    ctm_entries = sorted(map(str.split, ctm_lines), key=lambda fields: fields[0])
    normalized_ctm_lines = []
    for utterance_id, channel, start_seconds, duration, raw_word, confidence in ctm_entries:
        for word in split_normalized_words(raw_word):
            normalized_ctm_lines.append(f"{utterance_id} {channel} {start_seconds} {duration} {word} {confidence}\n")
    write_text(output_directory / f"{name}.ctm", "".join(normalized_ctm_lines))

    stm_lines = []
    for utterance_id in sorted(scores.utterance_ids):
        metadata = scores.get_metadata(utterance_id)
        speaker = "_".join((metadata.speaker or utterance_id).split())
        end_seconds = (metadata.duration or 0) + 1
        text = " ".join(split_normalized_words(scores.references[utterance_id]))
        stm_lines.append(f"{utterance_id} 1 {speaker} 0 {end_seconds:.3f} {text}\n")
    write_text(output_directory / "ref.stm", "".join(stm_lines))
