"""Compares the GPU code paths of inference with the CPU ones. Without a GPU, they run on the CPU or on `meta`."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_character_tokenizer, make_tiny_model

from khumbu.config.model import FbankConfig
from khumbu.features import fbank
from khumbu.search import transducer
from khumbu.search.beam import BeamSearchOptions
from khumbu.search.greedy import TransducerGreedySearch

TOKENIZER = make_character_tokenizer("abc ")


def search_in_two_chunks(search, search_inputs):
    search.advance([frames[:3] for frames in search_inputs])
    search.advance([frames[3:] for frames in search_inputs])
    return search.get_hypotheses(4)


def get_alignments(hypotheses):
    return [(hypothesis.tokens, hypothesis.first_frames) for hypothesis in hypotheses]


def get_scores(hypotheses):
    return [hypothesis.score for hypothesis in hypotheses]


def assert_nbest_lists_equal(actual_lists, expected_lists):
    for actual, expected in zip(actual_lists, expected_lists, strict=True):
        assert get_alignments(actual) == get_alignments(expected)
        assert get_scores(actual) == pytest.approx(get_scores(expected), abs=1e-3)


@pytest.mark.parametrize("max_table_elements", [0, 1 << 20])
@settings(max_examples=10)
@given(lengths=st.lists(st.integers(0, 20), min_size=1, max_size=4), context_size=st.integers(1, 3))
def test_device_greedy_search_equals_beam_size_one(monkeypatch, device, max_table_elements, lengths, context_size):
    monkeypatch.setattr(transducer, "_MAX_TABLE_ELEMENTS", max_table_elements)
    head = make_tiny_model(TOKENIZER, context=context_size).model.transducer
    search_inputs = [torch.randn(length, 16) for length in lengths]
    beam_search = transducer.TransducerBeamSearch(head, TOKENIZER, len(lengths), BeamSearchOptions(beam_size=1))
    expected = search_in_two_chunks(beam_search, search_inputs)
    greedy_search = TransducerGreedySearch(head.to(device), TOKENIZER, len(lengths))
    actual = search_in_two_chunks(greedy_search, [frames.to(device) for frames in search_inputs])
    assert_nbest_lists_equal(actual, expected)


def test_greedy_search_does_not_synchronize_with_device():
    head = make_tiny_model(TOKENIZER).model.transducer.to("meta")
    chunks = [torch.empty(length, 16, device="meta") for length in (5, 0, 9)]
    results = TransducerGreedySearch(head, TOKENIZER, 3).search_on_device(chunks)
    assert [result.shape for result in results] == [(3, 9)] * 3


def test_threaded_beam_search_with_predictor_table_equals_cached_predictor(monkeypatch, device):
    monkeypatch.setattr(transducer, "_MIN_HYPOTHESES_PER_THREAD", 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    head = make_tiny_model(TOKENIZER).model.transducer
    search_inputs = [torch.randn(length, 16) for length in (12, 0, 30, 7, 21)]
    options = BeamSearchOptions(beam_size=4)
    cached_search = transducer.TransducerBeamSearch(head, TOKENIZER, len(search_inputs), options)
    expected = search_in_two_chunks(cached_search, search_inputs)
    table_search = transducer.TransducerBeamSearch(head.to(device), TOKENIZER, len(search_inputs), options)
    table_search._predictor.precompute_table()
    actual = search_in_two_chunks(table_search, [frames.to(device) for frames in search_inputs])
    assert_nbest_lists_equal(actual, expected)


@pytest.mark.filterwarnings("ignore:Setting snip_edges")
@pytest.mark.parametrize("sample_rate", [8000, 16000, 22050])
@settings(max_examples=15)
@given(st.lists(st.integers(0, 2000), min_size=1, max_size=4))
def test_concatenated_fbank_equals_per_clip_fbank(device, sample_rate, extra_lengths):
    config = FbankConfig(sample_rate=sample_rate, bins=40)
    rng = np.random.default_rng(0)
    window_length = sample_rate // 40
    clips = [rng.uniform(-1, 1, window_length + extra_length).astype("f4") for extra_length in extra_lengths]
    fbank_layer = fbank._make_lhotse_layer(config, device, snip_edges=True)
    actual = fbank.compute_concatenated_features(fbank_layer, clips, sample_rate)
    expected = fbank.Fbank(config, "lhotse")(clips)
    torch.testing.assert_close([features.cpu() for features in actual], expected, atol=2e-3, rtol=0)
