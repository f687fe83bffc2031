"""Tests of the readers for directory trees, subtitles, TextGrid files, Kaldi directories and Lhotse manifests."""

import csv
import shlex

import lhotse
import numpy as np
import pytest
from corpora import run_corpus_import, write_clips, write_files
from lhotse.kaldi import load_kaldi_data_dir
from support import write_noise

from khumbu.audio.io import read_audio
from khumbu.base.errors import UserError
from khumbu.corpus.cuts import read_cuts
from khumbu.corpus.datasets.layouts import list_clips


def list_segments(cuts_by_id):
    """Return the sorted (start, duration, text, speaker) tuples of the cuts."""
    return sorted((cut.data["start"], round(cut.duration, 4), cut.text, cut.speaker) for cut in cuts_by_id.values())


def get_custom_fields(cut):
    return cut.data["supervisions"][0]["custom"]


def test_directory_tree_determines_speakers_splits_and_ids(tmp_path):
    audio_paths = ["train/ann/1.wav", "train/bob/1.WAV", "Test/cy/wavs/2.flac", "train/ann/3.wav", "train/ann/1.ogg"]
    for seed, audio_path in enumerate(audio_paths):
        write_noise(tmp_path / "in" / audio_path, seed=seed)
    transcripts = {
        "train/ann/1.txt": "\ufeffOne\r\nline\r\n",
        "train/bob/1.LAB": "two",
        "Test/cy/wavs/2.flac.txt": "007",
    }
    ignored_files = {"train/ann/README.txt": "x", "train/ann/._1.wav": "x"}
    write_files(tmp_path / "in", transcripts | ignored_files)
    cuts, findings = run_corpus_import(tmp_path / "in", tmp_path / "out")
    actual = {cut_id: (cut.text, cut.speaker, get_custom_fields(cut)["split"]) for cut_id, cut in cuts.items()}
    assert actual == {
        "train-ann-1": ("One line", "ann", "train"),
        "train-bob-1": ("two", "bob", "train"),
        "2": ("007", "cy", "test"),
    }
    assert findings == [("3", "no transcript", True), ("1.ogg", "unused audio", False)]


SRT_CONTENT = (
    "1\r\n00:00:00,500 --> 00:00:02,000\r\n<i>Fish</i> &\r\nchips\r\n\r\n"
    "2\r\n00:00:02,000 --> 00:00:03,000\r\n[music]\r\n"
    "3\r\n00:00:03,000 --> 00:00:04,250\r\n- 1984\r\n"
)
VTT_CONTENT = (
    "WEBVTT\n\nNOTE a\nb\n\n"
    "name\n00:00.500 --> 00:02.000 align:left\nFish &amp; <00:01.000><c>chips</c>\n\n"
    "NOTE c\n\n"
    "00:03.000 --> 00:04.250\n1984"
)
SHORT_TEXT_GRID_CONTENT = (
    'File type = "ooTextFile"\nObject class = "TextGrid"\n0 5 <exists> 2 '
    '"TextTier" "bell" 0 5 1 0.9 "ding"\n'
    '"IntervalTier" "Ann" 0 5 3\n0.5 2 "Fish & chips"\n2 3 " "\n3 4.25 "1984"\n'
)


def format_long_text_grid(intervals_by_tier):
    """Return a TextGrid in Praat's long text format. Each interval is a (start, end, text) tuple."""
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "xmin = 0", "xmax = 5", "tiers? <exists>"]
    lines += [f"size = {len(intervals_by_tier)}", "item []:"]
    for tier_number, (tier_name, intervals) in enumerate(intervals_by_tier.items(), 1):
        lines += [f"item [{tier_number}]:", 'class = "IntervalTier"', f'name = "{tier_name}"', "xmin = 0", "xmax = 5"]
        lines.append(f"intervals: size = {len(intervals)}")
        for interval_number, (start, end, text) in enumerate(intervals, 1):
            lines += [f"intervals [{interval_number}]:", f"xmin = {start}", f"xmax = {end}", f'text = "{text}"']
    return "\n".join(lines)


INTERVALS = [(0.5, 2, "Fish & chips"), (3, 4.25, "1984")]
TIMED_TRANSCRIPTS = {
    "talk.srt": SRT_CONTENT,
    "talk.en.vtt": VTT_CONTENT,
    "talk.TextGrid": SHORT_TEXT_GRID_CONTENT,
    "talk.textgrid": format_long_text_grid({"speech": INTERVALS, "phones": [(0.5, 0.6, "f")]}).encode("utf-16"),
}


@pytest.mark.parametrize("file_name", TIMED_TRANSCRIPTS)
def test_timed_transcript_segments_recording(tmp_path, file_name):
    write_noise(tmp_path / "in/talk.wav", 5)
    write_files(tmp_path / "in", {file_name: TIMED_TRANSCRIPTS[file_name], "talk.txt": "all of it"})
    for source in tmp_path / "in", tmp_path / "in" / file_name, tmp_path / "in/talk.wav":
        cuts, _ = run_corpus_import(source, tmp_path / "out")
        assert list_segments(cuts) == [(0.5, 1.5, "Fish & chips", None), (3, 1.25, "1984", None)]


def test_text_grid_tiers_are_speakers_unless_their_intervals_coincide(tmp_path):
    source = tmp_path / "in"
    write_noise(source / "talk.wav", 5)
    write_files(source, {"talk.TextGrid": format_long_text_grid({"Ann": INTERVALS[:1], "Bo": [(3, 4, 'a ""b""')]})})
    cuts, _ = run_corpus_import(source, tmp_path)
    assert list_segments(cuts) == [(0.5, 1.5, "Fish & chips", "Ann"), (3, 1, 'a "b"', "Bo")]

    write_files(source, {"talk.TextGrid": format_long_text_grid({"speech": INTERVALS, "translation": INTERVALS})})
    with pytest.raises(UserError, match="--columns text=TIER"):
        run_corpus_import(source, tmp_path)
    cuts, _ = run_corpus_import(source, tmp_path, columns={"text": "Speech"})
    assert len(cuts) == 2


KALDI_FILES = {
    "wav.scp": "r1 audio/one two.wav\nr2 audio/b.wav\n",
    "segments": "B-1 r1 0 1.1\na-1 r1 1.0 2.005\na-2 r2 0.5 -1\n",
    "text": "B-1 ONE\na-1 TWO\na-2 THREE\n",
    "utt2spk": "B-1 B\na-1 a\na-2 a\n",
    "reco2dur": "r1 2.000\nr2 1.001\n",
    "spk2gender": "a f\n",
}


@pytest.fixture
def kaldi_directory(tmp_path):
    """A Kaldi data directory whose audio paths are relative to its grandparent, `tmp_path`."""
    write_noise(tmp_path / "audio/one two.wav", 2)
    write_noise(tmp_path / "audio/b.wav", 16009 / 16000, seed=1)
    return write_files(tmp_path / "data/all", KALDI_FILES)


def test_kaldi_directory_is_imported_regardless_of_line_order(kaldi_directory, tmp_path):
    cuts, findings = run_corpus_import(kaldi_directory, tmp_path / "out")
    assert list_segments(cuts) == [(0, 1.1, "ONE", "B"), (0.5, 0.5006, "THREE", "a"), (1, 1, "TWO", "a")]
    assert cuts["a-2"].data["recording"]["num_samples"] == 16009
    assert len(cuts["a-2"].load_audio()[0]) == 8009
    assert findings == [("a-1", "shortened", False)]
    assert get_custom_fields(cuts["a-1"]) == {"gender": "f"}
    lhotse.validate(lhotse.CutSet.from_file(tmp_path / "out/cuts.jsonl.gz").to_eager(), read_data=True)

    reversed_files = {name: "\r\n\r\n".join(content.splitlines()[::-1]) for name, content in KALDI_FILES.items()}
    write_files(kaldi_directory, reversed_files)
    reimported_cuts, _ = run_corpus_import(kaldi_directory, tmp_path / "out")
    assert list(reimported_cuts.items()) == list(cuts.items())


def test_audio_commands_run_only_with_allow_commands(kaldi_directory, tmp_path, cli):
    expected_cuts, _ = run_corpus_import(kaldi_directory, tmp_path / "plain")
    marker_path = tmp_path / "executed"
    audio_command = f"echo >>{shlex.quote(str(marker_path))}; cat audio/b.wav"
    write_files(kaldi_directory, {"wav.scp": f"r1 audio/one two.wav\nr2 {audio_command} |\n"})
    for arguments in (
        ["data", "import", kaldi_directory, tmp_path / "out"],
        ["data", "check", kaldi_directory],
        ["new", tmp_path / "r", "--from", kaldi_directory],
    ):
        assert "add --allow-commands" in cli(*arguments).stderr
    assert not marker_path.exists()
    cuts, _ = run_corpus_import(kaldi_directory, tmp_path / "out", allow_commands=True)
    np.testing.assert_array_equal(cuts["a-2"].load_audio()[0], expected_cuts["a-2"].load_audio()[0])
    assert marker_path.read_text() == "\n"


def remove_speaker_prefix(utterance_id):
    return utterance_id.rpartition("#")[2]


@pytest.mark.parametrize("source_format", ["kaldi", "table"])
def test_exported_kaldi_directory_round_trips_and_loads_in_lhotse(kaldi_directory, tmp_path, cli, source_format):
    source = kaldi_directory if source_format == "kaldi" else write_clips(tmp_path, 11)
    write_noise(tmp_path / "audio/3.wav", channel_count=2, sample_rate=8000)
    cuts, _ = run_corpus_import(source, tmp_path / "out")
    export_directory = tmp_path / "exported"
    assert cli("data", "export-kaldi", tmp_path / "out", export_directory).exit_code == 0
    lines = (export_directory / "utt2spk").read_bytes().splitlines()
    assert lines == sorted(lines) == sorted(lines, key=lambda line: line.split()[::-1])

    reimported_cuts, _ = run_corpus_import(export_directory, tmp_path / "reimported")
    reimported_cuts = {remove_speaker_prefix(cut_id): cut for cut_id, cut in reimported_cuts.items()}
    _, supervision_set, _ = load_kaldi_data_dir(export_directory, 16000)
    supervisions = {remove_speaker_prefix(supervision.id): supervision for supervision in supervision_set}
    for cut_id, cut in cuts.items():
        assert (supervisions[cut_id].text, supervisions[cut_id].speaker) == (cut.text, cut.speaker)
        np.testing.assert_allclose(reimported_cuts[cut_id].load_audio()[0], cut.load_audio()[0], atol=2**-15)
    assert "never overwritten" in cli("data", "export-kaldi", tmp_path / "out", export_directory).stderr


def test_lhotse_supervision_and_cut_manifests_are_imported(tmp_path):
    recording = lhotse.Recording.from_file(write_noise(tmp_path / "a.wav", 3, channel_count=2))
    recordings = lhotse.RecordingSet([recording])
    supervisions = lhotse.SupervisionSet.from_segments(
        lhotse.SupervisionSegment(
            f"s{index}", "a", start=index, duration=1.1, channel=index, text=f"T{index}", speaker="x"
        )
        for index in (0, 1)
    )
    supervisions_directory = tmp_path / "pairs"
    cuts_directory = tmp_path / "cuts"
    supervisions_directory.mkdir()
    cuts_directory.mkdir()
    recordings_path = supervisions_directory / "my_recordings_train-a.jsonl.gz"
    recordings.to_file(recordings_path)
    supervisions.to_file(supervisions_directory / "my_supervisions_train-a.jsonl.gz")
    lhotse.CutSet.from_manifests(recordings, supervisions).to_file(cuts_directory / "my_cuts_train-a.jsonl")
    for source in supervisions_directory, cuts_directory:
        cuts, _ = run_corpus_import(source, tmp_path / "out")
        assert list_segments(cuts) == [(0, 1.1, "T0", "x"), (1, 1.1, "T1", "x")]
        assert get_custom_fields(cuts["s1"]) == {"split": "train-a"}
        np.testing.assert_array_equal(cuts["s1"].load_audio()[0], recording.load_audio(1, 1, 1.1)[0])
    reimported_cuts, _ = run_corpus_import(tmp_path / "out", tmp_path / "reimported")
    assert reimported_cuts == cuts

    recording.sources[0].type = "command"
    recording.sources[0].source = f"cat {tmp_path}/a.wav"
    lhotse.RecordingSet([recording]).to_file(recordings_path)
    with pytest.raises(UserError, match="--allow-commands"):
        run_corpus_import(supervisions_directory, tmp_path / "out")
    command_cuts, _ = run_corpus_import(supervisions_directory, tmp_path / "out", allow_commands=True)
    assert list_segments(command_cuts) == list_segments(cuts)


def test_lhotse_recipe_imports_corpus_and_reports_errors(tmp_path):
    for index in range(60):
        stem = "_".join(f"{index:08b}")
        write_noise(tmp_path / f"in/{stem}.wav", sample_rate=8000, seed=index)
    cuts, _ = run_corpus_import(tmp_path / "in", tmp_path / "out", lhotse_recipe="yesno")
    assert len(cuts) == 60
    assert cuts["0_0_0_0_0_0_1_1"].text == "NO NO NO NO NO NO YES YES"
    with pytest.raises(UserError, match='Did you mean "yesno"'):
        run_corpus_import(tmp_path / "in", tmp_path / "out", lhotse_recipe="yesnoo")
    with pytest.raises(UserError, match="recipe yesno failed"):
        run_corpus_import(tmp_path / "out", tmp_path / "out", lhotse_recipe="yesno")


def test_common_voice_and_hugging_face_layouts_determine_splits(tmp_path):
    splits = ["train", "dev", "test"]
    header = "client_id\tpath\tsentence\tup_votes\tgender\n"
    for seed, stem in enumerate([*splits, "invalidated", "validated"]):
        write_noise(tmp_path / f"cv/de/clips/{stem}.flac", seed=seed)
        write_files(tmp_path / "cv/de", {f"{stem}.tsv": f'{header}x{seed}\t{stem}.flac\t"Ja\t2\t\n'})
        write_noise(tmp_path / f"hf/{stem}/{stem}.wav", seed=seed)
    for split in splits:
        write_files(tmp_path / "hf", {f"{split}/metadata.csv": f"file_name,transcription\n{split}.wav,Ja"})
    for source in tmp_path / "cv", tmp_path / "hf":
        cuts, _ = run_corpus_import(source, tmp_path / "out")
        split_by_id = {cut_id: get_custom_fields(cut)["split"] for cut_id, cut in cuts.items()}
        assert split_by_id == {split: split for split in splits}


def test_an4_import_matches_layout_reader_in_every_format(shared, tmp_path, cli):
    an4_directory = (shared / "an4").resolve()
    parts = ("train", "test")
    cli("data", "prepare", "an4", an4_directory, tmp_path, *parts)
    expected_data = {cut.id: cut.data for part in parts for cut in read_cuts(tmp_path / f"cuts_{part}.jsonl.gz")}
    clips = [clip for part in parts for clip in list_clips("an4", an4_directory, part)]

    with (tmp_path / "an4.csv").open("w") as file:
        writer = csv.writer(file)
        writer.writerow(("path", "text", "speaker"))
        writer.writerows((clip.audio, clip.text, clip.speaker) for clip in clips)
    for file_name, field in ("wav.scp", "audio"), ("text", "text"), ("utt2spk", "speaker"):
        content = "".join(f"{clip.id} {getattr(clip, field)}\n" for clip in clips)
        write_files(tmp_path / "kaldi", {file_name: content})
    for clip in clips:
        write_files(tmp_path / "tree", {f"{clip.speaker}/{clip.id}.txt": clip.text})
        (tmp_path / f"tree/{clip.speaker}/{clip.id}.flac").symlink_to(clip.audio)

    for source_name in "an4.csv", "kaldi", "tree":
        cuts, findings = run_corpus_import(tmp_path / source_name, tmp_path / "out")
        if source_name == "tree":
            for cut in cuts.values():
                audio_source = cut.data["recording"]["sources"][0]
                audio_source["source"] = str((tmp_path / audio_source["source"]).readlink())
        assert {cut_id: cut.data for cut_id, cut in cuts.items()} == expected_data
        assert findings == []
    samples, _ = read_audio(clips[0].audio)
    assert len(samples) == expected_data[clips[0].id]["recording"]["num_samples"]


def test_non_utf8_file_name_is_excluded_and_reported(tmp_path):
    wav_content = write_noise(tmp_path / "in/a.wav").read_bytes()
    write_files(tmp_path / "in", {"caf\udce9.wav": wav_content, "caf\udce9.txt": "x", "a.txt": "y"})
    cuts, findings = run_corpus_import(tmp_path / "in", tmp_path / "out")
    assert list(cuts) == ["a"]
    assert findings == [("caf%E9", "file name", True)]
    assert "caf\\udce9.txt: contains" in (tmp_path / "out/report.txt").read_text()
