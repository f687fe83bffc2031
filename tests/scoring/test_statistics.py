"""Tests of confidence intervals, system comparisons and the WER breakdown."""

import json
from typing import NamedTuple

import numpy as np
import pytest
from support import write_noise

from khumbu.scoring.bootstrap import compute_confidence_interval


class CorpusRow(NamedTuple):
    utterance_id: str
    speaker: str
    sex: str


def simulate_error_counts(rng, speaker_count, utterances_per_speaker):
    """Return the error count, word count and speaker of each utterance, for a true error rate of 15%.

    The error rate varies between speakers, and between the utterances of each speaker.
    """
    speaker_indices = np.repeat(range(speaker_count), utterances_per_speaker)
    utterance_count = len(speaker_indices)
    word_counts = rng.integers(3, 25, utterance_count)
    speaker_error_rates = rng.beta(6, 34, speaker_count)
    error_rates = speaker_error_rates[speaker_indices] * rng.uniform(0.2, 1.8, utterance_count)
    error_counts = rng.binomial(word_counts, error_rates)
    return error_counts, word_counts, [f"s{speaker_index}" for speaker_index in speaker_indices]


@pytest.mark.parametrize(
    ("speaker_count", "utterances_per_speaker", "has_speaker_labels"), [(10, 13, True), (40, 20, True), (60, 1, False)]
)
def test_confidence_interval_has_95_percent_coverage(speaker_count, utterances_per_speaker, has_speaker_labels):
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(400):
        error_counts, word_counts, speakers = simulate_error_counts(rng, speaker_count, utterances_per_speaker)
        interval = compute_confidence_interval(error_counts, word_counts, speakers if has_speaker_labels else ())
        is_covered.append(interval.low <= 15 <= interval.high)
    assert interval.resampling_unit == ("speakers" if has_speaker_labels else "utterances")
    assert 0.92 <= np.mean(is_covered) <= 0.98


def test_paired_interval_has_5_percent_false_positive_rate():
    rng = np.random.default_rng(1)
    speakers = [f"s{index % 20}" for index in range(200)]
    is_false_positive = []
    for _ in range(400):
        word_counts = rng.integers(3, 25, 200)
        error_rates = rng.beta(2, 10, 200)
        error_differences = rng.binomial(word_counts, error_rates) - rng.binomial(word_counts, error_rates)
        interval = compute_confidence_interval(error_differences, word_counts, speakers, signed=True)
        is_false_positive.append(not interval.low <= 0 <= interval.high)
    assert 0.02 <= np.mean(is_false_positive) <= 0.08


def test_interval_is_bounded_with_one_outlier():
    error_counts = np.array([13, 1, 0, 0, 0, 0, 0, 0])
    assert 3 < compute_confidence_interval(error_counts, np.full(8, 110)).high < 6


def test_zero_errors_give_positive_upper_bound():
    assert compute_confidence_interval(np.zeros(10, int), np.full(10, 10))[:2] == (0, 3.69)


def test_single_utterance_has_no_interval():
    assert compute_confidence_interval(np.array([3]), np.array([9])) is None


@pytest.fixture
def data_directory(tmp_path):
    """A directory with the references (`text`), two systems' hypotheses (`a`, `b`) and corpus metadata.

    Each utterance has 10 words. If its sex is `m`, system A has two errors and system B has one. Otherwise both are
    correct. The sex of the first utterance is `=x`.
    """
    rows = [CorpusRow(f"u{index}", f"s{index % 6}", "fm"[index % 2] if index else "=x") for index in range(60)]
    for file_name, male_error_count in ("text", 0), ("a", 2), ("b", 1):
        lines = []
        for row in rows:
            error_count = male_error_count if row.sex == "m" else 0
            lines.append(f"{row.utterance_id} {'x ' * error_count}{'w ' * (10 - error_count)}\n")
        (tmp_path / file_name).write_text("".join(lines))
    csv_lines = [f"{row.utterance_id},a.wav,{row.speaker},{row.sex}\n" for row in rows]
    (tmp_path / "list.csv").write_text("id,audio,speaker,Sex\n" + "".join(csv_lines))
    (tmp_path / "speakers").write_text("".join(f"{row.utterance_id} {row.speaker}\n" for row in rows))
    write_noise(tmp_path / "a.wav", 2.5)
    return tmp_path


def test_wer_breakdown_groups_by_corpus_columns(data_directory, cli):
    base_arguments = ["score", data_directory / "text", data_directory / "a"]
    corpus_arguments = [*base_arguments, "--corpus", data_directory / "list.csv"]
    summary = json.loads(cli(*corpus_arguments, "--by=Sex", "--by=duration", "--by=speaker", "--json").stdout)
    breakdowns = summary["by"]
    groups = [(row["group"], row["errors"], row["words"], row["small"]) for row in breakdowns["Sex"]]
    assert groups == [("m", 60, 300, False), ("=x", 0, 10, True), ("f", 0, 290, False)]
    assert [row["group"] for row in breakdowns["duration"]] == ["2 to 5 s"]
    assert len(breakdowns["speaker"]) == 6
    assert summary["resampled"] == "speakers"
    assert "| =x ? " in cli(*corpus_arguments, "--by=Sex").stdout
    assert 'Did you mean "Sex"' in cli(*corpus_arguments, "--by=sex").stderr
    assert "Pass --corpus" in cli(*base_arguments, "--by=speaker").stderr


def test_speaker_labels_widen_confidence_interval(data_directory, cli):
    def compute_interval_width(*options):
        summary = json.loads(cli("score", data_directory / "text", data_directory / "a", "--json", *options).stdout)
        return summary["wer_high"] - summary["wer_low"]

    utterance_level_width = compute_interval_width()
    speaker_level_width = compute_interval_width("--speakers", data_directory / "speakers")
    (data_directory / "speakers").rename(data_directory / "utt2spk")
    assert compute_interval_width() == speaker_level_width
    assert speaker_level_width > 2 * utterance_level_width


def test_compare_command_reports_paired_difference(data_directory, cli):
    reference_path = data_directory / "text"
    system_a_path = data_directory / "a"
    system_b_path = data_directory / "b"
    comparison = json.loads(cli("compare", reference_path, system_a_path, system_b_path, "--json", "--top=2").stdout)
    assert (comparison["difference"], comparison["better"], comparison["worse"]) == (-5, 30, 0)
    assert comparison["low"] < -5 < comparison["high"] < 0
    assert [(example["id"], example["change"]) for example in comparison["changed"]] == [("u1", -1), ("u3", -1)]
    assert "A is better" in cli("compare", reference_path, system_b_path, system_a_path).stdout
    assert "could be chance" in cli("compare", reference_path, system_a_path, system_a_path).stdout


def write_experiment(directory, references, normalizer="none"):
    """Write the decoding output and results of a minimal experiment, and return `directory`."""
    (directory / "decode/test/ctc-beam").mkdir(parents=True)
    (directory / "decode/test/reference").write_text(references)
    (directory / "decode/test/ctc-beam/text").write_text("a x\nb y\n")
    (directory / "decode/decoding.json").write_text('{"ranking": ["ctc-beam"]}')
    results = [{"set": "test", "method": "ctc-beam", "unit": "word", "normalize": normalizer}]
    (directory / "results.json").write_text(json.dumps(results))
    return directory


@pytest.mark.parametrize(
    ("references", "normalizer", "expected_message", "expected_exit_code"),
    [
        ("b z\na x\n", "none", "B - A: +0.00", 0),
        ("a x\nb y\n", "none", "different references, such as b", 1),
        ("a x\nb z\nc z\n", "none", "different references, such as c", 1),
        ("a x\nb z\n", "basic", "different normalizers, none and basic", 1),
    ],
)
def test_compare_requires_equal_references_and_normalizer(
    tmp_path, cli, references, normalizer, expected_message, expected_exit_code
):
    first_directory = write_experiment(tmp_path / "one", "a x\nb z\n")
    second_directory = write_experiment(tmp_path / "two", references, normalizer)
    result = cli("compare", first_directory, second_directory)
    assert expected_message in result.output
    assert result.exit_code == expected_exit_code
