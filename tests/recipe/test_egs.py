"""The AN4 and LibriSpeech recipes, on miniature corpora with the same layout, served from a local HTTP server."""

import gzip
import hashlib
import shutil

import lhotse
import numpy as np
import pytest
from recipes import TINY_MODEL_SETTINGS, read_results, run_recipe
from servers import make_tar_archive
from support import REPOSITORY_ROOT, make_lm, write_librispeech_subset, write_noise

from khumbu.corpus.cuts import read_cuts
from khumbu.features.store import StoredFeatures

TEXTS = ["A CAT", "A DOG", "THE CAT", "THE END"]


@pytest.fixture
def openslr_environment(tmp_path, server):
    """The environment variables that redirect the recipe's downloads to `server`."""
    listing_lines = []
    for line in (REPOSITORY_ROOT / "egs/librispeech/local/archives.txt").read_text().splitlines()[1:]:
        part, resource_id, _ = line.split()
        archive_member = part if part == "musan" else f"LibriSpeech/{part}"
        if part == "musan":
            write_noise(tmp_path / "site/musan/noise/free-sound/noise-free-sound-0000.wav", 3)
        else:
            write_librispeech_subset(tmp_path / "site" / archive_member, TEXTS)
        archive = make_tar_archive(tmp_path / "site" / archive_member, archive_member)
        server.files[f"/{resource_id}/{part}.tar.gz"] = archive
        listing_lines.append(f"{part} {resource_id} {hashlib.md5(archive).hexdigest()}\n")
    for order, name in (3, "3-gram.pruned.1e-7"), (4, "4-gram"):
        make_lm(tmp_path / "lm.arpa", [*TEXTS, "A BIRD AT THE END"], order)
        server.files[f"/11/{name}.arpa.gz"] = gzip.compress(
            (tmp_path / "lm.arpa").read_bytes().replace(b"<unk>", b"<UNK>")
        )
    server.files["/11/librispeech-lm-norm.txt.gz"] = gzip.compress(b"\nA TOAD\nTHE GOAT\n" * 3)
    lexicon_lines = [f"{word}  {' '.join(word)}\n" for word in {*" ".join(TEXTS).split(), "BIRD"}]
    server.files["/11/librispeech-lexicon.txt"] = "".join(lexicon_lines).encode()
    (tmp_path / "archives.txt").write_text("".join(listing_lines))
    return {"OPENSLR_URL": server.url, "OPENSLR_LISTING": str(tmp_path / "archives.txt")}


@pytest.mark.slow
def test_960h_config_runs_from_download_to_results(tmp_path, server, openslr_environment):
    server.truncated_response_count = 1
    settings = ["model.preset=zipformer-tiny", "train.epochs=1", "decode.methods=[rnnt-beam-lm-tokenlm-rescore]"]
    work_directory = tmp_path / "work"
    output = run_recipe(
        work_directory,
        "--config=960h",
        "--nj=1",
        settings=settings,
        recipe="egs/librispeech",
        environment=openslr_environment,
    )[1]
    assert "tokens.size is 500" in output
    assert [name for name, _ in read_results(work_directory, "960h")] == ["dev", "test-clean", "test-other"]
    assert len(list(read_cuts(work_directory / "data/fbank/cuts_train.jsonl.gz"))) == 3 * 3 * len(TEXTS)
    assert len(list(read_cuts(work_directory / "data/fbank/cuts_noise.jsonl.gz"))) == 1
    assert "BIRD" in (work_directory / "exp/960h/model/lm/rescore.lm/words.txt").read_text()
    assert "egs/librispeech/run.sh --work-dir" in (work_directory / "exp/960h/RESULTS.md").read_text()


@pytest.mark.slow
def test_mini_hybrid_config_downloads_lexicon_and_ngrams(tmp_path, server, openslr_environment):
    work_directory = tmp_path / "work"
    settings = ["model.light.dim=16", "model.light.layers=1", "train.epochs=1", "decode.beam=1"]
    recipe_options = {"recipe": "egs/librispeech", "environment": openslr_environment, "settings": settings}
    run_recipe(work_directory, "--config=mini-hybrid", "--nj=1", **recipe_options)
    assert ("dev-clean-2", "hmm-beam-lm-rescore") in read_results(work_directory, "mini-hybrid")
    assert "BIRD B I R D" in (work_directory / "exp/mini-hybrid/model/lexicon.txt").read_text()
    assert not any("lm-norm" in path for path, _ in server.requests)


def test_100h_config_with_corpus_dir_downloads_only_missing_files(tmp_path, server, openslr_environment):
    options = "--config", "100h", "--corpus-dir", tmp_path / "site/LibriSpeech", "--stop-stage", 1
    output = run_recipe(tmp_path / "work", *options, recipe="egs/librispeech", environment=openslr_environment)[1]
    assert {path.split("/")[1] for path, _ in server.requests} == {"11"}
    assert "train: 4 utterances" in output
    assert "noise: 1 utterances" in output


@pytest.mark.slow
def test_default_mini_config_accepts_lm_text_and_external_arpa(tmp_path, openslr_environment):
    (tmp_path / "extra.txt").write_text("a goat\n")
    make_lm(tmp_path / "external.arpa", ["a cat", "the toad"])
    recipe_options = {"recipe": "egs/librispeech", "environment": openslr_environment}
    output = run_recipe(tmp_path / "work", "--stop-stage", 4, settings=["lm.text=extra.txt"], **recipe_options)[1]
    assert "dev-clean-2: 4 utterances" in output
    assert "\tGOAT\t" in (tmp_path / "work/data/lm/word.arpa").read_text()
    settings = ["lm.text=extra.txt", "lm.arpa=external.arpa", "lm.arpa_weight=0.5"]
    assert run_recipe(tmp_path / "work", "--stop-stage", 4, settings=settings, **recipe_options)[0] == [4]
    assert {"goat", "toad"} < set((tmp_path / "work/data/lm/word.lm/words.txt").read_text().split())


def test_an4_recipe_downloads_and_prepares_corpus(tmp_path, server):
    (tmp_path / "an4/etc").mkdir(parents=True)
    for part, utterance_count in ("train", 20), ("test", 2):
        file_ids = {
            f"an{index}-s{part}{index}-b": f"{part}_clstk/s{part}{index}/an{index}-s{part}{index}-b"
            for index in range(utterance_count)
        }
        (tmp_path / f"an4/etc/an4_{part}.fileids").write_text("".join(f"{file_id}\n" for file_id in file_ids.values()))
        transcription = "".join(f"<s> GO </s> ({utterance_id})\n" for utterance_id in file_ids)
        (tmp_path / f"an4/etc/an4_{part}.transcription").write_text(transcription)
        for utterance_id, file_id in file_ids.items():
            write_noise(tmp_path / f"an4/wav/{file_id}.wav", 0.2, seed=list(utterance_id.encode()))
    server.files["/an4.tar.gz"] = make_tar_archive(tmp_path / "an4", "an4-0123abc")
    environment = {"AN4_URL": server.url + "/an4.tar.gz"}
    output = run_recipe(tmp_path / "work", "--stop-stage", 1, recipe="egs/an4", environment=environment)[1]
    assert "test: 2 utterances" in output
    assert (tmp_path / "work/download/etc/an4_train.fileids").exists()


@pytest.mark.slow
def test_icefall_manifests_and_features_are_used_without_conversion(tmp_path, monkeypatch):
    """The inputs match icefall's prepare.sh: lilcom features, paths relative to the recipe, and windowed MUSAN cuts."""
    (tmp_path / "ASR/data/fbank").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "ASR")
    expected_features = {}
    manifest_names = {part: f"librispeech_cuts_{part}" for part in ("train", "dev", "test")} | {"musan": "musan_cuts"}
    for part, name in manifest_names.items():
        cuts = []
        for index, text in enumerate(TEXTS):
            cut = lhotse.Recording.from_file(write_noise(tmp_path / f"audio/{part}{index}.wav", seed=index)).to_cut()
            if part != "musan":
                cut.supervisions = [lhotse.SupervisionSegment(cut.id, cut.id, 0, 1, text=text)]
            cuts.append(cut)
        feature_cuts = lhotse.CutSet.from_cuts(cuts).compute_and_store_features(
            lhotse.Fbank(), f"data/fbank/feats_{part}", storage_type=lhotse.LilcomChunkyWriter, progress_bar=False
        )
        if part == "musan":
            feature_cuts = feature_cuts.cut_into_windows(0.5).to_eager()
        feature_cuts.to_file(f"data/fbank/{name}.jsonl.gz")
        expected_features |= {cut.id: cut.load_features() for cut in feature_cuts}
    shutil.rmtree(tmp_path / "audio")
    settings = [
        *TINY_MODEL_SETTINGS,
        "corpus.manifests=ASR/data/fbank",
        "corpus.noise=musan",
        "decode.methods=ctc-greedy",
    ]
    run_recipe(tmp_path / "work", "--nj", 1, settings=settings)
    assert read_results(tmp_path / "work")["test", "ctc-greedy"]["words"] == 8
    assert not any(path.stat().st_size for path in (tmp_path / "work/data/fbank").glob("*.f16"))
    output_cuts = [cut for path in (tmp_path / "work/data/fbank").glob("cuts_*") for cut in read_cuts(path)]
    assert len(output_cuts) == len(expected_features)
    for cut in output_cuts:
        np.testing.assert_array_equal(StoredFeatures.from_cut(cut).load(), expected_features[cut.id])
