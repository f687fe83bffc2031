"""Tests of downloads, cut manifests, corpus layouts, holdout splits and sharding."""

import gzip
import hashlib
import random

import lhotse
import pytest
from hypothesis import given
from hypothesis import strategies as st
from servers import make_tar_archive
from support import write_librispeech_subset, write_noise

from khumbu.base.errors import UserError
from khumbu.corpus.cuts import Cut, read_cuts, select_shard
from khumbu.corpus.datasets import download
from khumbu.corpus.datasets.layouts import list_clips
from khumbu.corpus.datasets.synthetic import VOCABULARY, VOICES_BY_SPLIT
from khumbu.corpus.splits import compute_holdout_split

FILE_CONTENT = random.Random(0).randbytes(300_000)
FILE_MD5 = hashlib.md5(FILE_CONTENT).hexdigest()


@pytest.fixture(autouse=True)
def zero_retry_delay(monkeypatch):
    monkeypatch.setattr(download.time, "sleep", lambda _: None)


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_download_resumes(tmp_path, server, supports_ranges):
    server.files["/a"] = FILE_CONTENT
    server.truncated_response_count = 2
    server.supports_ranges = supports_ranges
    download.download_file(server.url + "/a", tmp_path / "a", FILE_MD5)
    assert (tmp_path / "a").read_bytes() == FILE_CONTENT
    expected_offsets = [0, 150_000, 225_000] if supports_ranges else [0, 0, 0]
    assert [start_offset for _, start_offset in server.requests] == expected_offsets
    download.download_file(server.url + "/a", tmp_path / "a", FILE_MD5)
    assert len(server.requests) == 3


def test_download_resumes_in_next_call_after_max_attempts(tmp_path, server):
    server.files["/a"] = FILE_CONTENT
    server.truncated_response_count = download.MAX_DOWNLOAD_ATTEMPTS
    with pytest.raises(UserError, match="Run again to resume"):
        download.download_file(server.url + "/a", tmp_path / "a", FILE_MD5)
    assert not (tmp_path / "a").exists()
    download.download_file(server.url + "/a", tmp_path / "a", FILE_MD5)
    assert server.requests[-1] == ("/a", 281_250)
    assert (tmp_path / "a").read_bytes() == FILE_CONTENT


@pytest.mark.parametrize(
    ("content", "md5"),
    [(FILE_CONTENT, "0" * 32), (gzip.compress(FILE_CONTENT)[:-9], None), (b"<html>", None)],
    ids=["wrong md5", "truncated gzip", "not gzip"],
)
def test_download_with_invalid_checksum_is_deleted(tmp_path, server, content, md5):
    server.files["/a.gz"] = content
    with pytest.raises(UserError, match="checksum"):
        download.download_file(server.url + "/a.gz", tmp_path / "a.gz", md5)
    assert not list(tmp_path.iterdir())


def test_http_404_error_suggests_corpus_dir_option(tmp_path, server):
    with pytest.raises(UserError, match=r"Not Found.*--corpus-dir"):
        download.download_file(server.url + "/a", tmp_path / "a")


def test_archive_member_outside_output_directory_is_rejected(tmp_path, server):
    (tmp_path / "file").write_text("x")
    server.files["/a"] = make_tar_archive(tmp_path / "file", "../escaped")
    with pytest.raises(UserError, match="cannot be extracted"):
        download.download_and_extract_archive(server.url + "/a", tmp_path / "download/corpus", "corpus")
    assert not list(tmp_path.rglob("escaped"))


def test_existing_archive_is_not_deleted_after_extraction(tmp_path):
    (tmp_path / "file").write_text("x")
    (tmp_path / "corpus.tar.gz").write_bytes(make_tar_archive(tmp_path / "file", "inner/file"))
    download.download_and_extract_archive("unused", tmp_path / "corpus", "inner")
    assert (tmp_path / "corpus/file").read_text() == "x"
    assert (tmp_path / "corpus.tar.gz").exists()


def test_prepared_manifest_passes_lhotse_validation(tmp_path, cli):
    write_librispeech_subset(tmp_path / "part", ["ONE", "TWO WORDS", ""])
    cli("data", "prepare", "librispeech", tmp_path, tmp_path, "part")
    cuts = lhotse.CutSet.from_file(tmp_path / "cuts_part.jsonl.gz").to_eager()
    lhotse.validate(cuts, read_data=True)
    assert [cut.supervisions[0].text for cut in cuts] == ["ONE", "TWO WORDS", ""]


def test_load_audio_matches_lhotse_for_segments_and_transforms(tmp_path):
    source_cut = lhotse.Recording.from_file(write_noise(tmp_path / "a.wav", 2)).to_cut()
    lhotse_cuts = [source_cut.truncate(offset=0.5, duration=1), source_cut.resample(8000)]
    lhotse.CutSet.from_cuts(lhotse_cuts).to_file(tmp_path / "cuts.jsonl")
    for cut, lhotse_cut in zip(read_cuts(tmp_path / "cuts.jsonl"), lhotse_cuts, strict=True):
        assert (cut.load_audio()[0] == lhotse_cut.load_audio()[0]).all()


def test_load_audio_rejects_command_source(tmp_path):
    cut = Cut.from_file("a", tmp_path / "a.wav", (16000, 16000, 1), "A", "s")
    marker_path = tmp_path / "executed"
    cut.data["recording"]["sources"][0] |= {"type": "command", "source": f"touch {marker_path}"}
    with pytest.raises(UserError, match="from a command"):
        cut.load_audio()
    assert not marker_path.exists()


def test_an4_layout_lists_all_utterances(shared):
    train_clips = list_clips("an4", shared / "an4", "train")
    test_clips = list_clips("an4", shared / "an4", "test")
    assert len(train_clips) == 948
    assert len(test_clips) == 130
    assert sum(len(clip.text.split()) for clip in test_clips) == 773
    first_clip = train_clips[0]
    assert (first_clip.id, first_clip.text, first_clip.speaker) == ("an251-fash-b", "YES", "fash")


def make_cuts(durations, speaker_count):
    """Return one cut without audio for each of `durations`, with speakers assigned round-robin."""
    return [
        Cut({"id": f"u{index}", "duration": duration, "supervisions": [{"speaker": f"s{index % speaker_count}"}]})
        for index, duration in enumerate(durations)
    ]


@pytest.mark.parametrize("speaker_count", [2, 10, 20])
def test_holdout_is_speaker_disjoint_if_there_are_enough_speakers(speaker_count):
    cuts = make_cuts([1] * 200, speaker_count)
    fractions = {"dev": 0.1, "test": 0.2}
    holdout = compute_holdout_split(lambda: cuts, fractions)
    train_speakers, dev_speakers, test_speakers = (
        [cut.speaker for cut in cuts if holdout.assign_split(cut) == split] for split in ("train", "dev", "test")
    )
    assert (len(train_speakers), len(dev_speakers), len(test_speakers)) == (140, 20, 40)
    has_speaker_overlap = bool(set(train_speakers) & {*dev_speakers, *test_speakers})
    assert has_speaker_overlap == (holdout.unit != "speaker") == (speaker_count == 2)
    assert compute_holdout_split(lambda: cuts[::-1], fractions) == holdout
    if speaker_count > 2:
        dev_only_holdout = compute_holdout_split(lambda: cuts, {"dev": 0.1})
        assert dev_only_holdout.max_hash_by_split["dev"] == holdout.max_hash_by_split["dev"]


@given(st.lists(st.floats(0.1, 30), min_size=3, max_size=12), st.floats(0.01, 0.99))
def test_holdout_leaves_no_split_empty(durations, fraction):
    cuts = make_cuts(durations, speaker_count=1)
    holdout = compute_holdout_split(lambda: cuts, {"dev": fraction, "test": fraction})
    assert set(map(holdout.assign_split, cuts)) == {"train", "dev", "test"}


@given(st.lists(st.floats(0, 30), max_size=40), st.integers(1, 8))
def test_shards_are_balanced_and_contain_all_cuts_in_order(durations, shard_count):
    cuts = make_cuts(durations, speaker_count=1)
    shards = [list(select_shard(lambda: cuts, index + 1, shard_count)) for index in range(shard_count)]
    assert [cut for shard in shards for cut in shard] == cuts
    max_shard_seconds = sum(durations) / shard_count + 30.1
    assert all(sum(cut.duration for cut in shard) <= max_shard_seconds for shard in shards)


def test_synthetic_splits_have_disjoint_voices():
    voices = [voice for split_voices in VOICES_BY_SPLIT.values() for voice in split_voices]
    assert len(voices) == len(set(voices))
    assert len(VOICES_BY_SPLIT["test"]) == 8
    assert len(set(VOCABULARY)) >= 30
