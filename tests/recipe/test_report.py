"""The output files of stage 8 for generated hypotheses. test_run.py checks those of a real run."""

import csv
import json
import re

import numpy as np
import pytest
from browser import open_in_browser
from runs import make_cuts_with_features
from support import write_noise

from khumbu.base.files import write_json, write_text
from khumbu.config.recipe import Config
from khumbu.corpus.cuts import Cut, get_manifest_path, write_cuts
from khumbu.inference.decoding.weights import TuningResult
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.results import write_results
from khumbu.recipe.stage_table import DECODE, FEATURES
from khumbu.text.transcripts import write_transcripts

HTML_INJECTION = "</script ><script >alert(1)</script ><!-- <img src=x onerror=alert(2)> $content"


def write_scored_experiment(work_directory, utterance_count, report_audio=True):
    """Run stage 8 and return the experiment directory.

    Every third hypothesis has one insertion. An additional first utterance has HTML and formula injections.
    """
    settings = {"decode": {"methods": "ctc-beam"}, "score": {"report_audio": report_audio}}
    experiment = Experiment(work_directory, Config.model_validate(settings), work_directory, "run.sh")
    rng = np.random.default_rng(0)
    (feature_cut,) = make_cuts_with_features(work_directory / "features", [(300, "ab")])
    audio_path = write_noise(work_directory / "a.wav", 3)
    references = {"=1+1<b>": HTML_INJECTION}
    hypotheses = {"=1+1<b>": "@SUM(A1) </script >"}
    for index in range(utterance_count):
        text = " ".join(f"word{word_id}" for word_id in rng.integers(9000, size=20))
        references[f"u{index}"] = text
        hypotheses[f"u{index}"] = f"{text} wrong" if index % 3 == 0 else text
    cuts = [
        Cut.from_file(cut_id, audio_path, (48000, 16000, 1), text, f"<i>{index % 7}", {"__proto__": f"-{index % 2}"})
        for index, (cut_id, text) in enumerate(references.items())
    ]
    feature_directory = experiment.get_output_directory(FEATURES)
    decode_directory = experiment.get_output_directory(DECODE)
    for split_name, split_cuts in ("dev", cuts[:9]), ("test", cuts):
        split_directory = decode_directory / split_name
        feature_cuts = (Cut(cut.data | {"features": feature_cut.features}) for cut in split_cuts)
        write_cuts(get_manifest_path(feature_directory, split_name), feature_cuts)
        write_transcripts(split_directory / "reference", {cut.id: cut.text for cut in split_cuts})
        write_transcripts(split_directory / "ctc-beam/text", {cut.id: hypotheses[cut.id] for cut in split_cuts})
        write_text(split_directory / "ctc-beam/ctm", "=1+1<b> 1 0.5 0.2 </script> 1\n")
        write_json(split_directory / "oracle_errors.json", {})
    TuningResult(["ctc-beam"]).write(decode_directory)
    write_json(feature_directory / "extractor.json", ["lhotse"])
    finding = {"set": "train", "id": HTML_INJECTION, "kind": "silent", "reason": HTML_INJECTION, "left_out": True}
    write_json(experiment.manifest_directory / "report.json", {"findings": [finding]})
    write_results(experiment)
    return experiment.directory


def read_report_data(experiment_directory):
    html = (experiment_directory / "report.html").read_text()
    return json.loads(re.search(r'type="application/json">(.*?)</script>', html)[1])


def read_clips_per_split(experiment_directory):
    return [details["clips"] for _, details in read_report_data(experiment_directory)["sets"]]


def test_html_and_spreadsheet_formulas_are_escaped(tmp_path):
    experiment_directory = write_scored_experiment(tmp_path, 30)
    assert (experiment_directory / "report.html").read_text().count("</script") == 2
    assert read_report_data(experiment_directory)["data"]["findings"][0]["reason"] == HTML_INJECTION
    for file_name in "test-ctc-beam.csv", "audit.csv":
        lines = (experiment_directory / "scoring/test" / file_name).read_text("utf-8-sig").splitlines()
        rows = list(csv.reader(lines))
        assert any(cell.startswith("'") for row in rows for cell in row)
        assert not any(cell.startswith(("=", "@", "-")) for row in rows for cell in row)


def test_report_audio_setting_controls_embedded_clips(tmp_path):
    assert list(map(len, read_clips_per_split(write_scored_experiment(tmp_path, 30)))) == [4, 11]
    assert read_clips_per_split(write_scored_experiment(tmp_path, 30, report_audio=False)) == [[], []]


def test_missing_audio_file_omits_only_its_clip(tmp_path, monkeypatch):
    monkeypatch.setattr(f"{__name__}.write_noise", lambda path, _: path)
    _, test_clips = read_clips_per_split(write_scored_experiment(tmp_path, 9))
    assert test_clips == []


@pytest.mark.slow
def test_chromium_sorts_searches_and_plays_ten_thousand_utterances(tmp_path):
    path = write_scored_experiment(tmp_path, 10_000) / "report.html"
    assert path.stat().st_size < 15e6
    with open_in_browser(path) as page:
        rows = page.locator("article")
        search_box = page.get_by_label("Search")
        assert "This file contains audio" in page.inner_text("header")
        # Several alignments have equal cost, so the position of the substitution arrow is unspecified.
        assert HTML_INJECTION in rows.first.inner_text().replace("→>", "")
        assert page.locator("img, i, main script").count() == 0
        rows.first.get_by_text("Play").click()
        page.wait_for_function("() => document.querySelector('audio').currentTime > 0.1")
        assert rows.first.locator(".words").inner_text() == "</script>"
        page.get_by_label("Sort by").select_option("fewest errors")
        assert "0 errors" in rows.first.inner_text()
        search_box.fill("U999")
        assert sorted(rows.locator("b").all_inner_texts()) == ["u999", *(f"u999{digit}" for digit in range(10))]
        page.locator("#confusions").get_by_text("wrong").click()
        assert "3,334 of 10,001" in page.inner_text("#utterances")
        page.get_by_label("Set", exact=True).select_option("dev")
        assert rows.count() == 9
    with open_in_browser(path, viewport={"width": 375, "height": 700}, color_scheme="dark") as page:
        assert page.evaluate("() => document.documentElement.scrollWidth") == 375
        assert page.evaluate("() => getComputedStyle(document.body).backgroundColor") == "rgb(17, 21, 27)"
