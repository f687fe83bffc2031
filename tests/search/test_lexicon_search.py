"""Tests of the lexicon search for CTC, the transducer and the HMM, against enumeration of word sequences."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import combinations, pairwise, product

import numpy as np
import pytest
import torch
from support import ArpaOracle, make_lm, make_tiny_model

from khumbu.lm.vocabulary import get_encodable_words
from khumbu.search import beam
from khumbu.search.beam import BeamSearchOptions
from khumbu.search.ctc import CtcBeamSearch
from khumbu.search.hmm import HmmBeamSearch
from khumbu.search.hotwords import build_hotword_scorer
from khumbu.search.lexicon import LexiconScorerBuilder
from khumbu.search.transducer import TransducerBeamSearch
from khumbu.text.lexicon import SILENCE_ID, PhoneTokenizer

LEXICON = ["a A", "to T U", "two T U", "too T U", "at A T", "at U T", "tattoo T A T U", "ooh U U"]
"""It has homophones, a pronunciation variant, a repeated phone, and words that the LM lacks: too and ooh."""
TOKENIZER = PhoneTokenizer((word, tuple(phones)) for word, *phones in map(str.split, LEXICON))
TOKEN_IDS = {symbol: token for token, symbol in enumerate(TOKENIZER.symbols)} | {"_": 0, "-": SILENCE_ID}
UNIT_TABLE = np.arange(len(TOKENIZER) ** 2).reshape(len(TOKENIZER), -1)
UNIT_TABLE[:, :2] = SILENCE_ID
UNIT_TABLE[0] = UNIT_TABLE[SILENCE_ID]
LOG_PRIOR = np.log(np.random.default_rng(0).dirichlet(np.full(2 * UNIT_TABLE.size, 5)))
PRIOR_WEIGHT = 0.7
HEADS = ["ctc", "rnnt", "hmm"]
UNPRUNED_OPTIONS = BeamSearchOptions(4000, hypothesis_margin=math.inf, blank_skip_threshold=2, recombine=False)


@cache
def get_transducer():
    return make_tiny_model(TOKENIZER).model.requires_grad_(False).transducer


@pytest.fixture(scope="module")
def lm_and_oracle(tmp_path_factory):
    path = tmp_path_factory.mktemp("lm") / "lm.arpa"
    model = make_lm(path, ["a tattoo", "to a tattoo", "two at a", "at two", "a two to"], order=2)
    return model, ArpaOracle(path)


def make_scorer(lm=None, phrases=(), lm_weight=1.0, word_bonus=0.0):
    word_to_id = lm and get_encodable_words(lm, TOKENIZER, "lm")
    hotword_scorer = build_hotword_scorer(phrases, TOKENIZER, 0.7) if phrases else None
    return LexiconScorerBuilder(TOKENIZER, lm, word_to_id, hotword_scorer, phrases).build_scorer(lm_weight, word_bonus)


def make_search(head, batch_size, options, scorer):
    if head == "ctc":
        return CtcBeamSearch(TOKENIZER, batch_size, options, scorer)
    if head == "rnnt":
        return TransducerBeamSearch(get_transducer(), TOKENIZER, batch_size, options, scorer)
    return HmmBeamSearch(UNIT_TABLE, LOG_PRIOR, PRIOR_WEIGHT, TOKENIZER, batch_size, options, scorer, acoustic_scale=1)


def decode(head, search_input, options, scorer, hypothesis_count=1):
    search = make_search(head, 1, options, scorer)
    search.advance([search_input])
    return search.get_hypotheses(hypothesis_count)[0]


def make_random_input(head, frame_count, seed):
    dim = {"ctc": len(TOKENIZER), "rnnt": get_transducer().output.in_features, "hmm": len(LOG_PRIOR)}[head]
    values = 2 * torch.randn(frame_count, dim, generator=torch.Generator().manual_seed(seed))
    return values if head == "rnnt" else values.log_softmax(-1)


def make_peaked_input(head, alignment, peak=30):
    """`alignment` has a phone per frame, or `-` for silence, or `_` for the blank or an HMM's self-loop."""
    indices = [TOKEN_IDS[symbol] for symbol in alignment]
    if head == "hmm":
        tokens = [SILENCE_ID]
        for frame_index, token in enumerate(indices):
            if token:
                tokens.append(token)
            indices[frame_index] = 2 * UNIT_TABLE[tokens[-2], tokens[-1]] + (token == 0)
    dim = len(LOG_PRIOR) if head == "hmm" else len(TOKENIZER)
    return (peak * torch.eye(dim)[indices]).log_softmax(-1)


def score_tokens(head, search_input, tokens):
    """Return the log of the sum over all alignments of `tokens`. <unk> counts as a blank if it is more probable."""
    frame_count = len(search_input)
    if head == "ctc":
        log_probs = search_input.clone()
        log_probs[:, 0] = log_probs[:, [0, TOKENIZER.unknown_id]].amax(1)
        targets = torch.tensor(tokens, dtype=torch.long)
        return -float(torch.nn.functional.ctc_loss(log_probs, targets, (frame_count,), (len(tokens),), reduction="sum"))
    if head == "rnnt":
        transducer = get_transducer()
        targets = torch.tensor([tokens], dtype=torch.long)
        predictor_out = transducer.from_predictor(transducer.run_predictor_on_targets(targets, 0)[0])
        log_probs = transducer.run_joiner(search_input[:, None], predictor_out[None]).log_softmax(-1).numpy()
        loop_scores = log_probs[:, :, [0, TOKENIZER.unknown_id]].max(2)
        entry_scores = log_probs[:, np.arange(len(tokens)), list(tokens)]
    else:
        state_scores = search_input.numpy() - PRIOR_WEIGHT * LOG_PRIOR
        states = np.array([2 * UNIT_TABLE[pair] for pair in pairwise([SILENCE_ID, *tokens])], int)
        loop_scores = np.column_stack([np.full(frame_count, -np.inf), state_scores[:, states + 1]])
        entry_scores = state_scores[:, states]
    alignment_scores = []
    for entry_frames in combinations(range(frame_count), len(tokens)):
        score = 0
        for frame_index in range(frame_count):
            position = sum(entry_frame < frame_index for entry_frame in entry_frames)
            score += (entry_scores if frame_index in entry_frames else loop_scores)[frame_index, position]
        alignment_scores.append(score)
    return np.logaddexp.reduce(alignment_scores)


def enumerate_word_sequences(max_token_count):
    """Yield each word sequence with each of its lists of pronunciations."""
    yield (), ()
    for word, pronunciations in TOKENIZER.pronunciations.items():
        for pronunciation in pronunciations:
            if len(pronunciation) <= max_token_count:
                for words, remainder in enumerate_word_sequences(max_token_count - len(pronunciation)):
                    yield (word, *words), (tuple(pronunciation), *remainder)


def compute_acoustic_scores(head, search_input):
    """Return the score of each text: the maximum over its pronunciations and silences."""
    silences = [(), (SILENCE_ID,)] if head == "hmm" else [()]
    scores = defaultdict(lambda: -math.inf)
    for words, pronunciations in enumerate_word_sequences(len(search_input)):
        for gaps in product(silences, repeat=len(words) + 1):
            tokens = gaps[0]
            for pronunciation, gap in zip(pronunciations, gaps[1:], strict=True):
                tokens += pronunciation + gap
            if len(tokens) <= len(search_input):
                scores[" ".join(words)] = max(scores[" ".join(words)], score_tokens(head, search_input, tokens))
    return {text: score for text, score in scores.items() if score > -math.inf}


def score_text(oracle, text):
    """Return the natural-log LM probability. <unk> is this LM's least probable word, so it is not capped."""
    return math.log(10) * oracle.score_sentence(text.split())


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("has_lm", [True, False])
def test_unpruned_search_equals_brute_force(head, has_lm, lm_and_oracle):
    lm, oracle = lm_and_oracle
    phrases = ["too", "a to", "at a"]
    search_input = make_random_input(head, frame_count=5, seed=int(has_lm))
    scorer = make_scorer(lm if has_lm else None, phrases, lm_weight=0.8, word_bonus=0.3)
    hypotheses = decode(head, search_input, UNPRUNED_OPTIONS, scorer, hypothesis_count=4000)

    expected = compute_acoustic_scores(head, search_input)
    assert {hypothesis.text: hypothesis.acoustic_score for hypothesis in hypotheses} == pytest.approx(
        expected, abs=1e-4
    )
    for text in expected:
        word_count = len(text.split())
        lm_score = score_text(oracle, text) if has_lm else -word_count * math.log(len(TOKENIZER.pronunciations))
        padded_text = f" {text} "
        offsets = range(len(padded_text))
        matches = [phrase for phrase in phrases for offset in offsets if padded_text.startswith(f" {phrase} ", offset)]
        expected[text] += 0.8 * lm_score + 0.3 * word_count + 0.7 * len("".join(matches).replace(" ", ""))
    assert {hypothesis.text: hypothesis.score for hypothesis in hypotheses} == pytest.approx(expected, abs=1e-4)
    for hypothesis in hypotheses:
        for word, (first, last) in zip(hypothesis.text.split(), hypothesis.word_spans, strict=True):
            assert hypothesis.tokens[first : last + 1] in TOKENIZER.pronunciations[word]


@pytest.mark.parametrize("head", ["ctc", "hmm"])
def test_nbest_list_contains_recombined_hypotheses_with_exact_scores(head, lm_and_oracle):
    lm, oracle = lm_and_oracle
    search_input = make_peaked_input(head, "TU_TU_A_TU_A_")
    hypotheses = decode(head, search_input, BeamSearchOptions.for_lexicon(1), make_scorer(lm), hypothesis_count=8)
    homophones = ["to", "two", "too"]
    texts = ["{} {} a {} a".format(*words) for words in product(homophones, repeat=3)]
    expected_scores = sorted((score_text(oracle, text) for text in texts), reverse=True)[:8]
    assert [score_text(oracle, hypothesis.text) for hypothesis in hypotheses] == pytest.approx(
        expected_scores, abs=1e-4
    )
    lm_scores = [hypothesis.score - hypothesis.acoustic_score for hypothesis in hypotheses]
    assert lm_scores == pytest.approx(expected_scores, abs=1e-4)


@pytest.mark.parametrize("head", HEADS)
def test_default_pruning_and_recombination_find_the_best_text(head, lm_and_oracle):
    lm, oracle = lm_and_oracle
    for seed in range(3):
        search_input = make_random_input(head, frame_count=5, seed=seed)
        scores = compute_acoustic_scores(head, search_input)
        expected_text = max(scores, key=lambda text: scores[text] + score_text(oracle, text))
        (hypothesis,) = decode(head, search_input, BeamSearchOptions.for_lexicon(1), make_scorer(lm))
        assert hypothesis.text == expected_text


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("beam_size", [1, 3, 16])
def test_result_is_independent_of_batching_chunking_and_garbage_collection(head, beam_size, lm_and_oracle, monkeypatch):
    scorer = make_scorer(lm_and_oracle[0])
    options = replace(BeamSearchOptions.for_lexicon(1), beam_size=beam_size)
    inputs = [make_random_input(head, frame_count, seed=frame_count) for frame_count in (200, 0, 37)]
    search = make_search(head, len(inputs), options, scorer)
    for chunks in zip(*(search_input.tensor_split(7) for search_input in inputs), strict=True):
        search.advance(chunks)
        nbest_lists = search.get_hypotheses(4)

    monkeypatch.setattr(beam, "_INITIAL_LATTICE_FRAMES", 1000)
    for hypotheses, search_input in zip(nbest_lists, inputs, strict=True):
        for actual, expected in zip(hypotheses, decode(head, search_input, options, scorer, 4), strict=True):
            assert (actual.text, actual.first_frames) == (expected.text, expected.first_frames)
            assert actual.score == pytest.approx(expected.score, abs=1e-3)


def test_lattice_memory_is_far_below_beam_size_times_frame_count(lm_and_oracle):
    options = BeamSearchOptions.for_lexicon(8)
    search_input = make_peaked_input("hmm", "A__T_A_T_U_-____" * 500, peak=12)
    search = make_search("hmm", 1, options, make_scorer(lm_and_oracle[0]))
    search.advance([search_input])
    assert search.get_hypotheses()[0][0].text.split() == ["a", "tattoo"] * 500
    assert search.beam_state.emissions.size < options.beam_size * len(search_input) / 20


@pytest.mark.parametrize("head", ["ctc", "hmm"])
def test_utterance_that_ends_inside_a_word_gives_its_complete_words(head, lm_and_oracle):
    search_input = make_peaked_input(head, "A_TAT", peak=100)
    options = replace(BeamSearchOptions.for_lexicon(1), beam_size=1)
    (hypothesis,) = decode(head, search_input, options, make_scorer(lm_and_oracle[0], word_bonus=3))
    assert (hypothesis.text, hypothesis.tokens, hypothesis.last_speech_frame) == ("a", [TOKEN_IDS["A"]], 4)


def test_hmm_tokens_last_until_the_next_one_and_have_posteriors(lm_and_oracle):
    search_input = make_peaked_input("hmm", "-_A__-T_U__", peak=7)
    (hypothesis,) = decode("hmm", search_input, BeamSearchOptions.for_lexicon(1), make_scorer(lm_and_oracle[0]))
    assert hypothesis.text == "a two"
    assert hypothesis.first_frames == [2, 6, 8]
    assert hypothesis.last_frames == [4, 7, 10]
    assert hypothesis.word_spans == [(0, 0), (1, 2)]
    unit_posteriors = search_input.exp().unflatten(1, (-1, 2)).sum(2)
    emissions = zip(hypothesis.first_frames, hypothesis.tokens, strict=True)
    expected = [math.log(unit_posteriors[frame, np.unique(UNIT_TABLE[:, token])].sum()) for frame, token in emissions]
    assert hypothesis.log_probs == pytest.approx(expected, abs=1e-4)
