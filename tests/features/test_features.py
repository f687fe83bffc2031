"""Fbank extraction and feature storage, compared with Lhotse."""

import numpy as np
import pytest
import torch
from lhotse import CutSet
from lhotse import Fbank as LhotseFbank
from support import write_noise

from khumbu.audio.io import read_audio, read_audio_shape
from khumbu.base.errors import UserError
from khumbu.config.model import FbankConfig
from khumbu.corpus.cuts import Cut, write_cuts
from khumbu.features.extraction import ExtractionSummary, extract_features
from khumbu.features.fbank import Fbank
from khumbu.features.store import StoredFeatures, register_with_lhotse

parametrize_extractor = pytest.mark.parametrize(
    "extractor", ["lhotse", pytest.param("kaldifeat", marks=pytest.mark.kaldifeat)]
)


def make_cut_from_file(path):
    return Cut.from_file(path.stem, path, read_audio_shape(path), "TEXT", "speaker")


def generate_white_noise(sample_count):
    return np.random.default_rng(sample_count).uniform(-0.5, 0.5, sample_count).astype("f4")


@parametrize_extractor
@pytest.mark.parametrize("sample_count", [0, 1, 399, 400, 16079, 16080])
def test_fbank_matches_lhotse_default_extractor(extractor, device, sample_count):
    """White noise also has energy between 7.6 and 8 kHz, where the defaults of kaldifeat and Lhotse differ."""
    clips = [generate_white_noise(sample_count), generate_white_noise(5000)]
    fbank = Fbank(FbankConfig(), extractor, device)
    for clip, actual in zip(clips, fbank(clips), strict=True):
        padded_clip = np.pad(clip, (0, max(0, 400 - len(clip))))
        expected = LhotseFbank().extract(padded_clip, 16000)
        np.testing.assert_allclose(actual.cpu(), expected, atol=2e-3)


@pytest.mark.kaldifeat
def test_kaldifeat_matches_lhotse_on_real_speech(shared, device):
    an4_paths = sorted((shared / "an4/wav/an4test_clstk").rglob("*.flac"))
    librispeech_paths = sorted(shared.glob("librispeech/dev*/84/*/*.opus"))
    clips = [read_audio(path)[0] for path in an4_paths + librispeech_paths]
    kaldifeat_features = torch.cat(Fbank(FbankConfig(), "kaldifeat", device)(clips))
    lhotse_features = torch.cat(Fbank(FbankConfig(), "lhotse", device)(clips))
    assert (kaldifeat_features - lhotse_features).abs().max() < 2e-3


@pytest.mark.kaldifeat
def test_auto_extractor_selects_kaldifeat():
    assert Fbank(FbankConfig()).extractor_name == "kaldifeat"


@parametrize_extractor
def test_lhotse_reads_features_stored_for_any_sample_rate_and_speed_factor(tmp_path, extractor):
    cuts = []
    for sample_rate, channel_count in (8000, 1), (16000, 1), (48000, 2):
        audio_path = write_noise(tmp_path / f"{sample_rate}.wav", 1, sample_rate, channel_count=channel_count)
        cuts.append(make_cut_from_file(audio_path))
    fbank = Fbank(FbankConfig(), extractor)
    features_path = tmp_path / "feats"
    summary = ExtractionSummary()
    output_cuts = list(extract_features(cuts, fbank, features_path, str(features_path), summary, (1, 0.9)))
    stored_features = [StoredFeatures.from_cut(cut).load() for cut in output_cuts]
    assert [features.shape for features in stored_features] == [(100, 80), (111, 80)] * 3

    samples, _ = read_audio(tmp_path / "16000.wav")
    (expected_features,) = fbank([samples])
    np.testing.assert_allclose(stored_features[2], expected_features, atol=1e-2)

    write_cuts(tmp_path / "cuts.jsonl.gz", output_cuts)
    register_with_lhotse()
    for features, lhotse_cut in zip(stored_features, CutSet.from_file(tmp_path / "cuts.jsonl.gz"), strict=True):
        np.testing.assert_array_equal(lhotse_cut.load_features(), features)
        assert lhotse_cut.supervisions[0].text == "TEXT"


def test_truncated_audio_is_excluded_and_reported(tmp_path):
    complete_path = write_noise(tmp_path / "complete.flac", 2)
    truncated_path = write_noise(tmp_path / "truncated.flac", 2)
    cuts = [make_cut_from_file(complete_path), make_cut_from_file(truncated_path)]
    truncated_path.write_bytes(truncated_path.read_bytes()[:20000])
    summary = ExtractionSummary()
    output_cuts = list(extract_features(cuts, Fbank(FbankConfig()), tmp_path / "feats", "feats", summary))
    assert [cut.id for cut in output_cuts] == ["complete"]
    assert list(summary.left_out) == ["truncated"]


def test_precomputed_features_of_incompatible_type_are_rejected(tmp_path):
    metadata = {"type": "whisper-fbank", "num_features": 80, "frame_shift": 0.01, "sampling_rate": 16000}
    cut = Cut({"id": "a", "features": metadata})
    with pytest.raises(UserError, match="whisper-fbank"):
        list(extract_features([cut], Fbank(FbankConfig()), tmp_path / "feats", "feats", ExtractionSummary()))
