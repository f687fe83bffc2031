"""End-to-end tests of run.sh on a small synthetic corpus."""

import fcntl
import json
import shutil
import subprocess
import sys

import jiwer
import numpy as np
import pytest
from browser import open_in_browser
from recipes import TINY_MODEL_SETTINGS, read_results, run_recipe
from support import REPOSITORY_ROOT, run_sclite, write_librispeech_subset

import khumbu
from khumbu.audio.io import read_audio, resample_audio
from khumbu.base.errors import UserError
from khumbu.corpus.datasets.synthetic import VOCABULARY, synthesize_corpus
from khumbu.text.transcripts import read_transcripts

CONVERGING_MODEL_SETTINGS = [
    "model.light.dim=48",
    "model.light.layers=3",
    "train.epochs=24",
    "train.batch_seconds=15",
]
METHODS = [
    "ctc-greedy",
    "ctc-beam",
    "ctc-beam-rescore",
    "ctc-beam-lm-rescore-neural",
    "rnnt-greedy",
    "rnnt-beam-tokenlm-lodr",
]
SETTINGS = [*CONVERGING_MODEL_SETTINGS, "lm.neural_dim=16", f"decode.methods=[{', '.join(METHODS)}]"]
PHONE_MODEL_SETTINGS = [
    *CONVERGING_MODEL_SETTINGS,
    "tokens.unit=phone",
    "tokens.lexicon=lexicon",
    "model.light.stride=3",
]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus") / "my $corpus JOB"
    synthesize_corpus(directory, {"train": 156, "dev": 12, "test": 16})
    return directory


@pytest.fixture(scope="module")
def completed_run(tmp_path_factory, corpus):
    """The work directory of a run of all ten stages."""
    work_directory = tmp_path_factory.mktemp("run") / "it's a $work dir JOB"
    stages, output = run_recipe(work_directory, "--corpus-dir", corpus, "--stop-stage", 9, settings=SETTINGS)
    assert stages == list(range(10))
    assert "| test | rnnt-greedy" in output
    return work_directory


@pytest.fixture
def work_directory(completed_run, tmp_path):
    """A copy of `completed_run`, which also tests that a work directory can be moved."""
    return shutil.copytree(completed_run, tmp_path / "moved")


def read_references(corpus, split_name):
    references = {}
    for path in corpus.glob(f"{split_name}/*/*/*.txt"):
        references |= read_transcripts(path)
    return references


def read_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


def test_reported_wer_matches_jiwer(completed_run, corpus):
    references = read_references(corpus, "test")
    rows = read_results(completed_run)
    for method in METHODS:
        hypotheses = read_transcripts(completed_run / "exp/default/decode/test" / method / "text")
        ordered_hypotheses = [hypotheses[utterance_id] for utterance_id in references]
        expected_wer = 100 * jiwer.wer(list(references.values()), ordered_hypotheses)
        row = rows["test", method]
        assert row["wer"] == pytest.approx(expected_wer, abs=1e-3)
        assert row.get("oracle_wer", 0) <= row["wer"]
    assert rows["dev", "ctc-beam-lm-rescore-neural"]["wer"] < 70
    assert rows["dev", "ctc-beam-lm-rescore-neural"]["errors"] <= rows["dev", "ctc-beam"]["errors"]
    assert rows["dev", "ctc-beam-rescore"]["errors"] <= rows["dev", "ctc-beam"]["errors"]
    assert "on synthetic speech" in (completed_run / "exp/default/RESULTS.md").read_text()


def test_fp32_export_has_same_error_count_as_model(completed_run):
    rows = json.loads((completed_run / "exp/default/onnx/results.json").read_text())
    assert [row["precision"] for row in rows] == ["fp32", "int8"] * 2
    assert all(row["errors"] == read_results(completed_run)["test", row["method"]]["errors"] for row in rows[::2])


def test_icefall_and_trn_outputs_reproduce_error_count(completed_run, cli):
    scoring_directory = completed_run / "exp/default/scoring/test"
    row = read_results(completed_run)["test", "ctc-beam"]
    for file_names in ["recogs-test-ctc-beam.txt"], ["ref.trn", "test-ctc-beam.trn"]:
        result = cli("score", *(scoring_directory / name for name in file_names), "--json")
        assert json.loads(result.stdout)["errors"] == row["errors"]
    assert f"ctc-beam\t{row['wer']:.2f}\n" in (scoring_directory / "wer-summary-test.txt").read_text()
    assert row["wer_low"] <= row["wer"] <= row["wer_high"]
    experiment_directory = completed_run / "exp/default"
    command = ["compare", experiment_directory, experiment_directory, "--method=ctc-beam", "--method=rnnt-greedy"]
    assert json.loads(cli(*command, "--json").stdout)["a"]["errors"] == row["errors"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "sclite_arguments", ["-r ref.trn trn -h test-ctc-beam.trn trn -i rm", "-r ref.stm stm -h test-ctc-beam.ctm ctm"]
)
def test_sclite_reproduces_error_count(completed_run, sclite_arguments):
    row = read_results(completed_run)["test", "ctc-beam"]
    word_count, error_count = run_sclite(completed_run / "exp/default/scoring/test", sclite_arguments)
    assert word_count == row["words"]
    assert 0 <= error_count - row["errors"] <= 2


@pytest.mark.slow
def test_report_renders_training_curves_and_results(completed_run):
    with open_in_browser(completed_run / "exp/default/report.html") as page:
        assert page.locator("#training svg[role=img]").count() == 3
        assert page.locator("#results tbody tr").count() == len(METHODS)


def test_concatenated_recording_has_similar_wer_to_its_clips(completed_run, corpus):
    recognizer = khumbu.load(completed_run / "exp/default/model")
    clips = sorted(corpus.glob("train/*/*/*.flac"))[:40]
    references = read_references(corpus, "train")
    reference = " ".join(references[clip.stem] for clip in clips)
    recording = np.concatenate([np.pad(read_audio(clip)[0], (0, 16000)) for clip in clips])
    recording += np.random.default_rng(0).normal(0, 1e-3, len(recording))
    per_clip_wer = jiwer.wer(reference, " ".join(map(str, recognizer.transcribe(clips))))
    assert jiwer.wer(reference, recognizer.transcribe(recording).text) < per_clip_wer + 0.1


@pytest.mark.slow
def test_rerun_executes_only_stale_stages(work_directory):
    assert run_recipe(work_directory, settings=SETTINGS)[0] == []
    assert (
        run_recipe(
            work_directory, "--config", work_directory / "exp/default/config.yaml", settings=["loss.engine=builtin"]
        )[0]
        == []
    )
    original_results = read_results(work_directory)
    stages, output = run_recipe(work_directory, "--nj", 3, settings=[*SETTINGS, "decode.paths=50"])
    assert stages == [7, 8]
    assert "because decode.paths changed from 100 to 50" in output
    assert read_results(work_directory) == original_results


def test_trained_model_is_never_overwritten(work_directory):
    original_times = read_modification_times(work_directory)
    output = run_recipe(work_directory, settings=[*SETTINGS, "tokens.size=40"], expect_failure=True)[1]
    assert "tokens.size changed from None to 40" in output
    assert "another --name" in output
    assert read_modification_times(work_directory) == original_times


def test_different_corpus_is_rejected_before_any_write(work_directory, corpus, tmp_path):
    other_corpus = shutil.copytree(corpus, tmp_path / "other")
    shutil.rmtree(next(other_corpus.glob("train/*")))
    original_times = read_modification_times(work_directory)
    output = run_recipe(work_directory, "--corpus-dir", other_corpus, settings=SETTINGS, expect_failure=True)[1]
    assert "other is not a copy of its corpus" in output
    assert read_modification_times(work_directory) == original_times
    assert run_recipe(work_directory, "--config", work_directory / "exp/default/config.yaml")[0] == []


def test_report_omits_audio_and_readmes_describe_model_contents(completed_run):
    assert '"audio":' not in (completed_run / "exp/default/report.html").read_text()
    assert "training transcripts can be reconstructed" in (completed_run / "exp/default/model/README.md").read_text()
    lm_readme = (completed_run / "exp/default/model/lm/README.md").read_text()
    assert "unpruned 4-grams of the training transcripts" in lm_readme
    assert all(path.name in lm_readme for path in completed_run.glob("exp/default/model/lm/*.lm"))


@pytest.mark.slow
def test_missing_output_is_reported_and_rebuilt_without_retraining(work_directory):
    next(work_directory.glob("data/fbank/dev.*.f16")).unlink()
    shutil.rmtree(work_directory / "exp/default/checkpoints")
    output = run_recipe(work_directory, "--stage", 7, settings=SETTINGS, expect_failure=True)[1]
    assert "--stage 7 needs stage 2 (features), but data/fbank/dev." in output
    assert run_recipe(work_directory, "--nj", 1, settings=SETTINGS)[0] == [2]


def test_concurrent_run_is_rejected(work_directory):
    with (work_directory / ".khumbu/lock").open() as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        assert "another run is using it" in run_recipe(work_directory, settings=SETTINGS, expect_failure=True)[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--stag", "3"], "Unknown option --stag"),
        (["--nj", "0"], "--nj must be"),
        (["--set", "train.epoch=3"], 'Did you mean "train.epochs"'),
        (["--corpus-dir", "nowhere"], "nowhere: no such corpus directory"),
        (["--corpus-dir", "."], 'contains no part "train"'),
        (["--set", "lm.text=nothing.txt"], "nothing.txt: no such file"),
        (["--set", "decode.baselines=nowhere"], "Correct decode.baselines"),
        (["--set", "tokens.lexicon=lexicon.txt"], "tokens.lexicon has no effect without tokens.unit: phone"),
        (["--set", "decode.chunk_ms=320"], "cannot stream: it is not causal"),
        (["--stage", "5"], "needs stage 0 (download), but it has not run"),
    ],
)
def test_invalid_option_prints_one_error(tmp_path, options, message):
    output = run_recipe(tmp_path / "work", *options, expect_failure=True)[1]
    assert output.count("Error: ") == 1
    assert message in output


def test_unreadable_audio_is_excluded_from_train_and_fatal_in_test(tmp_path):
    for part, utterance_count in ("train", 30), ("dev", 2), ("test", 2):
        write_librispeech_subset(tmp_path / "corpus" / part, ["A B"] * utterance_count, 0.3)
    (tmp_path / "corpus/train/train3/0/train3-0-0.flac").write_text("not audio")
    options = ["--corpus-dir", tmp_path / "corpus", "--stop-stage", 1]
    assert "Excluded, unreadable: train3-0-0" in run_recipe(tmp_path / "work", *options)[1]
    (tmp_path / "corpus/test/test1/0/test1-0-0.flac").unlink()
    assert "test1-0-0.flac: no such audio file" in run_recipe(tmp_path / "work", *options, expect_failure=True)[1]
    assert (tmp_path / "work/data/manifests/cuts_test.jsonl.gz").exists()


def test_copied_model_reproduces_stage_7_hypotheses(completed_run, corpus, tmp_path, cli):
    model_directory = shutil.copytree(completed_run / "exp/default/model", tmp_path / "model")
    rows = read_results(completed_run)
    # The default method is read from the ranking, because several methods may tie on dev.
    default_method = json.loads((model_directory / "decoding.json").read_text())["ranking"][0]
    assert rows["dev", default_method]["errors"] == min(rows["dev", method]["errors"] for method in METHODS)
    for method, options in (default_method, []), ("rnnt-beam-tokenlm-lodr", ["--method", "rnnt-beam-tokenlm-lodr"]):
        output_lines = cli("transcribe", model_directory, corpus / "test", *options).stdout.splitlines()
        expected_lines = (completed_run / "exp/default/decode/test" / method / "text").read_text().splitlines()
        assert len(output_lines) == 16
        assert set(output_lines) == set(expected_lines)


def test_json_output_contains_timestamps_confidences_and_nbest(completed_run, corpus, cli):
    clip = next(corpus.glob("train/*/*/*.flac"))
    result = json.loads(
        cli("transcribe", completed_run / "exp/default/model", clip, "--method=ctc-beam", "--format=json").stdout
    )
    assert [word["text"] for word in result["words"]] == result["text"].split() != []
    times = [time for word in result["words"] for time in (word["start"], word["end"])]
    assert times == sorted(times)
    assert times[-1] <= len(read_audio(clip)[0]) / 16000 + 0.04
    assert all(0 < token["confidence"] <= 1 for token in result["tokens"])
    assert result["nbest"][0]["text"] == result["text"]
    assert len(result["nbest"]) > 1


def test_python_api_accepts_paths_and_arrays(completed_run, corpus):
    recognizer = khumbu.load(completed_run / "exp/default/model")
    clip = next(corpus.glob("train/*/*/*.flac"))
    samples = read_audio(clip)[0]
    inputs = [str(clip), samples, (samples * 32768).astype("i2"), (resample_audio(samples, 16000, 48000), 48000)]
    assert {result.text for result in recognizer.transcribe(inputs)} == {recognizer.transcribe(clip).text}
    short_results = recognizer.transcribe([np.zeros(0), np.zeros(1)], method="ctc-greedy")
    assert [result.text for result in short_results] == ["", ""]
    with pytest.raises(UserError, match="one channel"):
        recognizer.transcribe(np.zeros((2, 100)))


def test_external_lm_and_hotwords_bias_the_search(completed_run, corpus, tmp_path, cli):
    def transcribe_words(*options):
        result = cli("transcribe", completed_run / "exp/default/model", corpus / "test", "--method=ctc-beam", *options)
        assert result.exit_code == 0, result.output
        return [word for line in result.stdout.splitlines() for word in line.split()[1:]]

    lm_vocabulary = VOCABULARY[:10]
    hotwords = VOCABULARY[10:]
    (tmp_path / "text").write_text("\n".join(lm_vocabulary).lower())
    cli("lm", "train", tmp_path / "text", tmp_path / "lm.arpa", "--order", 1)
    baseline_words = transcribe_words()
    fusion_words = transcribe_words("--lm", tmp_path / "lm.arpa", "--weight=lm_weight=2")
    # Fractions are compared, because a high LM weight also merges or deletes out-of-vocabulary words.
    assert np.isin(fusion_words, lm_vocabulary).mean() > 2 * np.isin(baseline_words, lm_vocabulary).mean()
    (tmp_path / "hotwords").write_text("\n".join(hotwords).lower())
    biased_words = transcribe_words("--hotwords", tmp_path / "hotwords")
    assert sum(word in hotwords for word in biased_words) > sum(word in hotwords for word in baseline_words)


def test_transcribe_continues_after_unreadable_file(completed_run, corpus, tmp_path, cli):
    (tmp_path / "bad.wav").write_text("no")
    clip = next(corpus.glob("test/*/*/*.flac"))
    result = cli("transcribe", completed_run / "exp/default/model", tmp_path / "bad.wav", clip)
    assert result.exit_code == 1
    assert result.stdout.split()[0] == clip.stem
    assert "bad.wav: cannot be read as audio" in result.stderr
    assert "is not a model directory" in cli("transcribe", completed_run / "exp/typo", clip).stderr


@pytest.mark.k2
def test_recipe_trains_and_decodes_with_k2(tmp_path, corpus):
    methods = "ctc-greedy", "ctc-hlg", "ctc-hlg-nbest", "ctc-hlg-lattice", "rnnt-fast-beam", "rnnt-fast-beam-lg"
    settings = [*CONVERGING_MODEL_SETTINGS, "loss.engine=k2", f"decode.methods=[{', '.join(methods)}]"]
    assert "k2 loss engine" in run_recipe(tmp_path / "work", "--corpus-dir", corpus, settings=settings)[1]
    wers = {method: read_results(tmp_path / "work")["dev", method]["wer"] for method in methods}
    assert max(wers["ctc-hlg-nbest"], wers["ctc-hlg-lattice"]) <= wers["ctc-hlg"] < min(50, wers["ctc-greedy"])
    assert wers["rnnt-fast-beam-lg"] < 90


def write_spelling_lexicon(path, words):
    """Write a lexicon in which a word's phones are its letters, with a variant that lacks the last."""
    path.write_text("".join(f"{word} {' '.join(word)}\n{word}(2) {' '.join(word[:-1])}\n" for word in words))


@pytest.mark.k2
def test_recipe_decodes_phones_with_hlg(tmp_path, corpus, cli):
    write_spelling_lexicon(tmp_path / "lexicon", VOCABULARY)
    settings = [*PHONE_MODEL_SETTINGS, "model.heads=ctc", "decode.methods=[ctc-hlg, ctc-hlg-lattice]"]
    run_recipe(tmp_path / "work", "--corpus-dir", corpus, settings=settings)
    assert read_results(tmp_path / "work")["dev", "ctc-hlg-lattice"]["wer"] < 50
    output_lines = cli("transcribe", tmp_path / "work/exp/default/model", corpus / "dev").stdout.splitlines()
    assert set() < {word for line in output_lines for word in line.split()[1:]} <= set(VOCABULARY)


@pytest.mark.slow
def test_recipe_trains_and_decodes_phones_with_every_head(tmp_path, corpus, cli):
    write_spelling_lexicon(tmp_path / "lexicon", [word for word in VOCABULARY if word != "NINE"])
    settings = [*PHONE_MODEL_SETTINGS, "model.heads=[ctc, rnnt, hmm]", "loss.engine=builtin", "decode.beam=2"]
    output = run_recipe(tmp_path / "work", "--corpus-dir", corpus, "--stop-stage", 9, settings=settings)[1]
    assert "G2P added 1 words" in output
    assert "the model outputs phones" in output
    results = read_results(tmp_path / "work")
    for head in "ctc", "rnnt", "hmm":
        assert results["dev", f"{head}-beam-lm"]["wer"] < 50

    model_directory = tmp_path / "work/exp/default/model"
    printed_lines = cli("transcribe", model_directory, corpus / "test", "--method=hmm-beam-lm").stdout.splitlines()
    decoded_lines = (tmp_path / "work/exp/default/decode/test/hmm-beam-lm/text").read_text().splitlines()
    assert set(printed_lines) == set(decoded_lines)

    recognizer = khumbu.load(model_directory)
    clip_path = min(corpus.glob("train/*/*/*.flac"))
    transcript = recognizer.transcribe(clip_path, method="hmm-beam-lm")
    recognizer.loaded_model.model.ctc = None  # Alignment then uses the HMM head.
    aligned_words = recognizer.align(clip_path, transcript.text).words
    assert aligned_words
    for decoded_word, aligned_word in zip(transcript.words, aligned_words, strict=True):
        assert aligned_word.start < decoded_word.end
        assert decoded_word.start < aligned_word.end


@pytest.mark.kaldifeat
def test_recipe_extracts_features_with_kaldifeat(tmp_path, corpus):
    run_recipe(tmp_path / "work", "--corpus-dir", corpus, settings=[*TINY_MODEL_SETTINGS, "decode.methods=ctc-greedy"])
    assert "Features: kaldifeat" in (tmp_path / "work/exp/default/RESULTS.md").read_text()
    settings = [*TINY_MODEL_SETTINGS, "decode.methods=ctc-greedy", "features.extractor=lhotse"]
    assert run_recipe(tmp_path / "work", settings=settings)[0] == []


def test_second_process_uses_cached_numba_kernels(completed_run, corpus):
    code = """if True:
        import sys, khumbu, numba.core.event
        with numba.core.event.install_recorder("numba:compile") as recorder:
            for method in sys.argv[3:]:
                khumbu.load(sys.argv[1]).transcribe(sys.argv[2], method=method)
        print(len(recorder.buffer))
    """
    command = [sys.executable, "-c", code, completed_run / "exp/default/model", next(corpus.rglob("*.flac")), *METHODS]
    # The first call fills the cache, because the recipe compiled only the single-threaded kernels.
    subprocess.check_output(command, cwd=REPOSITORY_ROOT / "src")
    assert subprocess.check_output(command, cwd=REPOSITORY_ROOT / "src") == b"0\n"
