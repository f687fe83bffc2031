"""Tests of k2 graph decoding, n-best extraction, lattice rescoring and oracle errors against brute force."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import jiwer
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ArpaOracle, make_lm, make_tiny_model

from khumbu.config.methods import DecodingMethod
from khumbu.config.recipe import DecodeConfig
from khumbu.inference.decoding.decoder import Decoder
from khumbu.inference.decoding.resources import DecodingResources
from khumbu.inference.transcript import FrameTiming, Transcript
from khumbu.lm.vocabulary import get_encodable_words
from khumbu.search.lattice import Lattice, count_oracle_errors
from khumbu.search.lattice_paths import RescoringParameters, find_nbest_paths
from khumbu.text.bpe import train_sentencepiece
from khumbu.text.lexicon import PhoneTokenizer

OUTPUT_STRINGS = ["", " a", "b", " ab", " ", " b"]
PHONE_TOKENIZER = PhoneTokenizer(
    [("A", ("x",)), ("A", ("y", "z")), ("TO", ("x", "y")), ("TWO", ("x", "y")), ("ZED", ("z",))]
)
LM_SENTENCES = ["A TO ZED", "TWO A", "A TO A", "ZED ZED", "TWO TWO OTHER", "A A"]


class LatticePath(NamedTuple):
    score: float
    graph_score: float
    outputs: tuple[int, ...]


@st.composite
def draw_lattice_and_paths(draw):
    """Draw a random lattice, and enumerate its paths."""
    state_count = draw(st.integers(2, 6))
    chain_arcs = [(state, state + 1) for state in range(state_count - 1)]
    possible_arcs = list(itertools.combinations(range(state_count), 2))
    extra_arcs = draw(st.lists(st.sampled_from(possible_arcs), max_size=7))
    arcs = sorted(chain_arcs + extra_arcs)
    arc_outputs = [draw(st.lists(st.integers(1, 5), max_size=2)) for _ in arcs]
    scores, graph_scores = np.random.default_rng(len(arcs)).standard_normal((2, len(arcs)), "f4")

    def enumerate_arc_sequences(state):
        if state == state_count - 1:
            yield []
        for arc, (source_state, target_state) in enumerate(arcs):
            if source_state == state:
                for suffix in enumerate_arc_sequences(target_state):
                    yield [arc, *suffix]

    paths = []
    for path_arcs in enumerate_arc_sequences(0):
        outputs = tuple(label for arc in path_arcs for label in arc_outputs[arc])
        paths.append(LatticePath(scores[path_arcs].sum(), graph_scores[path_arcs].sum(), outputs))

    source_states, target_states = np.array(arcs, np.int32).T.copy()
    lattice = Lattice(
        source_states=source_states,
        target_states=target_states,
        tokens=np.zeros_like(source_states),
        scores=scores,
        graph_scores=graph_scores,
        outputs=np.array(list(itertools.chain(*arc_outputs)), np.int32),
        output_offsets=np.cumsum([0, *map(len, arc_outputs)], dtype=np.int32),
    )
    return lattice, paths


def decode_outputs(outputs):
    return " ".join("".join(OUTPUT_STRINGS[label] for label in outputs).split())


@given(draw_lattice_and_paths(), st.integers(1, 5))
def test_nbest_list_equals_brute_force(lattice_and_paths, max_paths):
    lattice, paths = lattice_and_paths
    best_scores = {path.outputs: path.score for path in sorted(paths)}
    scored_texts = [(score, decode_outputs(outputs)) for outputs, score in best_scores.items()]
    expected = [(pytest.approx(score, abs=1e-4), text) for score, text in sorted(scored_texts, reverse=True)]
    hypotheses = find_nbest_paths(lattice, OUTPUT_STRINGS, max_paths)
    assert [(hypothesis.score, hypothesis.text) for hypothesis in hypotheses] == expected[:max_paths]


@given(
    draw_lattice_and_paths(), st.lists(st.sampled_from(["a", "ab", "b", "abb"]), min_size=1, max_size=4).map(" ".join)
)
def test_oracle_error_count_is_minimum_over_paths(lattice_and_paths, reference):
    lattice, paths = lattice_and_paths
    min_error_rate = min(jiwer.wer(reference, decode_outputs(path.outputs)) for path in paths)
    expected = round(min_error_rate * len(reference.split()))
    assert count_oracle_errors([lattice], OUTPUT_STRINGS, [reference]) == expected


@given(draw_lattice_and_paths())
def test_whole_lattice_rescoring_equals_brute_force(tmp_path, lattice_and_paths):
    lattice, paths = lattice_and_paths
    lm = make_lm(tmp_path / "lm", ["1 2 3 1", "3 3 2", "4 1 2 2", "1 2 3 4"], 4)
    oracle = ArpaOracle(tmp_path / "lm")
    lm_word_ids = np.array(lm.encode_words("012345"))
    rescoring = RescoringParameters(
        lm.automaton, lm.start_state, lm_word_ids, lm_weight=0.7, replaced_graph_fraction=0.5
    )

    def rescore_path(path):
        lm_score = math.log(10) * oracle.score_sentence([str(label) for label in path.outputs])
        return path.score - 0.5 * path.graph_score + 0.7 * lm_score

    best_hypothesis = find_nbest_paths(lattice, OUTPUT_STRINGS, 50, rescoring)[0]
    assert best_hypothesis.score == pytest.approx(max(map(rescore_path, paths)), abs=1e-3)


def make_graph_decoder(directory, tokenizer, sentences, device, graph_name, topology="standard", max_ngrams=1000):
    """Return a decoder with a bigram `hlg` or `lg` graph and a trigram rescoring LM, both from `sentences`."""
    from khumbu.fsa.graphs import build_decoding_graph

    lm = make_lm(directory / "word.arpa", sentences, 2)
    make_lm(directory / "rescore.arpa", sentences, 3)
    word_to_id = get_encodable_words(lm, tokenizer, "lm")
    ctc_topology = topology if graph_name == "hlg" else None
    build_decoding_graph(directory / graph_name, lm, word_to_id, tokenizer, max_ngrams, ctc_topology)
    loaded_model = make_tiny_model(tokenizer)
    loaded_model = replace(loaded_model, model=loaded_model.model.to(device))
    resource_paths = {graph_name: directory / graph_name, "rescore": directory / "rescore.arpa"}
    resources = DecodingResources(resource_paths, tokenizer)
    return Decoder(loaded_model, resources, DecodeConfig(lattice_beam=30, paths=200))


def compute_sentence_viterbi_scores(log_probs):
    """Return the score of the best CTC alignment of every sentence that can be aligned to `log_probs`."""
    phone_sequence_scores = {}
    for alignment in itertools.product([0, 3, 4, 5], repeat=len(log_probs)):
        phones = tuple(token for token, _ in itertools.groupby(alignment) if token)
        score = sum(frame[token] for frame, token in zip(log_probs, alignment, strict=True))
        phone_sequence_scores[phones] = max(phone_sequence_scores.get(phones, -math.inf), score)
    sentence_scores = {}
    for word_count in range(len(log_probs) + 1):
        for words in itertools.product(PHONE_TOKENIZER.pronunciations, repeat=word_count):
            sentence = " ".join(words)
            variants = itertools.product(*PHONE_TOKENIZER.encode_word_alternatives(sentence))
            phone_sequences = (tuple(itertools.chain(*variant)) for variant in variants)
            scores = [phone_sequence_scores[phones] for phones in phone_sequences if phones in phone_sequence_scores]
            if scores:
                sentence_scores[sentence] = max(scores)
    return sentence_scores


@pytest.mark.k2
@pytest.mark.parametrize(
    ("method_name", "lm_name"), [("ctc-hlg", "word"), ("ctc-hlg-nbest", "rescore"), ("ctc-hlg-lattice", "rescore")]
)
def test_hlg_decoding_finds_highest_scoring_sentence(tmp_path, device, method_name, lm_name):
    decoder = make_graph_decoder(tmp_path, PHONE_TOKENIZER, LM_SENTENCES, device, "hlg")
    method = DecodingMethod.parse(method_name)
    oracle = ArpaOracle(tmp_path / f"{lm_name}.arpa")
    weights = {"lm_weight": 0.8, "blank_penalty": 0.0, "rescore_share": 1.0}
    torch.manual_seed(0)
    inputs = [
        (3 * torch.randn(frame_count, len(PHONE_TOKENIZER))).log_softmax(-1).to(device)
        for frame_count in (3, 4, 0, 1, 4, 4, 2)
    ]
    first_pass = decoder.run_first_pass(method, weights, inputs)
    nbest_lists = decoder.run_second_pass(method, weights, first_pass)
    for log_probs, nbest in zip(inputs, nbest_lists, strict=True):
        hypothesis = nbest[0]
        acoustic_scores = compute_sentence_viterbi_scores(log_probs.tolist())
        total_scores = {
            text: acoustic_score + 0.8 * math.log(10) * oracle.score_sentence(text.split())
            for text, acoustic_score in acoustic_scores.items()
        }
        assert total_scores[hypothesis.text] == pytest.approx(max(total_scores.values()), abs=1e-3)
        assert hypothesis.acoustic_score == pytest.approx(acoustic_scores[hypothesis.text], abs=1e-3)
        if len(log_probs):
            assert hypothesis.score == pytest.approx(total_scores[hypothesis.text], abs=1e-3)
        transcript = Transcript.from_hypotheses([hypothesis], PHONE_TOKENIZER, FrameTiming(0.04))
        assert [word.text for word in transcript.words] == hypothesis.text.split()
    assert first_pass.count_oracle_errors(["A ZED", "ZED TWO", "A", "A A", "", "TWO", "TWO"], "word") == 2


@pytest.mark.k2
def test_modified_topology_with_pruned_lm_allows_repeats_without_blank(tmp_path, device, caplog):
    caplog.set_level("INFO", "khumbu")
    decoder = make_graph_decoder(tmp_path, PHONE_TOKENIZER, LM_SENTENCES, device, "hlg", "modified", max_ngrams=12)
    assert "to 12 n-grams" in caplog.text
    log_probs = (20 * torch.eye(len(PHONE_TOKENIZER), device=device)[[5, 5]]).log_softmax(-1)
    weights = {"lm_weight": 1, "blank_penalty": 0}
    (nbest,) = decoder.run_first_pass(DecodingMethod("ctc", "hlg"), weights, [log_probs]).nbest_lists
    assert {hypothesis.text for hypothesis in nbest[:2]} == {"ZED", "ZED ZED"}


@pytest.mark.k2
def test_batch_is_split_when_k2_runs_out_of_memory(tmp_path, device, monkeypatch):
    import k2

    decoder = make_graph_decoder(tmp_path, PHONE_TOKENIZER, LM_SENTENCES, device, "hlg")
    inputs = [
        torch.randn(frame_count, len(PHONE_TOKENIZER), device=device).log_softmax(-1) for frame_count in range(5, 12)
    ]
    original_intersect = k2.intersect_dense_pruned

    def decode_tokens():
        weights = {"lm_weight": 1, "blank_penalty": 0}
        first_pass = decoder.run_first_pass(DecodingMethod("ctc", "hlg"), weights, inputs, max_hypotheses=1)
        return [nbest[0].tokens for nbest in first_pass.nbest_lists]

    def intersect_with_memory_limit(graph, dense_fsas, *options):
        if dense_fsas.dim0() > 2:
            raise RuntimeError("out of memory")
        return original_intersect(graph, dense_fsas, *options)

    expected = decode_tokens()
    monkeypatch.setattr(k2, "intersect_dense_pruned", intersect_with_memory_limit)
    assert decode_tokens() == expected


def score_transducer_alignment(head, encoder_out, hypothesis):
    """Return the log-probability of the alignment that `hypothesis.first_frames` defines."""
    frame_to_token = dict(zip(hypothesis.first_frames, hypothesis.tokens, strict=True))
    token_history = [-1, 0]
    score = 0
    for frame_index, frame in enumerate(encoder_out):
        context = torch.tensor(token_history[-2:], device=encoder_out.device)
        predictor_out = head.from_predictor(head.run_predictor(context))
        log_probs = head.run_joiner(frame, predictor_out).log_softmax(-1)
        score += float(log_probs[frame_to_token.get(frame_index, 0)])
        if frame_index in frame_to_token:
            token_history.append(frame_to_token[frame_index])
    return score


@pytest.mark.k2
@pytest.mark.parametrize("method_name", ["rnnt-fast-beam", "rnnt-fast-beam-lg"])
def test_fast_beam_search_matches_model_scores_and_lexicon(tmp_path, device, method_name):
    sentences = ["AB BA", "BA BA AB"]
    decoder = make_graph_decoder(tmp_path, train_sentencepiece(sentences * 9), sentences, device, "lg")
    head = decoder.model.transducer.requires_grad_(False)
    weights = {"lm_weight": 0.5, "blank_penalty": 0.0}
    inputs = [3 * torch.randn(frame_count, head.output.in_features, device=device) for frame_count in (12, 0, 5, 9)]
    greedy_lists = decoder.run_first_pass(DecodingMethod("rnnt", "greedy"), {}, inputs).nbest_lists
    nbest_lists = decoder.run_first_pass(DecodingMethod.parse(method_name), weights, inputs, 1).nbest_lists
    assert any(hypothesis.text for (hypothesis,) in nbest_lists)
    for encoder_out, (hypothesis,), (greedy_hypothesis,) in zip(inputs, nbest_lists, greedy_lists, strict=True):
        expected_score = score_transducer_alignment(head, encoder_out, hypothesis)
        assert hypothesis.acoustic_score == pytest.approx(expected_score, abs=1e-3)
        if method_name.endswith("lg"):
            assert set(hypothesis.text.split()[:-1]) <= {"AB", "BA"}
        else:
            assert hypothesis.acoustic_score >= greedy_hypothesis.acoustic_score - 1e-3
