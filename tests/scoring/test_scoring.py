"""Tests of error counts, transcript formats and `khumbu score`, against jiwer, icefall and sclite."""

import json
import subprocess
import sys

import jiwer
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import REPOSITORY_ROOT, run_sclite

from khumbu.scoring.error_counts import align_units, count_errors, count_total_errors
from khumbu.scoring.readers import read_scoring_transcripts

SCLITE_TRN_ARGUMENTS = "-r ref.trn trn -h hyp.trn trn -i rm"


def make_text_strategy(min_word_count):
    return st.lists(st.sampled_from(["a", "b", "c", "字"]), min_size=min_word_count, max_size=9).map(" ".join)


def read_stripped_lines(path):
    return [line.strip() for line in path.read_text().splitlines()]


@given(st.lists(st.tuples(make_text_strategy(1), make_text_strategy(0)), min_size=1, max_size=5))
def test_total_errors_match_jiwer(text_pairs):
    references, hypotheses = map(list, zip(*text_pairs, strict=True))
    actual = count_total_errors(references, hypotheses)
    expected = jiwer.process_words(references, hypotheses)
    assert actual.error_rate == pytest.approx(100 * expected.wer)
    assert actual.insertions - actual.deletions == expected.insertions - expected.deletions


@pytest.mark.parametrize(
    ("unit", "expected_length", "expected_error_count"), [("word", 2, 2), ("char", 6, 2), ("mixed", 3, 2)]
)
def test_unit_determines_reference_length_and_error_count(unit, expected_length, expected_error_count):
    error_counts = count_errors("你好 wifi", "你们 wife", unit)
    assert error_counts.reference_length == expected_length
    assert error_counts.total == expected_error_count


def test_score_command_prints_json_and_kaldi_summary(tmp_path, cli):
    reference_path = tmp_path / "ref"
    reference_path.write_bytes("\ufeffa1 the cat sat\r\n\r\na2\tYes, please\r\na3 gone\r\na4\r\n".encode())
    hypothesis_path = tmp_path / "hyp"
    hypothesis_path.write_text("a2 yes please\na1 the bat sat down\na4\n")
    result = cli("score", reference_path, hypothesis_path, "--normalize", "basic", "--json")
    expected_counts = {"wer": 50, "errors": 3, "words": 6, "ins": 1, "del": 1, "sub": 1, "ser": 50, "missing": 1}
    assert json.loads(result.stdout).items() >= (expected_counts | {"normalize": "basic"}).items()
    assert "no hypothesis for a3" in result.stderr
    stdout = cli("score", reference_path, hypothesis_path).stdout
    assert stdout.startswith("%WER 66.67 [ 4 / 6, 1 ins, 1 del, 2 sub ]\n%SER 75.00 [ 3 / 4 ]\nNormaliser none. 95%")


@given(make_text_strategy(0), make_text_strategy(0), st.booleans())
def test_error_counts_match_alignment(monkeypatch, reference, hypothesis, use_rapidfuzz):
    monkeypatch.setattr("khumbu.scoring.error_counts._MAX_KALDI_MATRIX_CELLS", -1 if use_rapidfuzz else 999)
    alignment = align_units(reference.split(), hypothesis.split())
    reference_units = [unit for unit, _ in alignment]
    hypothesis_units = [unit for _, unit in alignment]
    assert " ".join(filter(None, reference_units)) == reference
    assert " ".join(filter(None, hypothesis_units)) == hypothesis
    error_counts = count_errors(reference, hypothesis)
    assert error_counts.insertions == reference_units.count("")
    assert error_counts.deletions == hypothesis_units.count("")
    assert error_counts.total == sum(reference_unit != hypothesis_unit for reference_unit, hypothesis_unit in alignment)


@pytest.mark.parametrize("method", ["greedy_search", "modified_beam_search"])
def test_scoring_icefall_recogs_matches_icefall_errs_and_jiwer(shared, tmp_path, cli, method):
    recogs_path = shared / f"icefall/an4/recogs-test-{method}.txt"
    summary = json.loads(cli("score", recogs_path, "--json", "--details", tmp_path).stdout)
    actual_lines = read_stripped_lines(tmp_path / "errs-hyp.txt")
    expected_lines = read_stripped_lines(recogs_path.with_name(f"errs-test-{method}.txt"))
    assert actual_lines[:2] == expected_lines[:2]
    assert sorted(actual_lines[3:]) == sorted(expected_lines[3:])
    assert (tmp_path / "recogs-hyp.txt").read_text() == recogs_path.read_text()
    references = list(read_scoring_transcripts(recogs_path, "ref").values())
    hypotheses = list(read_scoring_transcripts(recogs_path, "hyp").values())
    assert summary["wer"] == pytest.approx(100 * jiwer.wer(references, hypotheses), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["greedy_search", "modified_beam_search"])
def test_error_counts_match_sclite_on_icefall_output(shared, tmp_path, cli, method):
    recogs_path = shared / f"icefall/an4/recogs-test-{method}.txt"
    summary = json.loads(cli("score", recogs_path, "--json", "--details", tmp_path).stdout)
    assert run_sclite(tmp_path, SCLITE_TRN_ARGUMENTS) == (summary["words"], summary["errors"])


@pytest.mark.slow
def test_sclite_weighted_alignment_can_exceed_edit_distance(tmp_path, cli):
    (tmp_path / "ref.trn").write_text("a b c d e (s-1)\n")
    (tmp_path / "hyp.trn").write_text("d e x y z (s-1)\n")
    assert "[ 5 / 5," in cli("score", tmp_path / "ref.trn", tmp_path / "hyp.trn").stdout
    assert run_sclite(tmp_path, SCLITE_TRN_ARGUMENTS) == (5, 6)


def test_format_is_selected_by_file_name_or_option_and_not_by_content(tmp_path, cli):
    for file_name in "ref", "REF.TRN":
        (tmp_path / file_name).write_text("yes (laughs) no (a-1)\n")
    hypothesis_path = tmp_path / "hyp"
    hypothesis_path.write_text("a-1 yes no\n")
    assert "[ 1 / 3," in cli("score", tmp_path / "REF.TRN", hypothesis_path).stdout
    assert "no reference for a-1" in cli("score", tmp_path / "ref", hypothesis_path).stderr
    result = cli("score", tmp_path / "ref", hypothesis_path, "--format=trn")
    assert "hyp:1: expected `word word ... (ID)`" in result.stderr
    (tmp_path / "recogs-x.txt").write_text("a:\tref=[__import__('os').abort()]\n")
    assert "recogs-x.txt:1: expected" in cli("score", tmp_path / "recogs-x.txt").stderr


@pytest.mark.parametrize(
    ("normalizer", "reference", "hypothesis", "expected_error_count"),
    [
        ("english", "MISTER GREY WON'T PAY TWENTY ONE DOLLARS", "Mr. Gray will not pay $21.", 0),
        ("basic", "İstanbul, ΟΔΟΣ cafe\u0301 ＡＢ", "istanbul οδος café ab", 0),
        ("basic", "किताब। ที่", "कताब ท", 2),
    ],
)
def test_normalizer_ignores_only_formatting_differences(normalizer, reference, hypothesis, expected_error_count):
    assert count_errors(reference, hypothesis, "word", normalizer).total == expected_error_count


@pytest.mark.parametrize(
    ("hypothesis_bytes", "expected_message"),
    [
        (b"a x\na y\n", 'hyp:2: utterance "a" appears twice'),
        (b"b x\n", "no reference for b"),
        ("a x".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_hypothesis_file_is_rejected(tmp_path, cli, hypothesis_bytes, expected_message):
    (tmp_path / "ref").write_text("a x\n")
    (tmp_path / "hyp").write_bytes(hypothesis_bytes)
    result = cli("score", tmp_path / "ref", tmp_path / "hyp")
    assert result.exit_code == 1
    assert result.stdout == ""
    assert expected_message in result.stderr


@pytest.mark.parametrize(
    "module_name",
    ["cli.score", "cli.compare", "recipe.scores", "cli.lm", "lm.kneser_ney", "lm.cache", "cli.recipe", "jobs.cluster"],
)
def test_lightweight_modules_do_not_import_torch(module_name):
    code = f"import sys, khumbu.{module_name}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY_ROOT / "src").returncode == 0
