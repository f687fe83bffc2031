"""Behaviour of the Python API that the examples in the documentation do not cover."""

import json

import numpy as np
import pytest
import torch
from support import REPOSITORY_ROOT
from tones import make_tone_recognizer, synthesize_text

import khumbu


def test_score_matches_cli_for_files_mappings_and_lists(tmp_path, cli):
    references = {"a": "one two three", "b": "four"}
    hypotheses = {"a": "one too three", "b": "four five"}
    for file_name, texts in {"ref": references, "hyp": hypotheses}.items():
        (tmp_path / file_name).write_text("".join(f"{utterance_id} {text}\n" for utterance_id, text in texts.items()))
    expected = json.loads(cli("score", tmp_path / "ref", tmp_path / "hyp", "--json").stdout)
    assert (expected["errors"], expected["words"]) == (2, 4)
    assert khumbu.score(str(tmp_path / "ref"), hypotheses) == expected
    assert khumbu.score(list(references.values()), iter(hypotheses.values())) == expected
    assert khumbu.compare(references, hypotheses, references)["difference"] == -50


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ((["a", "b"], ["a"]), "as many references"),
        (({"x": "a"}, ["a"]), "mappings by utterance id"),
        (("one two", "one too"), "one two: No such file"),
        ((["a"], ["a"], "words"), 'Did you mean "word"'),
    ],
)
def test_score_rejects_invalid_arguments(arguments, expected_message):
    with pytest.raises(khumbu.UserError, match=expected_message):
        khumbu.score(*arguments)


def test_score_warns_about_case_mismatch(caplog):
    khumbu.score(["one two"], ["one too"])
    assert not caplog.text
    assert khumbu.score(["ONE TWO"], ["one two"])["wer"] == 100
    assert "--normalize basic" in caplog.text


def test_recognition_result_can_be_scored_and_written(tmp_path):
    samples = torch.from_numpy(np.pad(synthesize_text("ab c"), 800))
    transcript = make_tone_recognizer(tmp_path).transcribe(samples, vad=False)
    assert khumbu.score(["ab c"], [transcript])["errors"] == 0
    khumbu.write_transcript(transcript, tmp_path / "a.SRT")
    khumbu.write_transcript(transcript, tmp_path / "a.TextGrid")
    assert (tmp_path / "a.SRT").read_text().splitlines()[2] == "ab c"
    assert 'text = "ab"' in (tmp_path / "a.TextGrid").read_text()
    with pytest.raises(khumbu.UserError, match="matches no output format"):
        khumbu.write_transcript(transcript, tmp_path / "a.docx")


def test_run_recipe_raises_error_message_of_failed_run(tmp_path):
    settings = {"train.epoch": 3, "lm.text": [tmp_path / "a, b"]}
    with pytest.raises(khumbu.UserError, match=r'^--set train.epoch=3: unknown setting "train.epoch"'):
        khumbu.run_recipe(REPOSITORY_ROOT, settings, work_dir=tmp_path, submit=False)
    with pytest.raises(khumbu.UserError, match="has no run"):
        khumbu.run_recipe(tmp_path)


def test_commands_do_not_overwrite_unrelated_files(tmp_path, cli):
    text_path = tmp_path / "text.txt"
    report_path = tmp_path / "report.txt"
    lm_path = tmp_path / "lm.arpa"
    text_path.write_text("a b\n")
    report_path.write_text("a b\n")
    khumbu.train_lm(["a b"], lm_path)
    khumbu.train_lm(text_path, lm_path)
    assert "is not an ARPA file" in cli("lm", "train", lm_path, text_path).stderr
    assert "is not an ARPA file" in cli("lm", "prune", lm_path, text_path, "--size=3").stderr
    assert "the import would replace" in cli("data", "import", tmp_path, tmp_path).stderr
    assert text_path.read_text() == "a b\n"
    assert report_path.read_text() == "a b\n"


@pytest.mark.parametrize("repeat_count", [1, 2000])
def test_score_suggests_normalization_only_for_case_and_punctuation_errors(caplog, repeat_count):
    references = ["GOOD DAY TO YOU " * repeat_count]
    assert khumbu.score(references, ["GOOD WAY TO YOU " * repeat_count])["errors"] == repeat_count
    assert "--normalize basic" not in caplog.text
    khumbu.score(references, ["Good day to you. " * repeat_count])
    assert "--normalize basic" in caplog.text
