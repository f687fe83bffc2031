"""Concatenated, damaged and mislabelled audio is read completely and with correct timestamps."""

import io
import json
import os
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
import tones
from corpora import run_corpus_import, write_clips
from hypothesis import given, settings
from hypothesis import strategies as st

import khumbu
from khumbu.audio.io import open_audio, read_audio
from khumbu.audio.reader import AudioDiagnostics
from khumbu.base.errors import UserError
from khumbu.inference.inputs import collect_input_utterances

av = pytest.importorskip("av")

SOUNDFILE_FORMATS = {
    "wav": ("WAV", "PCM_16"), "flac": ("FLAC", "PCM_16"), "mp3": ("MP3", "MPEG_LAYER_III"), "ogg": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"), "gsm.wav": ("WAV", "GSM610"), "float.wav": ("WAV", "FLOAT"), "aiff": ("AIFF", "PCM_16"),
    "au": ("AU", "PCM_16"), "caf": ("CAF", "PCM_16"), "sph": ("NIST", "PCM_16"), "w64": ("W64", "PCM_16"),
    "rf64": ("RF64", "PCM_16"),
}  # fmt: skip
FFMPEG_FORMATS = {
    "id3.mp3": ("mp3", "libmp3lame"), "m4a": ("ipod", "aac"), "webm": ("webm", "libopus"), "mka": ("matroska", "flac"),
    "aac": ("adts", "aac"), "ts": ("mpegts", "mp2"), "oga": ("ogg", "flac"),
}  # fmt: skip
CONCATENABLE_SUFFIXES = ["wav", "flac", "mp3", "id3.mp3", "ogg", "opus", "oga"]
GAPLESS_SUFFIXES = [*SOUNDFILE_FORMATS, "id3.mp3", "m4a", "webm", "mka", "oga"]


class DecodedAudio(NamedTuple):
    duration: float
    burst_times: list[float]
    diagnostics: AudioDiagnostics


class UnseekableOutput:
    """An in-memory output that cannot seek, like a pipe."""

    def __init__(self):
        self.buffer = io.BytesIO()
        self.write = self.buffer.write


def make_signal(seconds, sample_rate=48000):
    """Return `(sample_count,)` samples of a quiet tone with a loud burst that starts 0.3 s before the end."""
    time = np.arange(round(seconds * sample_rate)) / sample_rate
    is_burst = (time >= seconds - 0.3) & (time < seconds - 0.2)
    noise = np.random.default_rng(0).normal(0, 0.005, len(time))
    amplitude = np.where(is_burst, 0.8, 0.05)
    return (amplitude * np.sin(2 * np.pi * 440 * time) + noise).astype("f4")


def find_burst_times(samples, sample_rate):
    """Return the onset time of each burst, in seconds."""
    loud_times = np.flatnonzero(np.abs(samples) > 0.3) / sample_rate
    return loud_times[np.diff(loud_times, prepend=-1) > 0.15].tolist()


def encode_with_ffmpeg(suffix, chunks, sample_rate=48000, output=None, **options):
    """Return the encoded bytes of `chunks`: pairs of start seconds and `(sample_count, channel_count)` samples."""
    format_name, codec = FFMPEG_FORMATS.get(suffix, (suffix, suffix))
    output = output or io.BytesIO()
    _, first_samples = chunks[0]
    layout = "mono" if first_samples.shape[1] == 1 else "stereo"
    with av.open(output, "w", format=format_name, options=options) as container:
        stream = container.add_stream(codec, sample_rate, layout=layout)
        for start, samples in chunks:
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.T), "fltp", layout)
            frame.sample_rate = sample_rate
            frame.pts = round(start * sample_rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return getattr(output, "buffer", output).getvalue()


def encode_bytes(suffix, samples, sample_rate=48000, channel_count=1):
    """Return `samples` as a file in the format `suffix`. Mono samples are repeated in `channel_count` channels."""
    frames = np.repeat(samples[:, None], channel_count, axis=1) if samples.ndim == 1 else samples
    if suffix in FFMPEG_FORMATS:
        return encode_with_ffmpeg(suffix, [(0, frames)], sample_rate)
    format_name, subtype = SOUNDFILE_FORMATS[suffix]
    buffer = io.BytesIO()
    soundfile.write(buffer, frames, sample_rate, subtype, format=format_name)
    return buffer.getvalue()


def decode_bytes(directory, suffix, content):
    """Write `content` to a new file in `directory`, and decode it."""
    file_count = len(list(directory.iterdir()))
    path = directory / f"{file_count}.{suffix}"
    path.write_bytes(content)
    with open_audio(path) as audio:
        samples = audio.read()
        assert audio.shape[0] == len(samples)
        duration = len(samples) / audio.sample_rate
        return DecodedAudio(duration, find_burst_times(samples, audio.sample_rate), audio.diagnostics)


def zero_middle_bytes(content, byte_count=400):
    middle = len(content) // 2
    return content[:middle] + bytes(byte_count) + content[middle + byte_count :]


@given(
    suffix=st.sampled_from(GAPLESS_SUFFIXES), seconds=st.floats(0.4, 1.5), sample_rate=st.sampled_from([16000, 48000])
)
def test_every_container_preserves_duration_and_timestamps(tmp_path, suffix, seconds, sample_rate):
    content = encode_bytes(suffix, make_signal(seconds, sample_rate), sample_rate)
    duration, burst_times, diagnostics = decode_bytes(tmp_path, suffix, content)
    assert duration == pytest.approx(seconds, abs=0.05)
    assert burst_times == pytest.approx([seconds - 0.3], abs=0.05)
    assert not diagnostics.is_truncated
    assert diagnostics.damaged_spans == []


@settings(max_examples=25)
@given(
    suffix=st.sampled_from(CONCATENABLE_SUFFIXES),
    members=st.lists(st.tuples(st.floats(0.4, 0.9), st.sampled_from([24000, 48000]), st.integers(1, 2)), min_size=2,
                     max_size=3),
)  # fmt: skip
def test_concatenating_files_preserves_duration_and_timestamps(tmp_path, suffix, members):
    contents = [
        encode_bytes(suffix, make_signal(seconds, sample_rate), sample_rate, channel_count)
        for seconds, sample_rate, channel_count in members
    ]
    duration, burst_times, diagnostics = decode_bytes(tmp_path, suffix, b"".join(contents))
    end_times = np.cumsum([decode_bytes(tmp_path, suffix, content).duration for content in contents])
    assert duration == pytest.approx(end_times[-1], abs=0.005)
    assert burst_times == pytest.approx(end_times - 0.3, abs=0.05)
    assert not diagnostics.is_truncated


@settings(max_examples=25)
@given(suffix=st.sampled_from(CONCATENABLE_SUFFIXES), split_time=st.floats(0.1, 0.6))
def test_splitting_and_concatenating_preserves_duration_and_timestamps(tmp_path, suffix, split_time):
    segments = np.split(make_signal(1), [round(48000 * split_time)])
    content = b"".join(encode_bytes(suffix, segment) for segment in segments)
    duration, burst_times, _ = decode_bytes(tmp_path, suffix, content)
    assert duration == pytest.approx(1, abs=0.05)
    assert burst_times == pytest.approx([0.7], abs=0.05)


@settings(max_examples=25)
@given(suffix=st.sampled_from([*GAPLESS_SUFFIXES, "aac", "ts"]), split_times=st.lists(st.floats(0, 1), max_size=3))
def test_reading_in_segments_preserves_sample_count(tmp_path, suffix, split_times):
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(encode_bytes(suffix, make_signal(1, 16000), 16000))
    samples, sample_rate = read_audio(path)
    starts = [0, *sorted(round(time * sample_rate) / sample_rate for time in split_times)]
    durations = [*np.diff(starts), None]
    segments = [read_audio(path, start, duration)[0] for start, duration in zip(starts, durations, strict=True)]
    assert sum(map(len, segments)) == len(samples)


@pytest.mark.parametrize("suffix", ["aac", "ts"])
def test_format_change_inside_stream_preserves_timestamps(tmp_path, suffix):
    first_content = encode_bytes(suffix, make_signal(1, 32000), 32000)
    second_content = encode_bytes(suffix, make_signal(1), channel_count=2)
    first_duration, (first_time,), _ = decode_bytes(tmp_path, suffix, first_content)
    _, (second_time,), _ = decode_bytes(tmp_path, suffix, second_content)
    burst_times = decode_bytes(tmp_path, suffix, first_content + second_content).burst_times
    assert burst_times == pytest.approx([first_time, first_duration + second_time], abs=0.05)


def test_chained_ogg_may_mix_codecs(tmp_path):
    content = encode_bytes("ogg", make_signal(1)) + encode_bytes("opus", make_signal(1, 16000), 16000)
    assert decode_bytes(tmp_path, "ogg", content).burst_times == pytest.approx([0.7, 1.7], abs=0.02)


@pytest.mark.parametrize("suffix", ["mp3", "id3.mp3", "aac", "flac", "m4a", "ts", "opus", "wav"])
def test_zeroed_bytes_and_trailing_zeros_preserve_timestamps(tmp_path, suffix):
    content = encode_bytes(suffix, make_signal(5))
    duration, burst_times, _ = decode_bytes(tmp_path, suffix, content)
    padded_duration, padded_times, _ = decode_bytes(tmp_path, suffix, content + bytes(20_000))
    assert padded_duration == pytest.approx(duration, abs=0.05)
    assert padded_times == pytest.approx(burst_times, abs=0.05)
    _, damaged_times, diagnostics = decode_bytes(tmp_path, suffix, zero_middle_bytes(content))
    assert damaged_times[-1] == pytest.approx(burst_times[0], abs=0.05)
    assert diagnostics.damaged_spans or suffix in ("wav", "ts")


@pytest.mark.parametrize("suffix", ["mka", "webm", "ts"])
def test_timestamp_gap_is_filled_with_silence(tmp_path, suffix):
    source_content = encode_bytes(suffix, make_signal(2))
    output = io.BytesIO()
    with (
        av.open(io.BytesIO(source_content)) as reader,
        av.open(output, "w", format=FFMPEG_FORMATS[suffix][0]) as writer,
    ):
        stream = writer.add_stream_from_template(reader.streams.audio[0])
        for packet in reader.demux():
            if not packet.size:
                continue
            if packet.pts * packet.time_base > 0.5:
                packet.pts = packet.dts = packet.pts + int(20 / packet.time_base)
            packet.stream = stream
            writer.mux(packet)
    assert decode_bytes(tmp_path, suffix, output.getvalue()).burst_times == pytest.approx([21.7], abs=0.05)


@pytest.mark.parametrize("declared_size", [0, 8000, 0x7FFFF000, 0xFFFFFFFF])
@pytest.mark.parametrize("suffix", ["wav", "float.wav"])
def test_unfinalized_wav_data_size_is_ignored(tmp_path, suffix, declared_size):
    content = encode_bytes(suffix, make_signal(1))
    size_offset = content.index(b"data") + 4
    content = content[:size_offset] + declared_size.to_bytes(4, "little") + content[size_offset + 4 :]
    duration, _, diagnostics = decode_bytes(tmp_path, suffix, content)
    assert duration == 1
    assert not diagnostics.is_truncated


def test_trailing_wav_metadata_is_not_decoded_as_audio(tmp_path):
    content = encode_bytes("wav", make_signal(1))
    for trailing_metadata in b"LIST\xd0\x07\0\0" + b"x" * 2000, b"ID3\x03" + b"x" * 2000:
        assert decode_bytes(tmp_path, "wav", content + trailing_metadata).duration == 1


def test_flac_with_missing_or_incorrect_sample_count_is_read_completely(tmp_path):
    piped_content = encode_with_ffmpeg("flac", [(0, make_signal(1)[:, None])], output=UnseekableOutput())
    zero_count_content = piped_content[:22] + bytes(4) + piped_content[26:]
    incorrect_count_content = piped_content[:22] + (4800).to_bytes(4) + piped_content[26:]
    for content in piped_content, zero_count_content, incorrect_count_content:
        assert decode_bytes(tmp_path, "flac", content).duration == 1


def test_tags_that_are_not_utf8_are_ignored(tmp_path):
    content = encode_bytes("mka", make_signal(1)).replace(b"Lavf", b"L\xe9vf")
    assert decode_bytes(tmp_path, "mka", content).duration == 1


@pytest.mark.parametrize("suffix", sorted({*GAPLESS_SUFFIXES, "aac"} - {"m4a"}))
def test_truncation_is_detected(tmp_path, suffix):
    content = encode_bytes(suffix, make_signal(6, 16000), 16000)
    duration, _, diagnostics = decode_bytes(tmp_path, suffix, content[: len(content) * 3 // 4])
    assert 1 < duration < 5
    assert diagnostics.is_truncated


@given(suffix=st.sampled_from([*GAPLESS_SUFFIXES, "aac", "ts"]), seed=st.integers(0, 1000))
def test_corrupted_file_yields_finite_samples_or_user_error(tmp_path, suffix, seed):
    rng = np.random.default_rng(seed)
    content = bytearray(encode_bytes(suffix, make_signal(0.5, 16000), 16000))
    corruptible_size = rng.choice([64, len(content)])
    for offset in rng.integers(0, corruptible_size, 4):
        content[offset] = rng.integers(256)
    path = tmp_path / f"{seed}.{suffix}"
    file_size = rng.choice([len(content), rng.integers(len(content))])
    path.write_bytes(content[:file_size])
    try:
        assert np.isfinite(read_audio(path)[0]).all()
    except UserError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize("gains", [(1, -1), (-0.9, 1), (1, 1), (1, 0), (1, -1, 1, -1)])
def test_inverted_channels_do_not_cancel(tmp_path, gains):
    signal = make_signal(1)
    soundfile.write(tmp_path / "a.wav", np.outer(signal, gains) + 0.01, 48000)
    assert read_audio(tmp_path / "a.wav")[0].std() == pytest.approx(signal.std() * np.abs(gains).mean(), rel=0.01)


@pytest.fixture
def recognizer(tmp_path, monkeypatch):
    """A tone recognizer, which `khumbu.load` is patched to return."""
    tone_recognizer = tones.make_tone_recognizer(tmp_path)
    monkeypatch.setattr(khumbu, "load", lambda *_: tone_recognizer)
    return tone_recognizer


def test_transcribe_accepts_bytes_and_file_objects(recognizer, tmp_path):
    options = {"method": "ctc-greedy", "vad": False}
    content = encode_bytes("wav", np.outer(tones.synthesize_text("ab c"), [1, -1]), 16000)
    (tmp_path / "a.wav").write_bytes(content)
    written_buffer = io.BytesIO()
    written_buffer.write(encode_bytes("mka", tones.synthesize_text("ab c"), 16000))
    with (tmp_path / "a.wav").open("rb") as file:
        inputs = [content, bytearray(content), memoryview(content), io.BytesIO(content), written_buffer, file]
        assert [recognizer.transcribe(audio, **options).text for audio in inputs] == ["ab c"] * 6
        assert [result.text for result in recognizer.transcribe(inputs, **options)] == ["ab c"] * 6
    invalid_inputs = [(b"", "bytes input: .* empty"), (io.StringIO("x"), "binary"), ((content, 8000), "raw PCM")]
    for audio, message in invalid_inputs:
        with pytest.raises(UserError, match=message):
            recognizer.transcribe(audio, **options)


def test_directory_input_includes_audio_files_and_skips_trash_directories(tmp_path):
    included_names = ["a.caf", "b.oga", "c.m4b", "d.ts", "e.WAV", "without-suffix", "../elsewhere/f.wav"]
    excluded_names = [".Trash/x.wav", "sub/.Trash-1000/files/x.wav", "$RECYCLE.BIN/x.wav", "._a.wav"]
    for name in included_names + excluded_names:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(encode_bytes("wav", make_signal(0.4)))
    (tmp_path / "in/notes.doc").write_text("text")
    for name, target in ("link", "../elsewhere"), ("loop", "."), ("parent", ".."):
        (tmp_path / "in" / name).symlink_to(target)
    utterances = collect_input_utterances([tmp_path / "in"], None)
    assert [utterance.id for utterance in utterances] == [*"abcdef", "without-suffix"]


@pytest.mark.parametrize("output_format", ["json", "text", "srt"])
def test_unusual_file_names_and_damaged_files_do_not_abort_transcription(recognizer, tmp_path, cli, output_format):
    content = encode_bytes("wav", tones.synthesize_text("ab c ab c"), 16000)
    (tmp_path / "in").mkdir()
    content_by_name = {
        os.fsdecode(b"caf\xe9.wav"): content,
        "%" * 240 + ".wav": content,
        "a.mp3": b"",
        "z.wav": content[:-12000],
    }
    for name, file_content in content_by_name.items():
        (tmp_path / "in" / name).write_bytes(file_content)
    options = "--format", output_format, "--output-dir", tmp_path / "out", "--no-vad", "--method", "ctc-greedy"
    result = cli("transcribe", "model", tmp_path / "in", *options)
    assert result.exit_code == 1
    assert len(list((tmp_path / "out").iterdir())) == 3
    assert "a.mp3: cannot be read as audio (the file is empty)" in result.stderr
    assert "z.wav: is truncated" in result.stderr
    if output_format == "json":
        assert json.loads((tmp_path / "out/caf%25E9.json").read_text())["id"] == "caf%E9"


def test_import_reports_each_damaged_file_and_imports_the_others(tmp_path):
    table_path = write_clips(tmp_path, 130)
    signal = make_signal(3, 16000)
    wav_content = encode_bytes("wav", signal, 16000)
    content_by_name = {
        "empty1.mp3": b"",
        "empty2.m4a": b"",
        "empty3.flac": b"",
        "truncated.wav": wav_content[: len(wav_content) // 2],
        "gsm.wav": encode_bytes("gsm.wav", signal, 8000),
        "short_dropout.mp3": zero_middle_bytes(encode_bytes("id3.mp3", signal)),
        "long_dropout.mp3": zero_middle_bytes(encode_bytes("id3.mp3", signal, 16000), 3000),
    }
    for name, content in content_by_name.items():
        (tmp_path / name).write_bytes(content)
    rows = [f"{name},a" for name in content_by_name] + ["truncated.wav,a,s,0.2,1"]
    table_path.write_text(table_path.read_text().replace("speaker", "speaker,start,end") + "\n".join(rows))
    cuts, findings = run_corpus_import(table_path, tmp_path / "out")
    assert sorted(findings) == [
        ("empty1", "unreadable", True),
        ("empty2", "unreadable", True),
        ("empty3", "unreadable", True),
        ("long_dropout", "damaged", True),
        ("short_dropout", "damaged", False),
        ("truncated", "truncated", True),
    ]
    assert len(cuts) == 133
    assert cuts["gsm"].duration == 6
