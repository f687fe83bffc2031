"""The HMM head: unit tying, the flat-start GMM, and frame-level training."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from khumbu.config.recipe import Config
from khumbu.features.store import StoredFeatures
from khumbu.losses.graph import compute_graph_posteriors
from khumbu.losses.topologies import build_hmm_graph
from khumbu.models.hmm import HmmHead, tie_biphones
from khumbu.text.lexicon import SILENCE_ID, PhoneTokenizer
from khumbu.training.data.batches import Batch
from khumbu.training.data.examples import Example
from khumbu.training.gmm import compute_observations, train_monophone_gmm
from khumbu.training.trainer import Trainer

LEXICON = [("AB", ("a", "b")), ("BC", ("b", "c")), ("CAB", ("c", "a", "b")), ("CA", ("c", "a"))]
STRIDE = 3


def synthesize_utterance(tokenizer, rng):
    """Return a text, its features, in which each phone raises one band, and the token of each encoder frame."""
    text = " ".join(rng.choice(["AB", "BC", "CAB", "CA"], 3))
    frame_tokens = [SILENCE_ID] * rng.integers(3, 9)
    for (pronunciation,) in tokenizer.encode_word_alternatives(text):
        for token in pronunciation:
            frame_tokens += [token] * rng.integers(2, 6)
        frame_tokens += [SILENCE_ID] * rng.choice([0, 6])
    features = rng.standard_normal((STRIDE * len(frame_tokens), 80), np.float32)
    for frame, token in zip(features, np.repeat(frame_tokens, STRIDE), strict=True):
        if token != SILENCE_ID:
            frame[25 * (token - 3) : 25 * (token - 2)] += 6
    return text, features, np.array(frame_tokens)


@pytest.fixture(scope="module")
def corpus():
    tokenizer = PhoneTokenizer(LEXICON)
    rng = np.random.default_rng(0)
    utterances = [synthesize_utterance(tokenizer, rng) for _ in range(60)]
    texts = [text for text, _, _ in utterances]
    tokenizer.count_bigrams(texts)
    observations = [compute_observations(torch.from_numpy(features), len(tokens)) for _, features, tokens in utterances]
    return tokenizer, utterances, train_monophone_gmm(observations, texts, tokenizer)


def test_frequent_biphones_get_units_and_others_share_monophone():
    counts = np.zeros((5, 5))
    counts[3, 4] = 100
    counts[SILENCE_ID, 3] = 50
    counts[4, 3] = 40
    counts[4, SILENCE_ID] = 900
    counts[3, 3] = 5
    unit_table = tie_biphones(counts, biphone_count=2)
    assert [unit_table[3, 4], unit_table[SILENCE_ID, 3], unit_table[0, 3]] == [5, 6, 6]
    assert [unit_table[4, 3], unit_table[4, SILENCE_ID]] == [3, SILENCE_ID]
    assert tie_biphones(counts, biphone_count=9)[3, 3] == 3


def test_token_posteriors_sum_states_of_each_token(corpus):
    tokenizer = corpus[0]
    head = HmmHead(4, len(tokenizer), biphone_count=3)
    head.initialize_units(tokenizer.bigram_counts)
    encoder_out = torch.randn(2, 4)
    unit_posteriors = head(encoder_out).exp().unflatten(1, (-1, 2)).sum(2)
    actual = head.compute_token_log_probs(encoder_out).exp()
    for token in range(3, len(tokenizer)):
        torch.testing.assert_close(actual[:, token], unit_posteriors[:, head.unit_table[:, token].unique()].sum(1))
    torch.testing.assert_close(actual.sum(1), torch.ones(2))


def test_bigram_counts_survive_saving(corpus, tmp_path):
    tokenizer = corpus[0]
    tokenizer.save(tmp_path)
    np.testing.assert_array_equal(PhoneTokenizer.load(tmp_path / "lexicon.txt").bigram_counts, tokenizer.bigram_counts)


def test_flat_start_gmm_recovers_alignment(corpus):
    tokenizer, utterances, gmm = corpus
    monophone_table = np.tile(np.arange(len(tokenizer)), (len(tokenizer), 1))
    matches = []
    for text, features, frame_tokens in utterances:
        lengths = torch.tensor([len(frame_tokens)])
        scores = gmm.score_batch(torch.from_numpy(features)[None], STRIDE * lengths, lengths)
        graph = build_hmm_graph(tokenizer.encode_word_alternatives(text), monophone_table, SILENCE_ID)
        _, posteriors = compute_graph_posteriors(scores, lengths, [graph])
        matches += list(posteriors[0].argmax(1).numpy() // 2 == frame_tokens)
    assert np.mean(matches) > 0.85


def test_training_learns_frame_labels_and_their_prior(corpus):
    tokenizer, utterances, gmm = corpus
    model_settings = {"heads": "hmm", "biphones": 4, "light": {"dim": 16, "layers": 1, "stride": STRIDE}}
    settings = {"tokens": {"unit": "phone", "lexicon": "unused"}, "model": model_settings, "train": {"device": "cpu"}}
    trainer = Trainer.from_config(Config.model_validate(settings), tokenizer)
    trainer.objective = replace(trainer.objective, gmm=gmm)
    examples = [Example("", text, np.array(tokenizer.encode(text), np.int32), None, 0) for text, _, _ in utterances]
    batch = Batch.from_examples(examples[:20], [features for _, features, _ in utterances[:20]])
    batch = replace(batch, input_type=StoredFeatures)
    for step in range(120):
        trainer.train_step([batch], step, 0.02, warmup_fraction=min(1, step / 40))

    model = trainer.model.eval()
    held_out = utterances[20:]
    encoder_out = torch.cat(model.encode([torch.from_numpy(features) for _, features, _ in held_out]))
    predicted_tokens = model.compute_search_input("hmm_tokens", encoder_out).argmax(1).clamp(min=SILENCE_ID).numpy()
    expected_tokens = np.concatenate([frame_tokens for _, _, frame_tokens in held_out])
    assert np.mean(predicted_tokens == expected_tokens) > 0.8
    silence_prior = model.hmm.log_prior[2 * SILENCE_ID : 2 * SILENCE_ID + 2].exp().sum().item()
    assert silence_prior == pytest.approx(np.mean(expected_tokens == SILENCE_ID), abs=0.1)
