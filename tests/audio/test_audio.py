"""Reading audio in every supported format, and validating it during corpus import."""

import json

import numpy as np
import pytest
import soundfile
from corpora import generate_chirp, run_corpus_import, write_clips, write_encoded_audio
from hypothesis import given
from hypothesis import strategies as st
from support import write_noise

from khumbu.audio import sequential
from khumbu.audio.io import read_audio, resample_audio
from khumbu.base.errors import UserError
from khumbu.base.hashing import compute_file_hash
from khumbu.config.model import FbankConfig
from khumbu.features.extraction import ExtractionSummary, extract_features
from khumbu.features.fbank import Fbank
from khumbu.features.store import StoredFeatures


def compute_features_by_id(cuts_by_id, output_directory):
    """Extract and reload the features of all cuts, asserting that none is excluded."""
    summary = ExtractionSummary()
    features_path = output_directory / "feats"
    fbank = Fbank(FbankConfig())
    output_cuts = list(extract_features(cuts_by_id.values(), fbank, features_path, str(features_path), summary))
    assert not summary.left_out
    return {cut.id: StoredFeatures.from_cut(cut).load() for cut in output_cuts}


def write_chirp_in_nine_formats(directory):
    """Write the same 2 s chirp in different formats and sample rates. Stereo files have it in the right channel."""
    soundfile_cases = [("a.wav", 8000, {}), ("b.flac", 48000, {}), ("c.sph", 16000, {"format": "NIST"})]
    for file_name, sample_rate, options in soundfile_cases:
        stereo_frames = np.c_[np.zeros(2 * sample_rate), generate_chirp(2, sample_rate)]
        soundfile.write(directory / file_name, stereo_frames, sample_rate, **options)
    soundfile.write(directory / "d.opus", generate_chirp(2, 48000), 48000, "OPUS", format="OGG")
    write_encoded_audio(directory / "e.mp3", generate_chirp(2, 44100)[None], 44100, "libmp3lame")
    write_encoded_audio(directory / "f.m4a", np.outer([0, 1], generate_chirp(2, 22050)).astype("f4"), 22050, "aac")
    write_encoded_audio(directory / "g.mp4", generate_chirp(2, 48000)[None], 48000, "aac", with_video=True)
    webm_path = write_encoded_audio(directory / "h.webm", generate_chirp(2, 48000)[None], 48000, "libopus")
    webm_path.rename(directory / "h.wav")
    delayed_chirp = generate_chirp(2, 16000)[None, 4000:]
    write_encoded_audio(directory / "i.mkv", delayed_chirp, 16000, "flac", with_video=True, start_seconds=0.25)


def test_corpus_may_mix_formats_sample_rates_and_channel_counts(tmp_path):
    corpus_directory = tmp_path / "in"
    corpus_directory.mkdir()
    write_chirp_in_nine_formats(corpus_directory)
    original_hashes = {path: compute_file_hash(path) for path in corpus_directory.iterdir()}
    for path in original_hashes:
        path.with_suffix(".txt").write_text("up")

    cuts, findings = run_corpus_import(corpus_directory, tmp_path / "out")
    assert len(cuts) == 9
    assert findings == []
    (expected_features,) = Fbank(FbankConfig())([generate_chirp(2, 16000)])
    expected_peak_bins = expected_features.argmax(1).numpy()
    for cut_id, features in compute_features_by_id(cuts, tmp_path).items():
        assert 200 <= len(features) <= 205, cut_id
        assert np.abs(features[30:195].argmax(1) - expected_peak_bins[30:195]).mean() < 0.2, cut_id
    assert {path: compute_file_hash(path) for path in original_hashes} == original_hashes


@given(
    sample_count=st.integers(0, 50),
    channel_count=st.integers(1, 3),
    start_index=st.integers(0, 60),
    read_length=st.none() | st.integers(0, 60),
)
def test_pcm_wav_reader_matches_libsndfile(tmp_path, sample_count, channel_count, start_index, read_length):
    path = write_noise(tmp_path / "a.wav", sample_count / 8000, 8000, channel_count=channel_count)
    frames, _ = soundfile.read(path, dtype="float32", always_2d=True)
    expected = frames[start_index:][:read_length].mean(1)
    duration = None if read_length is None else read_length / 8000
    for trailing_chunk in b"", b"LIST\x04\0\0\0INFO":  # A file with a trailing chunk is read by libsndfile.
        path.write_bytes(path.read_bytes() + trailing_chunk)
        if sample_count or not trailing_chunk:
            actual, sample_rate = read_audio(path, start_index / 8000, duration)
            assert actual.dtype == np.float32
            assert actual.tolist() == expected.tolist()
            assert sample_rate == 8000


def test_mp3_duration_is_decoded_length_not_declared_length(tmp_path):
    path = write_encoded_audio(tmp_path / "a.mp3", generate_chirp(2, 16000)[None], 16000, "libmp3lame")
    path.write_bytes(path.read_bytes()[: -path.stat().st_size // 15])
    path.with_suffix(".txt").write_text("up")
    decoded_seconds = len(soundfile.read(path)[0]) / 16000
    assert soundfile.info(path).duration - decoded_seconds > 0.05

    cuts, _ = run_corpus_import(path, tmp_path / "out")
    samples, _ = cuts["a"].load_audio()
    assert cuts["a"].duration == pytest.approx(decoded_seconds, abs=0.04)
    assert len(samples) / 16000 == pytest.approx(decoded_seconds, abs=0.04)
    assert len(compute_features_by_id(cuts, tmp_path)["a"]) == round(100 * cuts["a"].duration)


@pytest.fixture(scope="module")
def aac_path(tmp_path_factory):
    """A 30 s AAC recording at 8 kHz."""
    path = tmp_path_factory.mktemp("aac") / "recording.m4a"
    return write_encoded_audio(path, generate_chirp(30, 8000)[None], 8000, "aac")


@pytest.fixture(scope="module")
def aac_samples(aac_path):
    samples, _ = read_audio(aac_path)
    return samples


@given(spans=st.lists(st.tuples(st.integers(0, 250_000), st.integers(0, 80_000)), max_size=4))
def test_compressed_audio_reads_are_sample_exact_in_any_order(aac_path, aac_samples, monkeypatch, spans):
    monkeypatch.setattr(sequential, "_BUFFER_SECONDS", 1)
    for start_index, sample_count in spans:
        actual, _ = read_audio(aac_path, start_index / 8000, sample_count / 8000)
        np.testing.assert_array_equal(actual, aac_samples[start_index : start_index + sample_count])


def test_recording_is_not_decoded_once_per_segment(aac_path, tmp_path, monkeypatch):
    original_decode_file = sequential._decode_file
    decode_calls = []

    def record_decode_call(*args):
        decode_calls.append(args)
        return original_decode_file(*args)

    monkeypatch.setattr(sequential, "_BUFFER_SECONDS", 1)
    monkeypatch.setattr(sequential, "_decode_file", record_decode_call)
    start_times = np.random.default_rng(0).permutation(58) / 2
    rows = [f"{aac_path},up,{start},{start + 0.6}\n" for start in start_times]
    table_path = tmp_path / "segments.csv"
    table_path.write_text("audio,text,start,end\n" + "".join(rows))
    cuts, _ = run_corpus_import(table_path, tmp_path / "out")
    assert [len(features) for features in compute_features_by_id(cuts, tmp_path).values()] == [60] * 58
    assert len(decode_calls) <= 3


def test_playlist_that_references_another_file_is_rejected(aac_path, tmp_path):
    (tmp_path / "other.m4a").write_bytes(aac_path.read_bytes())
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.m4a\n")
    with pytest.raises(UserError, match="cannot be read as audio"):
        read_audio(tmp_path / "a.mp4")


def write_defective_corpus(directory):
    """Write 250 valid clips and an example of each kind of defect, and return the path of their table."""
    table_path = write_clips(directory, 250)
    samples, _ = read_audio(write_noise(directory / "evaluation.wav", 3, seed=1000))
    samples_by_file_name = {
        "silent.wav": 0 * samples,
        "clipped.wav": 9 * samples[::-1],
        "duplicate.flac": samples,
        "leading_silence.wav": np.r_[np.zeros(80000), samples],
        "no_samples.wav": samples[:0],
    }
    for file_name, file_samples in samples_by_file_name.items():
        soundfile.write(directory / file_name, file_samples.clip(-1, 1), 16000)
    write_noise(directory / "=1+1.wav", seed=1001)
    soundfile.write(directory / "long_transcript.wav", resample_audio(samples, 16000, 8000), 8000)
    (directory / "invalid.wav").write_text("not audio")
    stems = ["missing", "invalid", "no_samples", "silent", "clipped", "leading_silence", "audio/7"]
    rows = [f"{stem}.wav,a" for stem in stems]
    rows += [
        "=1+1.wav,",
        f"long_transcript.wav,{'ab ' * 2000}",
        "duplicate.flac,a",
        "evaluation.wav,a,x,test",
        "evaluation.wav,a,x,,1,2",
        "evaluation.wav,a,x,,1,9",
    ]
    table_text = table_path.read_text().replace("speaker", "speaker,split,start,end")
    table_path.write_text(table_text + "\n".join(rows))
    return table_path


def test_data_validation_reports_every_kind_of_defect(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # The corpus has enough clips for two workers.
    table_path = write_defective_corpus(tmp_path)
    cuts, findings = run_corpus_import(table_path, tmp_path / "out")
    assert {cut_id: kind for cut_id, kind, is_excluded in findings if is_excluded} == {
        "missing": "missing",
        "invalid": "unreadable",
        "no_samples": "unreadable",
        "silent": "silent",
        "7": "duplicate id",
        "=1+1": "empty transcript",
        "long_transcript": "long transcript",
        "duplicate": "shared audio",
        "evaluation-00001000-00002000": "shared audio",
        "evaluation-00001000-00009000": "bad times",
    }
    assert [cut_id for cut_id, kind, _ in findings if kind == "clipped"] == ["clipped"]
    assert len(cuts) == 253
    assert "\n'=1+1\t" in "\n" + (tmp_path / "out/left_out.tsv").read_text()

    report = json.loads(cli("data", "check", table_path, "--json").stdout)
    assert report["sets"]["train"] == {
        "utterances": 252,
        "hours": 0.0725,
        "speakers": 4,
        "seconds": {"shortest": 1, "median": 1, "longest": 8},
        "rates": {"16000": 252},
    }
    assert report["characters"]["B"] == 250


def test_import_fails_if_excluded_fraction_exceeds_limit(tmp_path, cli):
    table_path = write_clips(tmp_path, 20)
    for clip_index in 3, 4:
        (tmp_path / f"audio/{clip_index}.wav").unlink()
    result = cli("data", "import", table_path, tmp_path / "out")
    assert "2 of 20 utterances in train cannot be used, and at most 5% may be excluded" in result.stderr
    assert [line[:2] for line in (tmp_path / "out/left_out.tsv").read_text().splitlines()] == ["3\t", "4\t"]
    assert not (tmp_path / "out/cuts.jsonl.gz").exists()
    assert "4.wav: no such audio file" in cli("data", "check", table_path).stdout
