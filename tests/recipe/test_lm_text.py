"""Dev and test text is excluded from estimated LMs, and READMEs list the sources of each LM."""

import gzip
import logging
import shutil
from collections import Counter
from dataclasses import replace

import pytest
from support import make_character_tokenizer

from khumbu.config.loader import override_settings
from khumbu.config.recipe import Config
from khumbu.corpus.cuts import Cut, get_manifest_path, write_cuts
from khumbu.lm.held_out import HeldOutText
from khumbu.lm.sampling import sample_sentences
from khumbu.recipe.checks.relocation import describe_corpus_change
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.stage_table import LM, MANIFESTS, STAGES, TOKENS
from khumbu.recipe.stages.lm import make_lms
from khumbu.recipe.stages.model_readme import write_lm_readme

LONG_SENTENCE = "the quick brown fox jumps over the lazy dog near the river"
TRANSCRIPTS = {
    "long": LONG_SENTENCE.upper(),
    "medium": "we'll meet at the café",
    "utt-3": "go north",
    "short": "thank you",
    "chinese": "今天天气很好我们去公园散步",
    "empty": "",
}
HELD_OUT_TEXT = HeldOutText(TRANSCRIPTS.items(), ["thank you", LONG_SENTENCE])


@pytest.mark.parametrize(
    "line",
    [
        LONG_SENTENCE,
        "Go, north!",
        "<s> go [noise] north </s>",
        "utt-3 go north",
        "clips/3.wav\tgo north",
        "clips/3.wav,go north",
        "He paused. Go north. Then he left.",
        "she said we’ll meet at the cafe\u0301 and left",
        "and then quick brown fox jumps over the lazy dog barked",
        "jumps over the lazy dog",
        "今天 天气 很好，我们 去 公园 散步。",
        "他说今天天气很好我们去公园散步然后走了",
    ],
)
def test_lines_with_held_out_text_are_detected(line):
    assert line in HELD_OUT_TEXT


@pytest.mark.parametrize(
    "line", ["thank you", "we go north today", "go", "the quick brown fox jumps high", "今天天气很好吗", "...", "7"]
)
def test_coincidental_overlaps_are_not_detected(line):
    assert line not in HELD_OUT_TEXT


def write_manifest(experiment, split_name, texts):
    cuts = [
        Cut.from_file(f"{split_name}{index}", experiment.work_directory / "a.wav", (16000, 16000, 1), text, None)
        for index, text in enumerate(texts)
    ]
    write_cuts(get_manifest_path(experiment.get_output_directory(MANIFESTS), split_name), cuts)


@pytest.fixture
def experiment(tmp_path):
    settings = {"lm.text": [tmp_path / "text.gz"], "decode.methods": ["ctc-beam-lm-tokenlm-rescore"]}
    experiment = Experiment(tmp_path, override_settings(Config(), settings | {"corpus.normalize": "lower"}), tmp_path)
    for split_name, texts in {"train": ["a b", "c"], "dev": ["b a d"], "test": ["c a b", "c"]}.items():
        write_manifest(experiment, split_name, texts)
    make_character_tokenizer("abcd ").save(experiment.get_output_directory(TOKENS))
    experiment.get_partial_directory(LM).mkdir()
    return experiment


def estimate_lms(experiment, text):
    experiment.config.lm.text[0].write_bytes(gzip.compress(text.encode()))
    make_lms(experiment)
    return {path.name: path.read_text() for path in experiment.get_partial_directory(LM).glob("*.arpa")}


def test_stage_4_removes_and_counts_dev_and_test_lines(experiment, caplog):
    caplog.set_level(logging.INFO, "khumbu")
    filtered_lms = estimate_lms(experiment, "B a d.\ndab\nC A B\nc\n")
    assert "text.gz: removed 2 of 4 lines that contain dev or test text" in caplog.text
    assert filtered_lms == estimate_lms(experiment, "dab\nc\n") != estimate_lms(experiment, "dab\n")
    assert filtered_lms.keys() == {"word.arpa", "rescore.arpa", "token.arpa", "lodr.arpa"}


def test_unencodable_punctuation_is_removed_from_lm_text(experiment):
    experiment = replace(experiment, config=override_settings(experiment.config, {"corpus.normalize": "none"}))
    assert estimate_lms(experiment, "“Dab,” bad-cab — d!\n") == estimate_lms(experiment, "dab bad cab d\n")


def test_changed_test_transcript_makes_stage_4_stale(experiment):
    original_hashes = STAGES[LM].compute_input_hashes(experiment)
    write_manifest(experiment, "test", ["d a b"])
    assert STAGES[LM].compute_input_hashes(experiment) != original_hashes


def test_neural_lm_samples_sorted_text_uniformly():
    sentences = [f"{letter}{index:04d}" for letter in "abcd" for index in range(2000)]
    sample = sample_sentences(sentences, lambda sentence: list(sentence.encode()), max_tokens=5000)
    assert sum(map(len, sample)) == 5000
    assert list(Counter(tokens[0] for tokens in sample).values()) == pytest.approx([250] * 4, abs=45)
    assert sample_sentences(["b", "a"], lambda sentence: [ord(sentence)], max_tokens=9) == [[98], [97]]


def test_lm_readme_lists_each_source(experiment):
    readme_path = experiment.work_directory / "README.md"
    write_lm_readme(experiment.work_directory, experiment.config, ["rescore"])
    assert "unpruned 4-grams of the training transcripts and `text.gz`" in readme_path.read_text()
    arpa_config = override_settings(experiment.config, {"lm.arpa": "/lms/big.arpa"})
    write_lm_readme(experiment.work_directory, arpa_config, ["word"])
    assert "| `word.lm` | Words: `big.arpa`. |" in readme_path.read_text()


def test_relocated_corpus_is_accepted_only_with_equal_content(experiment, tmp_path):
    def make_experiment(corpus_name):
        return replace(experiment, config=override_settings(experiment.config, {"corpus.dir": tmp_path / corpus_name}))

    (tmp_path / "old/train").mkdir(parents=True)
    (tmp_path / "old/train/text").write_text("a cat")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    (tmp_path / "new/.DS_Store").write_text("ignored")
    assert describe_corpus_change(make_experiment("old"), make_experiment("new")) is None
    assert describe_corpus_change(make_experiment("moved"), make_experiment("new")) is None
    (tmp_path / "new/train/text").write_text("a dog")
    assert "is not a copy of its corpus" in describe_corpus_change(make_experiment("old"), make_experiment("new"))
