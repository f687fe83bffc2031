"""Stage 1 keeps splits disjoint in speakers and audio, and detects changes in every type of source."""

import json
import os
import shutil

import lhotse
import numpy as np
import pytest
import soundfile
from corpora import run_corpus_import, write_clips, write_files
from hypothesis import given
from hypothesis import strategies as st
from support import write_noise

from khumbu.audio.io import read_audio, resample_audio
from khumbu.base.errors import UserError
from khumbu.base.files import write_json
from khumbu.config.loader import override_settings
from khumbu.config.recipe import Config
from khumbu.corpus.cuts import Cut, get_manifest_path, read_cuts, write_cuts
from khumbu.corpus.splits import compute_holdout_split
from khumbu.jobs.inputs import find_changed_input
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.stage_table import MANIFESTS
from khumbu.recipe.stages.manifests import make_manifests

HOLDOUT_FRACTIONS = {"dev": 0.1, "test": 0.1}


def run_manifest_stage(work_directory, cli, **corpus_settings):
    """Run stage 1 in this process, and return its output directory and the cuts of each split."""
    config = override_settings(Config(), {f"corpus.{key}": value for key, value in corpus_settings.items()})
    experiment = Experiment(work_directory, config, work_directory)
    output_directory = experiment.get_partial_directory(MANIFESTS)
    output_directory.mkdir(parents=True)
    if config.corpus.source:
        assert cli("data", "import", config.corpus.source, output_directory / "scratch", "--parts").exit_code == 0
    write_json(experiment.get_marker_path(MANIFESTS, "started"), {})
    make_manifests(experiment)
    cuts = {name: list(read_cuts(get_manifest_path(output_directory, name))) for name in experiment.split_names}
    return output_directory, cuts


def test_sessions_of_one_speaker_are_assigned_to_one_split(tmp_path, cli):
    for index in range(40):
        stem = f"in/speaker{index // 4}/visit{index}/clip"
        write_noise(tmp_path / f"{stem}.wav", 0.3, seed=index)
        write_files(tmp_path, {f"{stem}.txt": "words"})
    _, cuts = run_manifest_stage(tmp_path / "work", cli, source=tmp_path / "in", test_share=0.1)
    speakers = [{cut.audio_path.split("/")[-3] for cut in split_cuts} for split_cuts in cuts.values()]
    assert list(map(len, speakers)) == [8, 1, 1]
    assert len(set.union(*speakers)) == 10


def make_segment(index, speaker, recording):
    cut = Cut.from_file(f"u{index}", f"/{recording}.wav", (16000 * 1000, 16000, 1), "words", speaker)
    return cut.extract_segment(index, index + 1)


@given(st.lists(st.integers(1, 60), min_size=3, max_size=12), st.booleans())
def test_no_speaker_or_recording_is_in_two_automatic_splits(group_sizes, has_speakers):
    groups = [f"g{index}" for index, size in enumerate(group_sizes) for _ in range(size)]
    cuts = [
        make_segment(index, group, "talk") if has_speakers else make_segment(index, None, group)
        for index, group in enumerate(groups)
    ]
    split = compute_holdout_split(lambda: cuts, HOLDOUT_FRACTIONS)
    assignments = set(zip(groups, map(split.assign_split, cuts), strict=True))
    assert len(assignments) == len(group_sizes)
    assert {name for _, name in assignments} == {"train", "dev", "test"}
    if 2 * max(group_sizes) > len(groups):
        assert (f"g{np.argmax(group_sizes)}", "train") in assignments


def test_duplicate_audio_is_assigned_to_one_automatic_split(tmp_path, cli):
    rows = []
    for index in range(60):
        write_noise(tmp_path / f"{index}.wav", 0.3, seed=index // 2)
        rows.append(f"{index}.wav,words {index // 2}")
    table = write_files(tmp_path, {"t.csv": "\n".join(["audio,text", *rows])}) / "t.csv"
    output_directory, cuts = run_manifest_stage(tmp_path / "work", cli, source=table, dev_share=0.2, test_share=0.2)
    texts = [{cut.text for cut in split_cuts} for split_cuts in cuts.values()]
    assert sum(map(len, texts)) == len(set.union(*texts)) == 30
    assert "Noted, automatic split: 3 speakers are needed" in (output_directory / "report.txt").read_text()


@pytest.mark.parametrize(
    ("splits", "expected_finding"),
    [
        (("train", "dev"), ("a", "shared audio", True)),
        (("train", "test"), ("a", "shared audio", True)),
        (("dev", "test"), ("a", "shared audio", True)),
        (("test", "dev"), ("b", "shared audio", True)),
        (("test-a", "test-b"), ("b", "shared audio", False)),
    ],
)
def test_duplicate_audio_is_detected_in_every_pair_of_splits(tmp_path, splits, expected_finding):
    table = write_clips(tmp_path, 2)
    shutil.copy(write_noise(tmp_path / "a.wav", seed=9), tmp_path / "b.wav")
    rows = [f"a.wav,one,{splits[0]}", f"b.wav,two,{splits[1]}", "audio/0.wav,x,train", "audio/1.wav,y,dev"]
    table.write_text("\n".join(["audio,text,split", *rows]))
    assert run_corpus_import(table, tmp_path / "out")[1] == [expected_finding]


@pytest.mark.parametrize(("name", "sample_rate"), [("b.mp3", 44100), ("b.ogg", 16000), ("b.wav", 8000)])
def test_transcoded_duplicate_is_detected(shared, tmp_path, name, sample_rate):
    first_path, second_path = sorted((shared / "an4/wav/an4_clstk/fash").glob("cen*"))[:2]
    samples = read_audio(first_path)[0][:16000]
    soundfile.write(tmp_path / "a.wav", samples, 16000)
    soundfile.write(tmp_path / name, 0.5 * resample_audio(np.pad(samples, (800, 0)), 16000, sample_rate), sample_rate)
    soundfile.write(tmp_path / "c.wav", read_audio(second_path)[0][:16000], 16000)
    write_files(tmp_path, {"t.csv": f"audio,text,split\na.wav,One!,test\n{name},one,train\nc.wav,one,train\n"})
    assert run_corpus_import(tmp_path / "t.csv", tmp_path / "out")[1] == [("b", "shared audio", True)]


def test_overlapping_segments_are_detected_through_symlinks_and_channel_subsets(tmp_path):
    (tmp_path / "link.wav").symlink_to(write_noise(tmp_path / "a.wav", 4, channel_count=2))
    rows = ["a.wav,one,test,0,2,0,t", "link.wav,two,train,1,3,,mix", "a.wav,three,train,1,3,1,other"]
    write_files(tmp_path, {"t.csv": "\n".join(["audio,text,split,start,end,channel,id", *rows])})
    assert run_corpus_import(tmp_path / "t.csv", tmp_path / "out")[1] == [("mix", "shared audio", True)]


def write_source(directory, source_type):
    """Write a source that lists `clips/0.wav` and `clips/1.wav`, and return its path."""
    paths = ["clips/0.wav", "clips/1.wav"]
    cuts = [Cut.from_file(f"u{index}", path, (16000, 16000, 1), "words", None) for index, path in enumerate(paths)]
    files_by_type = {
        "table": {"t.csv": "audio,text\n" + "".join(f"{path},words\n" for path in paths)},
        "bare names": {"t.csv": "audio,text\n0,words\n1,words\n"},
        "absolute paths": {"t.csv": "audio,text\n" + "".join(f"{directory}/{path},words\n" for path in paths)},
        "kaldi": {"k/wav.scp": "a clips/0.wav\nb clips/1.wav\n", "k/text": "a words\nb words\n"},
        "commands": {"k/wav.scp": "a cat clips/0.wav |\nb cat clips/1.wav |\n", "k/text": "a words\nb words\n"},
        "lhotse": {"m/cuts.jsonl": "".join(cut.manifest_line for cut in cuts)},
    }
    if source_type == "directory":
        return directory
    write_files(directory, files_by_type[source_type])
    return directory / next(iter(files_by_type[source_type])).partition("/")[0]


@pytest.mark.parametrize("change", ["retarget symlink", "add clip", "rewrite clip"])
@pytest.mark.parametrize(
    "source_type", ["table", "bare names", "absolute paths", "kaldi", "commands", "lhotse", "directory"]
)
def test_changed_input_is_detected_for_every_source_type(tmp_path, cli, monkeypatch, source_type, change):
    monkeypatch.chdir(tmp_path)
    for index in 0, 1:
        write_noise(tmp_path / f"v1/{index}.wav", seed=index)
        write_files(tmp_path, {f"v1/{index}.txt": "words"})
    shutil.copytree(tmp_path / "v1", tmp_path / "v2")
    os.utime(tmp_path / "v1", (0, 0))
    if change == "add clip":
        (tmp_path / "v1/1.wav").unlink()
        os.utime(tmp_path / "v1", (0, 0))
    (tmp_path / "in").mkdir()
    (tmp_path / "in/clips").symlink_to("../v1")
    source = write_source(tmp_path / "in", source_type)
    assert cli("data", "import", source, tmp_path / "out", "--parts", "--allow-commands").exit_code == 0
    assert find_changed_input(tmp_path / "out") is None
    if change == "retarget symlink":
        (tmp_path / "in/clips").unlink()
        (tmp_path / "in/clips").symlink_to("../v2")
    else:
        write_noise(tmp_path / "v1/1.wav", 1.1)
    assert find_changed_input(tmp_path / "out")


@pytest.mark.parametrize("source_type", ["table", "bare names", "kaldi", "lhotse"])
def test_audio_directory_created_after_import_is_detected(tmp_path, cli, source_type):
    source = write_source(tmp_path / "in", source_type)
    cli("data", "import", source, tmp_path / "out", "--parts")
    assert find_changed_input(tmp_path / "out") is None
    write_noise(tmp_path / "in/clips/0.wav")
    assert find_changed_input(tmp_path / "out")


def write_external_manifests(directory):
    for seed, name in enumerate(["train", "dev", "test"]):
        path = write_noise(directory / f"audio/{name}.wav", seed=seed)
        cut = Cut.from_file(name, path, (16000, 16000, 1), "words", None)
        write_cuts(get_manifest_path(directory / "manifests", name), [cut])
    return {"manifests": directory / "manifests", "dev": ["dev"]}


def test_audio_of_external_manifests_is_tracked(tmp_path, cli):
    output_directory, _ = run_manifest_stage(tmp_path / "work", cli, **write_external_manifests(tmp_path))
    assert find_changed_input(output_directory) is None
    write_noise(tmp_path / "audio/dev.wav", 1.1)
    assert find_changed_input(output_directory) == str(tmp_path / "audio/dev.wav")


def test_truncated_audio_in_external_manifest_is_reported(tmp_path, cli):
    settings = write_external_manifests(tmp_path)
    os.truncate(tmp_path / "audio/test.wav", 16044)
    recording = lhotse.Recording.from_file(tmp_path / "audio/test.wav")
    cut = Cut.from_file("test", tmp_path / "audio/test.wav", (recording.num_samples, 16000, 1), "words", None)
    write_cuts(get_manifest_path(tmp_path / "manifests", "test"), [cut])
    with pytest.raises(UserError, match=r"test\.wav: is truncated"):
        run_manifest_stage(tmp_path / "work", cli, **settings)


def test_input_list_of_release_0_4_is_up_to_date(tmp_path):
    file_stat = write_noise(tmp_path / "a.wav").stat()
    entries = [[str(tmp_path / "a.wav"), [file_stat.st_size, file_stat.st_mtime_ns]], [str(tmp_path / "missing"), None]]
    write_files(tmp_path, {"inputs.jsonl": "\n".join(map(json.dumps, entries))})
    assert find_changed_input(tmp_path) is None
