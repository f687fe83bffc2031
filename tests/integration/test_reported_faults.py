"""Regression tests for bugs that users of other toolkits have reported."""

import numpy as np
import pytest
import soundfile
import torch
from runs import make_training_setup
from support import make_character_tokenizer, make_tiny_model

from khumbu.config.model import FbankConfig
from khumbu.corpus.cuts import Cut
from khumbu.features.extraction import ExtractionSummary, extract_features
from khumbu.features.fbank import Fbank
from khumbu.features.store import StoredFeatures
from khumbu.inference.recognizer import Recognizer
from khumbu.training.data.batches import Batch

SAMPLE_RATE = 16000


def make_modulated_noise(rng, seconds):
    """Return `(samples,)` Gaussian noise with sinusoidal amplitude modulation."""
    sample_count = SAMPLE_RATE * seconds
    envelope = np.sin(np.arange(sample_count) / 900)
    return rng.normal(0, 0.1, sample_count) * envelope


@pytest.mark.parametrize("texts", [["", "ab"], ["", ""]])
@torch.no_grad()
def test_empty_transcript_loss_equals_all_blank_path(tmp_path, texts):
    trainer, training_set, _ = make_training_setup(tmp_path, texts)
    model = trainer.model.eval()
    examples = training_set.examples.read_examples([0, 1])
    batch = Batch.from_examples(examples, [example.features.load() for example in examples])
    losses, encoder_out, encoder_out_lengths = trainer.objective.compute_losses(model, batch)

    utterance_encoder_out = encoder_out[0, : encoder_out_lengths[0]]
    transducer = model.transducer
    initial_context = torch.tensor([-1, 0])
    predictor_out = transducer.run_predictor(initial_context)
    joiner_logits = transducer.run_joiner(
        transducer.from_encoder(utterance_encoder_out), transducer.from_predictor(predictor_out)
    )
    log_probs_by_loss = {
        "ctc": model.compute_ctc_log_probs(utterance_encoder_out),
        "pruned": joiner_logits.log_softmax(-1),
    }
    for loss_name, log_probs in log_probs_by_loss.items():
        expected_loss = float(-log_probs[:, 0].sum())
        assert float(losses[loss_name].per_utterance[0]) == pytest.approx(expected_loss, rel=1e-4)


@pytest.mark.parametrize("method", ["ctc-beam", "rnnt-beam"])
@pytest.mark.parametrize("encoder", ["light", "zipformer"])
def test_short_clip_transcript_is_independent_of_batch_padding(tmp_path, encoder, method):
    loaded_model = make_tiny_model(make_character_tokenizer("ab "), encoder=encoder)
    recognizer = Recognizer(loaded_model, tmp_path)
    rng = np.random.default_rng(0)
    short_clip = make_modulated_noise(rng, seconds=1)
    long_clip = make_modulated_noise(rng, seconds=15)
    unbatched_transcript = recognizer.transcribe(short_clip, method=method, vad=False)
    _, batched_transcript = recognizer.transcribe([long_clip, short_clip], method=method, vad=False)
    assert unbatched_transcript.text != ""
    assert batched_transcript.text == unbatched_transcript.text


def test_features_near_nyquist_frequency_match_in_training_and_inference(tmp_path):
    sample_times = np.arange(SAMPLE_RATE) / SAMPLE_RATE
    samples = sum(np.sin(2 * np.pi * frequency * sample_times) for frequency in (7650, 7800, 7950)) / 4
    audio_path = tmp_path / "a.wav"
    soundfile.write(audio_path, samples, SAMPLE_RATE)

    cuts = [Cut.from_file("a", audio_path, (len(samples), SAMPLE_RATE, 1), "", None)]
    store_path = tmp_path / "features"
    (cut,) = extract_features(cuts, Fbank(FbankConfig()), store_path, str(store_path), ExtractionSummary())
    training_features = StoredFeatures.from_cut(cut).load()

    recognizer = Recognizer(make_tiny_model(make_character_tokenizer("ab ")), tmp_path)
    clips = [segment.samples for segment in recognizer.segment_audio(audio_path, vad=False)]
    (inference_features,) = recognizer.compute_encoder_inputs(clips)
    np.testing.assert_allclose(training_features, inference_features, rtol=1e-3, atol=1e-3)
