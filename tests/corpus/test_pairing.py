"""Tests that each transcript is paired with the correct audio, and that unused source content is reported."""

import json
from pathlib import Path

import lhotse
import numpy as np
import pytest
import soundfile
from corpora import run_corpus_import, write_clips, write_files
from support import write_noise

from khumbu.base.errors import UserError
from khumbu.corpus.clips import Clip, ReadOptions
from khumbu.corpus.readers.detection import read_source


def read_rows(source, **columns):
    """Return the rows of `source` and the sorted, distinct kinds of its notices, without probing audio."""
    notice_kinds = set()
    read_options = ReadOptions(columns, report_notice=lambda _location, kind, _reason: notice_kinds.add(kind))
    rows = list(read_source(source, read_options))
    return rows, sorted(notice_kinds)


def read_table(directory, content, **columns):
    """Write `content` as a CSV file next to an empty `a.wav`, and return its rows and notice kinds."""
    write_files(directory, {"t.csv": content, "a.wav": ""})
    return read_rows(directory / "t.csv", **columns)


def write_sidecar_pairs(directory, stems):
    """Write `STEM.wav` and `STEM.txt` for each of `stems`, and return `directory`."""
    for stem in stems:
        write_noise(directory / f"{stem}.wav", 0.5, seed=list(stem.encode()))
        write_files(directory, {f"{stem}.txt": "some words"})
    return directory


@pytest.mark.parametrize(
    ("column_names", "cell_values"),
    [
        *((column_names, "1.5,4") for column_names in (
            "Start time (s),End time (s)", "segment_start,segment_end", "from,to", "onset,offset", "start,finish",
            "t_start,t_end", "startTime,endTime", "xmin,xmax", "In,Out", "onset_s,offset_s", "start_offset,end_offset",
            "Begin Time - ss.msec,End Time - ss.msec", "offset,end", "start_in_seconds,end_in_seconds",
        )),
        ("Start [ms],End [ms]", "1500,4000"),
        ("start_time_msec,duration_msec", "1500,2500"),
        ("start_ms,end_ms", "0:01.5,0:04"),
        ("start,end", "1.5 s,4000ms"),
        ("start,end", "１．５,4"),
        ("start_ms,end_ms", '"1,500.0",4 000'),
        ("onset,dur", "1.5,2.5"),
        ("end,duration", "4,2.5"),
        ("start (min),end (min)", "0.025,0.066666666667"),
    ],
)  # fmt: skip
def test_time_columns_define_segment(tmp_path, column_names, cell_values):
    (clip,), notice_kinds = read_table(tmp_path, f"audio,text,{column_names}\na.wav,one,{cell_values}\n")
    assert (clip.start, clip.end) == pytest.approx((1.5, 4))
    assert clip.custom_fields == {}
    assert notice_kinds == []


@pytest.mark.parametrize(
    ("column_names", "expected_message"),
    [
        ("word_start,word_end", '--columns "start=word_start,end=word_end"'),
        ("start_sample,end_sample", "counts samples or frames"),
        ("start,offset", "the start could be"),
    ],
)
def test_ambiguous_time_columns_are_rejected(tmp_path, column_names, expected_message):
    content = f"audio,text,{column_names}\na.wav,one,1,2\n"
    with pytest.raises(UserError, match=expected_message):
        read_table(tmp_path, content)
    (clip,), _ = read_table(tmp_path, content, start="", end="")
    assert clip.end is None


@pytest.mark.parametrize(
    ("column_names", "cell_values", "expected_kinds"),
    [
        ("t1,t2", "1,2", ["unused column"]),
        ("timestamp,track", "1,2", ["unused column"]),
        ("Anfang,Ende", "0:01,0:02", ["unused column"]),
        ("channel,age", "TED talks,2", ["unused column"]),
        ("start,Ende", "1,2", ["open segments"]),
        ("start,end", ",2", ["open segments"]),
        ("gender,up_votes", "f,2", []),
    ],
)
def test_unused_time_and_channel_columns_are_reported(tmp_path, column_names, cell_values, expected_kinds):
    _, notice_kinds = read_table(tmp_path, f"audio,text,{column_names}\na.wav,one,{cell_values}\n")
    assert notice_kinds == expected_kinds


def test_conflicting_transcripts_of_one_recording_are_reported(tmp_path):
    table_path = write_clips(tmp_path, 3)
    rows = ["audio/0.wav,the first words,a,0", "audio/0.wav,nothing similar,b,1", "audio/0.wav,The first word,c,2"]
    table_path.write_text("\n".join(["audio,text,id,Anfang", *rows]))
    _, findings = run_corpus_import(table_path, tmp_path / "out")
    assert findings == [("b", "conflicting transcripts", True), ("c", "conflicting transcripts", False)]


def test_declared_duration_mismatch_is_reported(tmp_path):
    table_path = write_clips(tmp_path, 2)
    table_path.write_text("audio,text,duration\naudio/0.wav,one,1.02\naudio/1.wav,two,9.9\n")
    _, findings = run_corpus_import(table_path, tmp_path / "out")
    assert findings == [("1", "duration mismatch", False)]


@pytest.mark.parametrize("cell_values", [("0", "1"), ("A", "B"), ("left", "Right"), ("1", "2"), ("0.0", "1.0")])
def test_channel_column_selects_channel(tmp_path, cell_values):
    samples, _ = soundfile.read(write_noise(tmp_path / "call.wav", channel_count=2), dtype="float32")
    write_files(
        tmp_path, {"t.csv": f"audio,text,channel\ncall.wav,one,{cell_values[0]}\ncall.wav,two,{cell_values[1]}\n"}
    )
    cuts, findings = run_corpus_import(tmp_path / "t.csv", tmp_path / "out")
    expected_kinds = ["channel numbering"] if cell_values[0] == "1" else []
    assert [kind for _, kind, _ in findings] == expected_kinds
    for channel in 0, 1:
        np.testing.assert_array_equal(cuts[f"call-ch{channel}"].load_audio()[0], samples[:, channel])


def test_nonzero_channel_of_mono_file_is_imported_and_reported(tmp_path):
    table_path = write_clips(tmp_path, 2)
    table_path.write_text("audio,text,channel\naudio/0.wav,one,0\naudio/1.wav,two,1\n")
    cuts, findings = run_corpus_import(table_path, tmp_path / "out")
    assert len(cuts) == 2
    assert findings == [("1", "mono audio", False)]


def test_sidecar_transcripts_and_nested_table_are_both_imported(tmp_path):
    source = write_sidecar_pairs(tmp_path / "in", [*"abcdef", "extra/g"])
    write_noise(source / "extra/unlisted.wav")
    write_files(source, {"extra/metadata.csv": "file_name,text\ng.wav,listed\n", "x/metadata.json": "{\n}"})
    write_files(source, {"more/list.csv": "audio,text\n"})
    cuts, findings = run_corpus_import(source, tmp_path / "out")
    assert sorted(cuts) == list("abcdefg")
    assert cuts["g"].text == "listed"
    assert findings == [("list.csv", "unused table", False), ("unlisted.wav", "unused audio", False)]
    assert "noted: unused audio: " in (tmp_path / "out/report.txt").read_text()


def test_audio_listed_in_nested_table_is_imported_once(tmp_path):
    source = write_sidecar_pairs(tmp_path / "in", "ab")
    write_files(source, {"lists/metadata.csv": "file_name,text\n../a.wav,listed\n"})
    cuts, findings = run_corpus_import(source, source / "out")
    assert {cut_id: cut.text for cut_id, cut in cuts.items()} == {"a": "listed", "b": "some words"}
    assert findings == []
    reimported_cuts, _ = run_corpus_import(source, source / "out")
    assert reimported_cuts == cuts


def test_audio_missing_from_root_table_is_reported(tmp_path):
    source = write_sidecar_pairs(tmp_path / "in", ["a", "sub/b"])
    write_files(source, {"metadata.csv": "file_name,text\na.wav,listed\n"})
    _, findings = run_corpus_import(source, tmp_path / "out")
    assert findings == [("b.wav", "unused audio", False)]


def test_audio_with_unknown_suffix_is_detected_by_transcript_stem(tmp_path):
    source = write_sidecar_pairs(tmp_path / "in", "ab")
    (source / "b.wav").rename(source / "b.dat")
    write_files(source, {"texts/c.txt": "words"})
    cuts, findings = run_corpus_import(source, tmp_path / "out")
    assert sorted(cuts) == ["a", "b"]
    assert findings == [("c.txt", "unused transcript", False)]


def test_recordings_without_segments_are_reported(tmp_path):
    recordings = [lhotse.Recording.from_file(write_noise(tmp_path / f"{stem}.wav")) for stem in "ab"]
    supervision = lhotse.SupervisionSegment("u", "a", 0, 0.5, text="one")
    files = {
        "kaldi/wav.scp": "a ../a.wav\nb ../b.wav\n", "kaldi/segments": "u a 0 0.5\n", "kaldi/text": "u one\n",
        "lhotse/recordings.jsonl": "\n".join(json.dumps(recording.to_dict()) for recording in recordings),
        "lhotse/supervisions.jsonl": json.dumps(supervision.to_dict()),
    }  # fmt: skip
    write_files(tmp_path, files)
    _, kaldi_findings = run_corpus_import(tmp_path / "kaldi", tmp_path / "out")
    assert kaldi_findings == [("wav.scp:2", "unused audio", False)]
    _, lhotse_findings = run_corpus_import(tmp_path / "lhotse", tmp_path / "out")
    assert lhotse_findings == [("recordings.jsonl:2", "unused audio", False)]


def test_common_voice_spontaneous_speech_skips_untranscribed_rows(tmp_path):
    header = "client_id\taudio_id\taudio_file\tduration_ms\tprompt_id\tprompt\t"
    rows = [f"s\t{index}\tss-{index}.wav\t1000\t7\tWhy?\t" for index in range(4)]
    rows = [rows[0] + "yes\ttrain", rows[1] + "no\tdev", rows[2] + "\t", rows[3] + "\t"]
    for index in range(4):
        write_noise(tmp_path / f"in/audios/ss-{index}.wav", seed=index)
    tables = {"ss-corpus-en.tsv": "\n".join([header + "transcription\tsplit", *rows]), "ss-reported.tsv": header}
    source = write_files(tmp_path / "in", tables)
    for path in source, source / "ss-corpus-en.tsv":
        cuts, findings = run_corpus_import(path, tmp_path / "out")
        assert {cut_id: cut.text for cut_id, cut in cuts.items()} == {"ss-0": "yes", "ss-1": "no"}
        assert ("ss-corpus-en.tsv:4", "unused row", False) in findings


def test_json_array_is_read_as_table(tmp_path):
    rows = [{"audio": "a.wav", "text": "one"}, {"audio": "a.wav", "text": "two"}]
    write_files(tmp_path, {"t.json": json.dumps(rows, indent=2)})
    clips, _ = read_rows(tmp_path / "t.json")
    assert [clip.text for clip in clips] == ["one", "two"]


def test_colliding_and_ambiguous_audio_paths_are_rejected(tmp_path):
    content = "audio,text,id\nC:\\ann\\a.wav,one,1\nC:\\bob\\a.wav,two,2\nc:/Ann/A.wav,one,3"
    rows, notice_kinds = read_table(tmp_path, content)
    assert [isinstance(row, Clip) for row in rows] == [True, False, True]
    assert notice_kinds == ["resolved path"]
    assert "both resolve to" in rows[1].reason
    write_files(tmp_path, {"clips/b.wav": "", "wavs/b.wav": "", "c.wav": "", "c.mp3": ""})
    rows, _ = read_table(tmp_path, "audio,text\nb.wav,one\nc,two\n")
    assert ["could be" in row.reason for row in rows] == [True, True]


def read_sidecar(directory, file_name, content):
    """Write a transcript and an empty WAV file with its stem, and return the rows and notice kinds of `directory`."""
    stem = file_name.partition(".")[0]
    write_files(directory, {file_name: content, f"{stem}.wav": ""})
    return read_rows(directory)


def format_cues(cues, suffix):
    """Return `cues`, a list of (start, end, text) tuples, in the subtitle format `suffix`: "srt" or "vtt"."""
    decimal_separator = "," if suffix == "srt" else "."
    blocks = ["WEBVTT\nKind: captions\nLanguage: en\n"] if suffix == "vtt" else []
    for cue_number, (start, end, text) in enumerate(cues, 1):
        timing = f"00:00:{start:06.3f} --> 00:00:{end:06.3f}".replace(".", decimal_separator)
        blocks.append(f"{cue_number}\n{timing}\n{text}\n" if suffix == "srt" else f"{timing} align:start\n{text}\n")
    return "\n".join(blocks)


@pytest.mark.parametrize("suffix", ["srt", "vtt"])
@pytest.mark.parametrize("has_transitions", [True, False])
@pytest.mark.parametrize("blank_line", [" ", ""])
def test_rolling_captions_are_deduplicated(tmp_path, suffix, has_transitions, blank_line):
    lines = ["north camp", "go on", "go on", "go on", "river bridge"]
    cues = []
    for index, (previous_line, line) in enumerate(zip([blank_line, *lines], lines, strict=False)):
        timed_line = line.replace(" ", "<00:00:00.500><c> ") + "</c>"
        cues.append((2 * index, 2 * index + 1.99, f"{previous_line}\n{timed_line}"))
        if has_transitions:
            cues.append((2 * index + 1.99, 2 * index + 2, f"{line}\n{blank_line}"))
    clips, notice_kinds = read_sidecar(tmp_path, f"talk.en.{suffix}", format_cues(cues, suffix))
    assert [(clip.start, clip.text) for clip in clips] == [(2 * index, line) for index, line in enumerate(lines)]
    assert notice_kinds == ["rolling captions"]


def test_spoken_repetition_is_preserved_and_overlapping_cues_are_trimmed(tmp_path):
    texts = ["No.", "No.", "No.\nI said no.", "Why\nnot?", "Because\nof this."]
    cues = [(2 * index, 2 * index + 2, text) for index, text in enumerate(texts)]
    clips, notice_kinds = read_sidecar(tmp_path, "a.srt", format_cues(cues, "srt"))
    assert [clip.text for clip in clips] == [text.replace("\n", " ") for text in texts]
    assert notice_kinds == []
    overlapping_cues = [(start, end + 2, text) for start, end, text in cues]
    clips, notice_kinds = read_sidecar(tmp_path, "a.srt", format_cues(overlapping_cues, "srt"))
    assert [clip.end for clip in clips] == [2, 4, 6, 8, 12]
    assert notice_kinds == ["rolling captions"]


@pytest.mark.parametrize("arrow", [" -> ", "->", " —> ", " - -> ", " ---> ", " => ", " - ", " "])
def test_timing_line_with_malformed_arrow_is_parsed(tmp_path, arrow):
    content = format_cues([(0, 1, "one"), (1, 2, "two"), (2, 3, "three")], "srt")
    clips, _ = read_sidecar(tmp_path, "a.srt", content.replace("01,000 --> ", f"01,000{arrow}"))
    assert [(clip.start, clip.end, clip.text) for clip in clips] == [(0, 1, "one"), (1, 2, "two"), (2, 3, "three")]


def test_unusable_cue_is_reported(tmp_path):
    content = format_cues([(0, 1, "one"), (1, 2, "two"), (2, 3, "three")], "srt")
    (parse_error,), _ = read_sidecar(tmp_path, "a.srt", content.replace(" --> 00:00:02,000", ""))
    assert parse_error.location.endswith("a.srt:6")
    assert read_sidecar(tmp_path, "a.srt", "") == ([], ["unused cue"])
    missing_timing_content = content.replace("00:00:01,000 --> 00:00:02,000\n", "")
    nonspeech_content = content.replace("two", "[music]")
    for modified_content in missing_timing_content, nonspeech_content:
        clips, notice_kinds = read_sidecar(tmp_path, "a.srt", modified_content)
        assert [clip.text for clip in clips] == ["one", "three"]
        assert notice_kinds == ["unused cue"]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["Speaker One: go", "on"], [("go", None), ("on", None)]),
        (["SPEAKER_00: go\nSPEAKER_01: on"], [("go on", None)]),
        (["Ann Lee: go", "Bo: on"], [("go", "Ann Lee"), ("on", "Bo")]),
        (["&gt;&gt; JOHN: go", "on", "up"], [("go", None), ("on", None), ("up", None)]),
        (
            ["Warning: ice", "he said: go", "at 10:30"],
            [("Warning: ice", None), ("he said: go", None), ("at 10:30", None)],
        ),
    ],
)
def test_speaker_labels_are_removed_from_cue_text(tmp_path, texts, expected):
    cues = [(index, index + 1, text) for index, text in enumerate(texts)]
    clips, notice_kinds = read_sidecar(tmp_path, "a.srt", format_cues(cues, "srt"))
    assert [(clip.text, clip.speaker) for clip in clips] == expected
    assert notice_kinds in (["speaker labels"], ["possible label"])


@pytest.mark.parametrize(
    ("file_name", "content", "expected_text", "expected_kinds"),
    [
        ("SA1.TXT", "0 37338 start down green\n", "start down green", ["transcript prefix"]),
        ("my clip 1.txt", "my_clip_1 start down\nmy_clip_1 green\n", "start down green", ["transcript prefix"]),
        ("talk.txt", "talk start down\n", "start down", ["transcript prefix"]),
        ("clip1.txt", "clip1\n", "", ["transcript prefix"]),
        ("a.txt", "Speaker 1: start\nSpeaker 2: down\n", "start down", ["speaker labels"]),
        ("yes.txt", "yes\n", "yes", []),
        ("a.txt", "0 1 2 3\n", "0 1 2 3", []),
        ("a.txt", "1990 2000 were good\n", "1990 2000 were good", []),
        ("known.txt", "well-known words\n", "well-known words", []),
    ],
)
def test_unspoken_prefixes_are_removed_from_plain_transcript(
    tmp_path, file_name, content, expected_text, expected_kinds
):
    (clip,), notice_kinds = read_sidecar(tmp_path, file_name, content)
    assert clip.text == expected_text
    assert notice_kinds == expected_kinds


def test_first_word_equal_to_file_stem_is_preserved(tmp_path):
    write_files(tmp_path, {"b.wav": "", "b.txt": "other words"})
    clips, notice_kinds = read_sidecar(tmp_path, "hello.txt", "hello world")
    assert [clip.text for clip in clips] == ["other words", "hello world"]
    assert notice_kinds == ["possible label"]


@pytest.mark.parametrize("content", ["0.5\t2.25\tone", "[00:00.000 --> 00:02.000] one", "00:00:01 one\n00:00:03 two"])
def test_timestamps_in_plain_transcript_are_rejected(tmp_path, content):
    (parse_error,), _ = read_sidecar(tmp_path, "a.txt", content)
    assert "contains labels with times" in parse_error.reason


@pytest.mark.parametrize(
    "expected_roles",
    [
        {"Ann": (None, "Ann"), "Dev": (None, "Dev"), "Val": (None, "Val"), "val_kilmer": (None, "val_kilmer")},
        {"Dev": (None, "Dev"), "Val": (None, "Val")},
        {"Ann": (None, "Ann"), "Dev": (None, "Dev"), "test": ("test", None)},
        {"Train/Dev": ("train", "Dev"), "Train/Ann": ("train", "Ann"), "Dev/Val": ("dev", "Val")},
        {"ann/train": ("train", "ann"), "ann/val": ("dev", "ann")},
        {f"{speaker}/{session}": (None, speaker) for speaker in ("ann", "bo") for session in ("home", "car")},
        {f"corpus/{speaker}/{speaker}{index}": (None, speaker) for speaker in ("19", "26", "27") for index in (1, 2)},
        {f"{day}/{speaker}": (None, speaker) for day in ("day1", "day2", "2026-01-05") for speaker in ("ann", "bo")},
        {"TRAIN/DR1/FCJF0": ("train", "FCJF0"), "TEST/DR1/FAKS0": ("test", "FAKS0")},
        {"de/ann": (None, "ann"), "de/bo": (None, "bo"), "en/cy": (None, "cy")},
    ],
)
def test_directory_names_determine_splits_and_speakers(tmp_path, expected_roles):
    write_files(tmp_path, {f"{path}/a.{suffix}": "words" for path in expected_roles for suffix in ("wav", "txt")})
    clips, _ = read_rows(tmp_path)
    roles = {str(Path(clip.audio).parent.relative_to(tmp_path)): (clip.split, clip.speaker) for clip in clips}
    assert roles == expected_roles
