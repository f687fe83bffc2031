"""Checks the documentation's links, and runs its shell and Python examples and those in --help.

Each example runs in a directory that contains the files that the examples refer to.
"""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict

import click
import numpy as np
import pytest
import soundfile
from recipes import TINY_MODEL_SETTINGS, run_recipe
from support import REPOSITORY_ROOT

from khumbu.audio.io import read_audio
from khumbu.cli.main import main
from khumbu.corpus.cuts import read_cuts
from khumbu.corpus.datasets.synthetic import synthesize_corpus

DOCUMENTATION_PAGES = [
    REPOSITORY_ROOT / "README.md",
    REPOSITORY_ROOT / "CONTRIBUTING.md",
    *sorted(REPOSITORY_ROOT.glob("docs/*.md")),
]
SKIPPED_EXAMPLE_PATTERN = re.compile(
    r"openai/|https:|/corpora/|arecord|--submit|\.manifests|khumbu (recipe|stage|run) "
)
"""Examples that require the network, a corpus, a microphone, a cluster or a running recipe. Other tests cover them."""


def iterate_commands(command=main, command_path="khumbu"):
    """Yield `(command_path, command)` for `command` and, recursively, each of its subcommands that is not hidden."""
    yield command_path, command
    if not isinstance(command, click.Group):
        return
    for name in command.list_commands(None):
        subcommand = command.get_command(None, name)
        if not subcommand.hidden:
            yield from iterate_commands(subcommand, f"{command_path} {name}")


def get_help_example(command):
    """Return the text after "Example: " in the command's help, with a trailing space to delimit its last word."""
    return command.help.partition("Example: ")[2].strip() + " "


def test_every_command_has_example_and_flags_are_consistent_across_commands():
    definitions_by_flag = defaultdict(set)
    for command_path, command in iterate_commands():
        assert f"{command_path} " in get_help_example(command), command_path
        options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
        for option in options:
            assert option.help, (command_path, option.name)
            definitions_by_flag[option.opts[0]].add((option.is_flag, option.name))
    inconsistent_flags = [flag for flag, definitions in definitions_by_flag.items() if len(definitions) > 1]
    # --weight is one interpolation weight in `lm interpolate`, but NAME=VALUE pairs in `transcribe`.
    assert inconsistent_flags == ["--weight"]


@pytest.mark.parametrize(
    "script_path",
    [
        REPOSITORY_ROOT / "run.sh",
        *REPOSITORY_ROOT.glob("egs/*/run.sh"),
        *REPOSITORY_ROOT.glob("steps/*.sh"),
        REPOSITORY_ROOT / "utils/setup.sh",
        *REPOSITORY_ROOT.glob("utils/[rs]*.py"),
    ],
    ids=lambda path: str(path.relative_to(REPOSITORY_ROOT)),
)
def test_script_help_contains_example(script_path):
    help_text = subprocess.check_output([script_path, "--help"], text=True)
    assert re.search(f"^Example: .*{script_path.name}", help_text, re.MULTILINE)


def read_heading_anchors(page_path):
    """Return the anchor that GitHub generates for each heading of a Markdown file."""
    headings = re.findall(r"^#+ (.*)", page_path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_relative_links_and_anchors_resolve():
    page_paths = [*DOCUMENTATION_PAGES, REPOSITORY_ROOT / "CHANGELOG.md", *REPOSITORY_ROOT.glob("egs/*/RESULTS.md")]
    for page_path in page_paths:
        for relative_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page_path.read_text()):
            target_path = page_path.parent / relative_path if relative_path else page_path
            assert target_path.exists(), (page_path, relative_path)
            if anchor:
                assert anchor in read_heading_anchors(target_path), (page_path, anchor)


def write_example_inputs(directory, cuts):
    """Write the audio files, tables and transcripts that the examples refer to, using the utterances of `cuts`."""
    recordings_directory = directory / "recordings"
    recordings_directory.mkdir()
    for cut in cuts:
        shutil.copy(cut.audio_path, recordings_directory)
        (recordings_directory / f"{cut.id}.txt").write_text(cut.text)

    table_rows = [f"{cut.audio_path},{cut.text},{cut.speaker},none\n" for cut in cuts]
    contents_by_file_names = {
        ("clips.csv", "corpus.csv"): "audio,sentence,speaker,accent\n" + "".join(table_rows),
        ("text.txt", "dev.txt"): "".join(f"{cut.text}\n" for cut in cuts),
        ("talk.txt",): cuts[0].text,
        ("REF", "HYP", "HYP_A", "HYP_B", "ref.txt", "hyp.txt"): "".join(f"{cut.id} {cut.text}\n" for cut in cuts),
    }
    for file_names, content in contents_by_file_names.items():
        for file_name in file_names:
            (directory / file_name).write_text(content)

    samples, _ = read_audio(cuts[0].audio_path)
    for file_name in "clip.wav", "new.wav", "a.wav", "talk.mp3", "talk.mp4":
        soundfile.write(directory / file_name, samples, 16000, format="WAV")


def copy_recipe_outputs(directory):
    """Copy files of the finished recipe run in `directory` to the paths by which the examples refer to them."""
    destinations_by_source = {
        "exp/default/model": ["MODEL", "path/to/model"],
        "exp/default": ["exp/longer", "exp/streaming"],
        "corpus/test/paul": ["download/test/paul"],
        "exp/default/onnx": ["onnx"],
        "exp/default/scoring/test/recogs-test-ctc-beam.txt": ["recogs-test-greedy_search.txt"],
        "data/lm/word.arpa": ["lm.arpa", "domain.arpa"],
    }
    for source, destinations in destinations_by_source.items():
        source_path = directory / source
        for destination in destinations:
            destination_path = directory / destination
            destination_path.parent.mkdir(parents=True, exist_ok=True)
            if source_path.is_dir():
                shutil.copytree(source_path, destination_path)
            else:
                shutil.copy(source_path, destination_path)
    (directory / "onnx/results.json").unlink()
    for file_name in "general.arpa.gz", "big.arpa.gz":
        with (directory / file_name).open("wb") as file:
            subprocess.run(["gzip", "-c", directory / "lm.arpa"], stdout=file, check=True)


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """A work directory with a trained tiny model and every file that the examples refer to."""
    work_directory = tmp_path_factory.mktemp("examples") / "work"
    corpus_directory = work_directory / "corpus"
    synthesize_corpus(corpus_directory, {"train": 24, "dev": 3, "test": 8})
    settings = [*TINY_MODEL_SETTINGS, "model.causal=true", "decode.methods=[ctc-greedy, ctc-beam]"]
    run_recipe(work_directory, "--corpus-dir", corpus_directory, "--stop-stage", 9, settings=settings)
    cuts = list(read_cuts(work_directory / "data/manifests/cuts_train.jsonl.gz"))
    write_example_inputs(work_directory, cuts)
    copy_recipe_outputs(work_directory)
    shutil.rmtree(corpus_directory / "dev")
    return work_directory


def collect_examples():
    """Yield the pytest parameters `(example, is_python)` for each example in the documentation and in --help."""
    for page_path in DOCUMENTATION_PAGES:
        text = page_path.read_text()
        for python_block in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            yield pytest.param(python_block, True, id=page_path.stem)
        text_without_fenced_blocks = re.sub(r"(?s)```.*?```", "", text)
        for indented_block in re.findall(r"(?:^    .*\n)+", text_without_fenced_blocks, re.MULTILINE):
            contains_command = re.search(r"^    (\$ )?(khumbu |\S*run\.sh )", indented_block, re.MULTILINE)
            if contains_command and "tests/run.sh" not in indented_block:
                yield pytest.param(indented_block, False, id=page_path.stem)
    for command_path, command in iterate_commands():
        example = get_help_example(command)
        if not SKIPPED_EXAMPLE_PATTERN.search(example):
            test_id = command_path.removeprefix("khumbu ").replace(" ", "-")
            yield pytest.param(example, False, id=test_id)


def run_shell_command(command_line, cli):
    """Run a `khumbu` or run.sh command, without its [optional] arguments, redirections and pipes. Ignore other lines.

    run.sh runs with --dry-run, because other tests run complete recipes.
    """
    plain_command = re.sub(r"(?<= )\[[^\]]*\]+|[>|].*", "", command_line)
    words = shlex.split(plain_command, comments=True)
    if not words:
        return
    program, *arguments = words
    if program == "khumbu":
        result = cli(*arguments)
        assert result.exit_code == 0, f"{command_line}\n{result.output}"
    elif program.endswith("run.sh"):
        script_path = program if os.path.exists(program) else REPOSITORY_ROOT / program  # noqa: PTH110
        subprocess.run([script_path, *arguments, "--dry-run", "--work-dir=dry-run"], check=True)
        if program.startswith("my-recipe"):
            shutil.copytree("exp", "my-recipe/exp")


def run_shell_example(example, cli):
    for line in example.replace("$ ", "").splitlines():
        if SKIPPED_EXAMPLE_PATTERN.search(line):
            continue
        for command_line in line.split("&&"):
            run_shell_command(command_line, cli)


@pytest.mark.slow
@pytest.mark.parametrize(("example", "is_python"), list(collect_examples()))
def test_example_runs_without_error(example_directory, tmp_path, cli, monkeypatch, request, example, is_python):
    work_directory = shutil.copytree(example_directory, tmp_path / "work")
    monkeypatch.setenv("KHUMBU_PYTHON", sys.executable)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if "pretrained.pt" in example:
        icefall_directory = request.getfixturevalue("shared") / "icefall/an4"
        shutil.copy(icefall_directory / "pretrained.pt", work_directory / "exp")
        (work_directory / "data/lang_bpe_500").symlink_to(icefall_directory)
    text_before_recipe_use = example.partition("my-recipe/")[0]
    requires_existing_recipe = "my-recipe/" in example and "new" not in text_before_recipe_use
    if requires_existing_recipe:
        shutil.copytree(example_directory, work_directory / "my-recipe")
    with contextlib.chdir(work_directory):
        if is_python:
            samples, _ = read_audio(work_directory / "clip.wav")
            exec(example, {"samples": samples, "microphone": np.array_split(samples, 5)})
        else:
            run_shell_example(example, cli)
