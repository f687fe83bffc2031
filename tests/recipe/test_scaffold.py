"""`khumbu new` and the recipes that it generates."""

import json
import shutil
import subprocess

import pytest
from corpora import write_clips
from recipes import read_results, run_recipe
from support import make_tiny_config, write_noise

from khumbu.config.loader import load_config
from khumbu.config.model import FbankConfig, ModelMetadata
from khumbu.corpus.cuts import read_cuts
from khumbu.models.directory import save_model
from khumbu.models.model import Model
from khumbu.text.bpe import train_sentencepiece


def test_generated_recipe_quotes_paths_and_tracks_only_corpus_files(tmp_path, cli):
    corpus_directory = tmp_path / "it's $(my) #1: corpus"
    table = write_clips(corpus_directory, 30)
    recipe = corpus_directory / "recipe"
    table.write_text(table.read_text().replace("audio,text", "audio,$(touch injected) 'transcript'"))
    assert cli("new", recipe, "--from", table, "--columns", "text=$(touch injected) 'transcript'").exit_code == 0
    files = {str(path.relative_to(recipe)) for path in recipe.rglob("*") if path.is_file()}
    assert files == {"run.sh", "cmd.sh", "conf/recipe.yaml", "local/data.sh", ".gitignore"}
    assert "never overwritten" in cli("new", recipe, "--from", table).stderr

    def run_data_stages():
        return run_recipe(recipe, "--stop-stage", 1, recipe=recipe)

    stages, output = run_data_stages()
    assert stages == [0, 1]
    assert "from train by speaker" in output
    assert list(tmp_path.rglob("injected")) == []
    assert {cut.text for cut in read_cuts(recipe / "data/manifests/cuts_train.jsonl.gz")} >= {"cat b", "dog b"}
    (corpus_directory / "unrelated.txt").write_text("x")
    assert run_data_stages()[0] == []
    (corpus_directory / "audio/3.wav").write_text("broken")
    _, output = run_data_stages()
    assert "3.wav changed" in output
    assert "Excluded, unreadable: 3." in output


def test_generated_recipe_imports_every_source_and_preserves_symlinks(tmp_path, cli):
    table = write_clips(tmp_path / "v1", 8)
    table.write_text("id,audio,text\n" + "".join(f"{index},audio/{index}.wav,a\n" for index in range(8)))
    (tmp_path / "current").symlink_to("v1")
    rows = [
        {"id": index, "audio": str(write_noise(tmp_path / f"{index}.wav", seed=9 + index)), "text": "b"}
        for index in range(3)
    ]
    second_source = tmp_path / "it's (OPTIONS) $b.jsonl"
    second_source.write_text("\n".join(map(json.dumps, rows)))
    result = cli("new", tmp_path / "r", "--from", tmp_path / "current", "--from", second_source)
    assert "train: 11 utterances" in result.stderr
    assert 'corpus.source: "../../current"' in (tmp_path / "r/conf/recipe.yaml").read_text()
    # An exported shell function replaces the khumbu command, and prints the arguments that the script passes.
    script = 'khumbu() { printf "%s\\n" "$@"; }; export -f khumbu; "$0" prepare "$1" "$2"'
    command = ["bash", "-c", script, tmp_path / "r/local/data.sh", tmp_path / "v1", tmp_path / "out"]
    assert cli(*subprocess.check_output(command, text=True).splitlines()).exit_code == 0
    assert sorted(cut.text for cut in read_cuts(tmp_path / "out/cuts_train.jsonl.gz")) == ["a"] * 8 + ["b"] * 3


def test_fine_tuning_recipe_inherits_text_normalization(tmp_path, cli):
    tokenizer = train_sentencepiece(["A CAT THE DOG AN END B"])
    config = make_tiny_config(heads="ctc")
    metadata = ModelMetadata(model=config, features=FbankConfig())
    save_model(tmp_path / "model", Model.build(config, 80, len(tokenizer)), tokenizer, metadata)
    table = write_clips(tmp_path, 10)
    assert "is not a model directory" in cli("new", tmp_path / "r", "--from", table, "--init", tmp_path / "no").stderr
    cli("new", tmp_path / "r", "--from", table, "--init", tmp_path / "model")
    recipe_config = load_config(tmp_path / "r/conf/recipe.yaml")
    assert recipe_config.train.init == tmp_path / "model"
    assert recipe_config.corpus.normalize == "upper"
    assert recipe_config.tokens.size is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("language", "metric_name", "expected_word"), [("de", "WER", "gehört"), ("zh-CN", "CER", "教堂")]
)
def test_common_voice_recipe_completes_stage_8(shared, tmp_path, cli, language, metric_name, expected_word):
    shutil.copytree(shared / "commonvoice" / language, tmp_path / language)
    assert cli("new", tmp_path / "r", "--from", tmp_path / language).exit_code == 0
    output = run_recipe(tmp_path / "r", recipe=tmp_path / "r", settings=["train.epochs=2"])[1]
    assert f"| {metric_name} %" in " ".join(output.split())
    cuts = {
        name: list(read_cuts(tmp_path / f"r/data/manifests/cuts_{name}.jsonl.gz")) for name in ("train", "dev", "test")
    }
    assert sum(map(len, cuts.values())) == 30
    assert any(expected_word in cut.text for split_cuts in cuts.values() for cut in split_cuts)
    text = " ".join(cut.text for cut in cuts["test"])
    expected_length = len(text.split()) if metric_name == "WER" else len(text.replace(" ", ""))
    assert read_results(tmp_path / "r")["test", "ctc-greedy"]["words"] == expected_length
