"""Tests of the icefall checkpoint importer, against outputs that icefall computed."""

import ast
import os

import pytest
import torch

import khumbu
from khumbu.base.errors import UserError
from khumbu.base.tensor_files import load_tensors
from khumbu.models.directory import load_model
from khumbu.models.importers.icefall import import_icefall
from khumbu.text.bpe import train_sentencepiece


@pytest.fixture
def icefall_directory(shared):
    return shared / "icefall"


@pytest.fixture
def bpe_model_path(tmp_path):
    """A small BPE model that matches none of the icefall checkpoints."""
    train_sentencepiece(["ONE TWO THREE"]).save(tmp_path / "lang")
    return tmp_path / "lang/bpe.model"


def read_icefall_hypotheses(path):
    """Return the hypothesis text for each utterance ID in an icefall recogs file."""
    hypotheses = {}
    for line in path.read_text().splitlines():
        if "hyp=" in line:
            utterance_id = line.split(":")[0]
            words = ast.literal_eval(line.split("=")[1])
            hypotheses[utterance_id] = " ".join(words)
    return hypotheses


@pytest.mark.parametrize(
    "checkpoint_name", ["random-offline/pretrained.pt", "random-offline/epoch-1.pt", "random-causal/pretrained.pt"]
)
def test_batched_outputs_match_icefall(icefall_directory, tmp_path, cli, device, checkpoint_name):
    checkpoint_path = icefall_directory / checkpoint_name
    result = cli("import-icefall", checkpoint_path, tmp_path / "model", "--tokens", icefall_directory / "an4/bpe.model")
    assert result.exit_code == 0, result.output
    model = load_model(tmp_path / "model").model.to(device)
    reference = load_tensors(checkpoint_path.with_name("reference.safetensors"))[0]
    with torch.no_grad():
        encodings = model.encode([reference["short.features"], reference["long.features"]])
        for utterance_name, encoding in zip(["short", "long"], encodings, strict=True):
            log_probs = model.compute_ctc_log_probs(encoding)
            assert (encoding.cpu() - reference[f"{utterance_name}.encoder_out"]).abs().max() < 1e-3
            assert (log_probs.cpu() - reference[f"{utterance_name}.ctc_log_probs"]).abs().max() < 1e-3


def test_greedy_transcripts_match_icefall(shared, icefall_directory, tmp_path, device):
    import_icefall(icefall_directory / "an4/pretrained.pt", tmp_path / "model", icefall_directory / "an4/bpe.model")
    expected = read_icefall_hypotheses(icefall_directory / "an4/recogs-test-greedy_search.txt")
    audio_paths = sorted((shared / "an4/wav/an4test_clstk").rglob("*.flac"))
    recognizer = khumbu.load(tmp_path / "model", str(device), "fp32")
    results = recognizer.transcribe(audio_paths, method="rnnt-greedy", vad=False)
    assert len(audio_paths) == 130
    assert {path.stem: result.text for path, result in zip(audio_paths, results, strict=True)} == expected


@pytest.mark.parametrize(
    ("removed_prefixes", "expected_heads"), [(("ctc",), ["rnnt"]), (("decoder", "joiner", "simple"), ["ctc"])]
)
def test_checkpoint_with_one_head_is_imported(icefall_directory, tmp_path, removed_prefixes, expected_heads):
    state_dict = torch.load(icefall_directory / "random-offline/pretrained.pt", weights_only=True)["model"]
    remaining_weights = {key: tensor for key, tensor in state_dict.items() if not key.startswith(removed_prefixes)}
    torch.save({"model": remaining_weights}, tmp_path / "checkpoint.pt")
    import_icefall(tmp_path / "checkpoint.pt", tmp_path / "model", icefall_directory / "an4/bpe.model")
    assert load_model(tmp_path / "model").model.heads == expected_heads


def test_vocabulary_size_mismatch_is_rejected(icefall_directory, tmp_path, bpe_model_path):
    with pytest.raises(UserError, match=r"was trained with 90.*lang_bpe_90"):
        import_icefall(icefall_directory / "an4/pretrained.pt", tmp_path / "model", bpe_model_path)
    assert not (tmp_path / "model").exists()


def test_non_zipformer_checkpoint_is_rejected(tmp_path, bpe_model_path):
    torch.save({"model": torch.nn.LSTM(4, 4).state_dict()}, tmp_path / "checkpoint.pt")
    with pytest.raises(UserError, match="is not the Zipformer"):
        import_icefall(tmp_path / "checkpoint.pt", tmp_path / "model", bpe_model_path)


def test_arbitrary_objects_are_not_unpickled(tmp_path, bpe_model_path):
    marker_path = tmp_path / "unpickled"

    class ObjectWithUnpickleSideEffect:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    torch.save({"model": {}, "sampler": ObjectWithUnpickleSideEffect()}, tmp_path / "checkpoint.pt")
    with pytest.raises(UserError, match="could run code"):
        import_icefall(tmp_path / "checkpoint.pt", tmp_path / "model", bpe_model_path)
    assert not marker_path.exists()


@pytest.mark.parametrize("content", [b"", b"not a checkpoint", b"PK\x03\x04truncated"])
def test_invalid_checkpoint_file_is_rejected(tmp_path, bpe_model_path, content):
    (tmp_path / "checkpoint.pt").write_bytes(content)
    with pytest.raises(UserError, match=r"checkpoint\.pt"):
        import_icefall(tmp_path / "checkpoint.pt", tmp_path / "model", bpe_model_path)


def test_non_empty_output_directory_is_not_overwritten(tmp_path, bpe_model_path):
    with pytest.raises(UserError, match="never overwritten"):
        import_icefall(tmp_path / "checkpoint.pt", bpe_model_path.parent, bpe_model_path)
