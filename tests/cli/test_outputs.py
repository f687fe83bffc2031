"""Input handling and output formats of `khumbu transcribe`."""

import json
from itertools import pairwise

import numpy as np
import pytest
import soundfile
import tones
from hypothesis import given
from hypothesis import strategies as st

from khumbu.inference.output.captions import MAX_LINE_COLUMNS, build_captions
from khumbu.inference.output.formats import OUTPUT_FORMATS
from khumbu.inference.transcript import Span, Transcript

LETTER_COUNTS = st.integers(1, 15)
PAUSE_SECONDS = st.sampled_from([0, 0.1, 0.3, 1.5])
PUNCTUATION = st.sampled_from(["", ",", "."])


@pytest.fixture
def transcribe_command(tmp_path, cli, monkeypatch):
    """A function that runs `khumbu transcribe MODEL ARGUMENTS` with the tone recognizer and an energy-based VAD."""
    monkeypatch.setattr("khumbu.audio.vad._compute_speech_probabilities", tones.compute_energy_vad)
    monkeypatch.setattr("khumbu.load", lambda *_: tones.make_tone_recognizer(tmp_path))
    return lambda *arguments: cli("transcribe", "model", *arguments)


def write_tone_audio(path, text):
    """Write `text` as tones to the audio file `path`, or 0.5 s of silence if `text` is empty."""
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = tones.synthesize_text(text) if text else np.zeros(8000)
    soundfile.write(path, samples, 16000)


@given(st.lists(st.tuples(LETTER_COUNTS, PAUSE_SECONDS, PUNCTUATION)))
def test_captions_contain_every_word_within_line_and_duration_limits(word_specs):
    words = []
    starts_after_long_pause = set()
    end = 0.0
    for letter_count, pause_seconds, punctuation in word_specs:
        start = end + pause_seconds
        end = start + letter_count / 15
        words.append(Span("x" * letter_count + punctuation, start, end, 1))
        if pause_seconds > 1:
            starts_after_long_pause.add(start)

    cues = build_captions(words)

    caption_words = [word for cue in cues for line in cue.lines for word in line.split()]
    assert caption_words == [word.text for word in words]
    for cue in cues:
        assert len(cue.lines) <= 2
        assert max(map(len, cue.lines)) <= MAX_LINE_COLUMNS
        assert 0 < cue.end - cue.start < 7.5
    assert all(cue.end <= next_cue.start for cue, next_cue in pairwise(cues))
    assert starts_after_long_pause <= {cue.start for cue in cues}


def test_captions_wrap_text_without_spaces():
    cues = build_captions([Span("好" * 100, 0, 20, 1)])
    lines = [line for cue in cues for line in cue.lines]
    assert "".join(lines) == "好" * 100
    assert max(map(len, lines)) <= MAX_LINE_COLUMNS // 2


def test_output_formats_round_timestamps_and_escape_markup():
    words = [Span("<b>&", 3599.9996, 3600.5, 0.5), Span("-->", 3600.5, 3601, 1)]
    transcript = Transcript("", words, [], [])
    outputs = {name: "".join(OUTPUT_FORMATS[name].serialize("id", [transcript])) for name in ("ctm", "srt", "vtt")}
    assert outputs["ctm"] == "id 1 3600.000 0.500 <b>& 0.5000\nid 1 3600.500 0.500 --> 1.0000\n"
    assert outputs["vtt"] == "WEBVTT\n\n01:00:00.000 --> 01:00:01.400\n&lt;b&gt;&amp; --&gt;\n\n"
    assert outputs["srt"].replace("\u2060", "") == "1\n01:00:00,000 --> 01:00:01,400\n<b>& -->\n\n"
    assert "<b>" not in outputs["srt"]


def test_duplicate_stems_get_unique_ids_and_existing_outputs_require_overwrite(tmp_path, transcribe_command):
    input_directory = tmp_path / "input"
    output_directory = tmp_path / "output"
    texts_by_path = {"one/x.wav": "a", "two/x.wav": "b", "two/x.flac": "c", "two/X.wav": "ab", "two/my y.wav": ""}
    for relative_path, text in texts_by_path.items():
        write_tone_audio(input_directory / relative_path, text)
    lines = transcribe_command(input_directory, input_directory / "one/x.wav").stdout.splitlines()
    assert lines == ["one-x a", "two-X.wav ab", "my_y", "two-x.flac c", "two-x.wav-2 b"]

    assert "Add --output-dir" in transcribe_command(input_directory, "--format=srt").stderr
    arguments = [input_directory, "--format=srt", "--output-dir", output_directory]
    assert transcribe_command(*arguments).exit_code == 0
    assert len(list(output_directory.glob("*.srt"))) == 5

    edited_path = output_directory / "one-x.srt"
    edited_path.write_text("corrected")
    assert "already contains" in transcribe_command(*arguments).stderr
    assert edited_path.read_text() == "corrected"
    assert transcribe_command(*arguments, "--overwrite").exit_code == 0
    assert edited_path.read_text().endswith("\na\n\n")


def test_corpus_input_needs_no_transcripts_and_cannot_escape_output_directory(tmp_path, transcribe_command):
    write_tone_audio(tmp_path / "long.wav", "ab cc")
    table_path = tmp_path / "list.csv"
    table_path.write_text("id;file;start;end\n../up;long.wav;0;0,3\nlate;long.wav;0,35;\n")
    kaldi_directory = tmp_path / "kaldi"
    kaldi_directory.mkdir()
    (kaldi_directory / "wav.scp").write_text(f"full {tmp_path}/long.wav\n")
    assert transcribe_command(table_path, kaldi_directory).stdout == "../up ab\nlate cc\nfull ab cc\n"

    output_directory = tmp_path / "output"
    transcribe_command(table_path, "--format=json", "--output-dir", output_directory)
    assert {json.loads(path.read_text())["id"] for path in output_directory.glob("*")} == {"../up", "late"}

    marker_path = tmp_path / "command_executed"
    (kaldi_directory / "wav.scp").write_text(f"full touch {marker_path} |\n")
    assert "comes from a command" in transcribe_command(kaldi_directory).stderr
    assert not marker_path.exists()
