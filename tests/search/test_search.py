"""Tests of the CTC and transducer searches against worked examples and brute-force enumeration."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ArpaOracle, make_character_tokenizer, make_lm, make_tiny_model

from khumbu.base.errors import UserError
from khumbu.lm.ngram import NgramModel
from khumbu.lm.vocabulary import get_encodable_words
from khumbu.search import transducer
from khumbu.search.beam import BeamSearchOptions
from khumbu.search.ctc import CtcBeamSearch
from khumbu.search.fusion import apply_lm_weight, build_token_scorer, build_word_scorer, combine_scorers
from khumbu.search.greedy import CtcGreedySearch, make_greedy_search
from khumbu.search.hotwords import build_hotword_scorer, get_encodable_phrases
from khumbu.search.transducer import TransducerBeamSearch
from khumbu.text.targets import compute_min_frame_count
from khumbu.text.tokenizer import CharacterTokenizer

UNPRUNED_OPTIONS = BeamSearchOptions(
    beam_size=1400, hypothesis_margin=math.inf, token_margin=math.inf, blank_skip_threshold=2
)
SUBWORD_TOKENIZER = CharacterTokenizer(["<blk>", " a", "b", " b", "a"], "", ["<blk>"], 0, 0)
"""Word-initial tokens start with a space, as in SentencePiece."""
seeds = st.integers(0, 10**6)


class LmWithOracle(NamedTuple):
    model: NgramModel
    oracle: ArpaOracle


def run_search(search, chunks):
    """Advance `search` by `chunks`, and return all hypotheses of each utterance."""
    search.advance(chunks)
    return search.get_hypotheses(UNPRUNED_OPTIONS.beam_size)


def find_best_hypotheses(search, chunks):
    return [nbest[0] for nbest in run_search(search, chunks)]


def compute_transcript_probs(alphabet, frame_probs):
    """Return the probability of every transcript, best first, from an unpruned CTC beam search."""
    search = CtcBeamSearch(make_character_tokenizer(alphabet), 1, UNPRUNED_OPTIONS)
    (hypotheses,) = run_search(search, [torch.tensor(frame_probs).log()])
    return {hypothesis.text: math.exp(hypothesis.score) for hypothesis in hypotheses}


def make_peaked_log_probs(alignment, alphabet):
    """Return log-probabilities that peak at one character of `alignment` per frame. `_` is the blank."""
    symbols = "_" + alphabet
    token_ids = [symbols.index(symbol) for symbol in alignment]
    return (8 * torch.eye(len(symbols))[token_ids]).log_softmax(-1)


def make_word_scorer(lm, tokenizer, hotwords=(), **weights):
    word_to_id = get_encodable_words(lm, tokenizer, "lm")
    return build_word_scorer(lm, tokenizer, word_to_id, hotwords)._replace(**weights)


@pytest.mark.parametrize(("alignment", "text"), [("di_nn_nerr_", "dinner"), ("helloo", "helo"), ("n_no", "nno")])
def test_ctc_search_merges_repeats_and_removes_blanks(alignment, text):
    tokenizer = make_character_tokenizer("dinerhlo")
    for search in CtcGreedySearch(tokenizer, 1), CtcBeamSearch(tokenizer, 1, BeamSearchOptions()):
        (hypothesis,) = find_best_hypotheses(search, [make_peaked_log_probs(alignment, "dinerhlo")])
        assert hypothesis.text == text


def test_min_frame_count_includes_blank_between_repeats():
    assert compute_min_frame_count(list(b"book"), blank_between_repeats=True) == 5


def test_best_path_can_differ_from_most_probable_transcript():
    frame_probs = [[0.6, 0.4]] * 2
    greedy_search = CtcGreedySearch(make_character_tokenizer("a"), 1)
    ((best_path,),) = run_search(greedy_search, [torch.tensor(frame_probs).log()])
    assert best_path.text == ""
    assert math.exp(best_path.score) == pytest.approx(0.36)
    transcript_probs = compute_transcript_probs("a", frame_probs)
    assert list(transcript_probs.items()) == [("a", pytest.approx(0.64)), ("", pytest.approx(0.36))]


def test_ctc_beam_search_matches_three_frame_worked_example():
    transcript_probs = compute_transcript_probs("ab", [[0.2, 0.5, 0.3], [0.4, 0.3, 0.3], [0.4, 0.2, 0.4]])
    assert list(transcript_probs.items())[:3] == [
        ("ab", pytest.approx(0.284)),
        ("a", pytest.approx(0.222)),
        ("b", pytest.approx(0.2)),
    ]


def test_ctc_beam_search_counts_each_alignment_once():
    # Every alignment has weight 1, so a transcript's total is its number of alignments.
    alignment_counts = compute_transcript_probs("no", [[1.0] * 3] * 8)
    assert len(alignment_counts) == 109
    assert round(sum(alignment_counts.values())) == 6561
    assert round(alignment_counts["no"]) == 210


def compute_brute_force_scores(head, model, search_input, vocabulary_size, blank_penalty=0.0):
    """Return the log-probability of every token sequence, by enumerating all alignments."""
    sequence_probs = defaultdict(float)

    def visit_alignments(frame_index, tokens, last_symbol, score):
        if frame_index == len(search_input):
            sequence_probs[tokens] += math.exp(score)
            return
        log_probs = search_input[frame_index]
        if head == "rnnt":
            targets = torch.tensor([tokens], dtype=torch.long)
            predictor_out = model.transducer.run_predictor_on_targets(targets, 0)[0, -1]
            predictor_out = model.transducer.from_predictor(predictor_out)
            log_probs = model.transducer.run_joiner(search_input[frame_index], predictor_out).log_softmax(-1)
        for symbol, log_prob in zip(range(vocabulary_size), log_probs.tolist(), strict=True):
            is_emitted = symbol != 0 and (head == "rnnt" or symbol != last_symbol)
            next_tokens = (*tokens, symbol) if is_emitted else tokens
            penalty = blank_penalty if symbol == 0 else 0
            visit_alignments(frame_index + 1, next_tokens, symbol, score + log_prob - penalty)

    visit_alignments(0, (), 0, 0.0)
    return {tokens: math.log(prob) for tokens, prob in sequence_probs.items()}


def make_model_and_inputs(head, tokenizer, seed, frame_counts, context_size=2):
    model = make_tiny_model(tokenizer, seed, context=context_size).model.requires_grad_(False)
    encoder_outputs = [3 * torch.randn(frame_count, model.encoder.dim) for frame_count in frame_counts]
    return model, [model.compute_search_input(head, encoder_out) for encoder_out in encoder_outputs]


def make_beam_search(head, model, tokenizer, batch_size, options, scorers=None):
    if head == "ctc":
        return CtcBeamSearch(tokenizer, batch_size, options, scorers)
    return TransducerBeamSearch(model.transducer, tokenizer, batch_size, options, scorers)


@pytest.fixture(scope="module")
def language_models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lms")

    def build_lm(name, sentences, order):
        model = make_lm(directory / name, sentences, order)
        return LmWithOracle(model, ArpaOracle(directory / name))

    return {
        "word": build_lm("word", ["a ab", "ab b a", "b b", "aba a"], order=3),
        "token": build_lm("token", ["a b b", "b a", "a a b a"], order=3),
        "lodr": build_lm("lodr", ["b b", "a b"], order=2),
    }


@pytest.mark.parametrize("head", ["ctc", "rnnt"])
@pytest.mark.parametrize("context_size", [1, 2, 3])
def test_unpruned_beam_search_equals_brute_force(head, context_size):
    tokenizer = make_character_tokenizer("abc")
    model, inputs = make_model_and_inputs(
        head, tokenizer, seed=context_size, frame_counts=[4, 0, 5, 1], context_size=context_size
    )
    options = replace(UNPRUNED_OPTIONS, beam_size=400, blank_penalty=0.7)
    search = make_beam_search(head, model, tokenizer, len(inputs), options)
    for hypotheses, search_input in zip(run_search(search, inputs), inputs, strict=True):
        expected = compute_brute_force_scores(head, model, search_input, vocabulary_size=4, blank_penalty=0.7)
        actual = {tuple(hypothesis.tokens): hypothesis.score for hypothesis in hypotheses}
        assert actual == pytest.approx(expected, abs=1e-4)


def count_hotword_characters(words, phrases):
    """Return the number of non-space characters in all occurrences of `phrases` in `words`, including overlaps."""
    text = " ".join(["", *words, ""])
    matches = [phrase for phrase in phrases for offset in range(len(text)) if text.startswith(f" {phrase} ", offset)]
    return len("".join(matches).replace(" ", ""))


@pytest.mark.parametrize("head", ["ctc", "rnnt"])
@pytest.mark.parametrize("tokenizer", [make_character_tokenizer("ab "), SUBWORD_TOKENIZER], ids=["separator", "prefix"])
def test_all_scorers_together_equal_brute_force(head, tokenizer, language_models):
    model, inputs = make_model_and_inputs(head, tokenizer, seed=1, frame_counts=[5])
    phrases = ["ab", "b a", "a b a", "bb", "a"]
    word_lm = language_models["word"]
    token_lm = language_models["token"]
    lodr_lm = language_models["lodr"]
    word_scorer = make_word_scorer(word_lm.model, tokenizer, ["bb"], weight=0.6, word_bonus=0.4, unknown_penalty=1.5)
    token_scorers = [
        apply_lm_weight(build_token_scorer(token_lm.model, tokenizer), 0.3),
        apply_lm_weight(build_token_scorer(lodr_lm.model, tokenizer), -0.2),
        build_hotword_scorer(phrases, tokenizer, 0.7),
    ]
    scorers = combine_scorers(tokenizer, word_scorer, token_scorers)
    (hypotheses,) = run_search(make_beam_search(head, model, tokenizer, 1, UNPRUNED_OPTIONS, scorers), inputs)

    expected = compute_brute_force_scores(head, model, inputs[0], len(tokenizer))
    for tokens in expected:
        words = "".join(tokenizer.token_texts[token] for token in tokens).split()
        symbols = [tokenizer.symbols[token] for token in tokens]
        oov_words = [word for word in words if word not in word_lm.oracle.words and word != "bb"]
        log10_score = 0.6 * (word_lm.oracle.score_sentence(words) - len("".join(oov_words)))
        log10_score += 0.3 * token_lm.oracle.score_sentence(symbols) - 0.2 * lodr_lm.oracle.score_sentence(symbols)
        bonus = 0.4 * len(words) - 0.6 * 1.5 * len(oov_words) + 0.7 * count_hotword_characters(words, phrases)
        expected[tokens] += math.log(10) * log10_score + bonus
    actual = {tuple(hypothesis.tokens): hypothesis.score for hypothesis in hypotheses}
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("head", ["ctc", "rnnt"])
@pytest.mark.parametrize("is_greedy", [True, False])
@given(seed=seeds, frame_counts=st.lists(st.integers(0, 25), min_size=1, max_size=12))
def test_search_is_independent_of_batching_and_chunking(
    head, is_greedy, language_models, monkeypatch, seed, frame_counts
):
    monkeypatch.setattr(transducer, "_MAX_CACHED_CONTEXTS", 3)
    tokenizer = SUBWORD_TOKENIZER
    model, inputs = make_model_and_inputs(head, tokenizer, seed, frame_counts)
    scorers = combine_scorers(tokenizer, make_word_scorer(language_models["word"].model, tokenizer, weight=0.5))

    def create_search(batch_size):
        if is_greedy:
            return make_greedy_search(model, head, tokenizer, batch_size)
        return make_beam_search(head, model, tokenizer, batch_size, BeamSearchOptions(beam_size=4), scorers)

    unbatched_hypotheses = [find_best_hypotheses(create_search(1), [search_input])[0] for search_input in inputs]

    rng = np.random.default_rng(seed)
    chunked_inputs = []
    for search_input in reversed(inputs):
        split_indices = sorted(rng.integers(0, len(search_input) + 1, 2).tolist())
        chunked_inputs.append(search_input.tensor_split(split_indices))
    search = create_search(len(inputs))
    for chunks in zip(*chunked_inputs, strict=True):
        batched_hypotheses = find_best_hypotheses(search, chunks)[::-1]

    for actual, expected in zip(batched_hypotheses, unbatched_hypotheses, strict=True):
        assert actual.tokens == expected.tokens
        assert actual.first_frames == expected.first_frames
        assert actual.score == pytest.approx(expected.score, abs=1e-3)


@given(seed=seeds)
def test_transducer_greedy_search_takes_argmax_and_treats_unk_as_blank(seed, device):
    tokenizer = CharacterTokenizer(["<blk>", "a", "<unk>", "b"], " ", ["<blk>", "<unk>"], 0, 2)
    model, (encoder_out,) = make_model_and_inputs("rnnt", tokenizer, seed, [20])
    head = model.transducer
    expected_tokens = []
    expected_frames = []
    for frame_index, frame in enumerate(encoder_out):
        context = torch.tensor([-1, 0, *expected_tokens][-2:])
        predictor_out = head.from_predictor(head.run_predictor(context))
        best_symbol = int(head.run_joiner(frame, predictor_out).argmax())
        if best_symbol not in (0, 2):
            expected_tokens.append(best_symbol)
            expected_frames.append(frame_index)
    search = make_greedy_search(model.to(device), "rnnt", tokenizer, 1)
    ((hypothesis,),) = run_search(search, [encoder_out.to(device)])
    assert hypothesis.tokens == expected_tokens
    assert hypothesis.first_frames == expected_frames


def test_shallow_fusion_keeps_repeated_words_up_to_last_frame(tmp_path):
    tokenizer = make_character_tokenizer("six ")
    lm = make_lm(tmp_path / "lm", ["six", "is six"])
    word_scorer = make_word_scorer(lm, tokenizer, weight=0.4, word_bonus=1.0)
    log_probs = make_peaked_log_probs("_ ".join(["six"] * 5), "six ")
    for chunks in [log_probs], log_probs.split(4):
        search = CtcBeamSearch(tokenizer, 1, BeamSearchOptions(), combine_scorers(tokenizer, word_scorer))
        for chunk in chunks:
            (hypothesis,) = find_best_hypotheses(search, [chunk])
        assert hypothesis.text == "six six six six six"


def test_token_timestamp_is_its_peak_frame():
    frame_probs = [[0.9, 0.1], [0.97, 0.03], [0.05, 0.95], [0.99, 0.01]]
    search = CtcBeamSearch(make_character_tokenizer("a"), 1, BeamSearchOptions())
    (hypothesis,) = find_best_hypotheses(search, [torch.tensor(frame_probs).log()])
    assert hypothesis.first_frames == [2]
    assert hypothesis.log_probs == [pytest.approx(math.log(0.95))]


def test_lookahead_of_lowercase_lm_guides_uppercase_search_at_beam_size_one(tmp_path):
    tokenizer = make_character_tokenizer("CKAT ")
    word_scorer = make_word_scorer(make_lm(tmp_path / "lm", ["cat"] * 3), tokenizer, weight=1.0)
    ambiguous_log_probs = make_peaked_log_probs("KAT", "CKAT ")
    ambiguous_log_probs[0, 1] = ambiguous_log_probs[0, 2] - 0.5  # C scores slightly below K.
    confident_log_probs = 4 * make_peaked_log_probs("TAK", "CKAT ")
    search = CtcBeamSearch(tokenizer, 2, BeamSearchOptions(beam_size=1), combine_scorers(tokenizer, word_scorer))
    hypotheses = find_best_hypotheses(search, [ambiguous_log_probs, confident_log_probs])
    assert [hypothesis.text for hypothesis in hypotheses] == ["CAT", "TAK"]


def test_lm_with_mismatched_vocabulary_is_rejected(tmp_path):
    tokenizer = make_character_tokenizer("abct ")
    with pytest.raises(UserError, match="LM over words"):
        build_token_scorer(make_lm(tmp_path / "lm", ["a cat bat", "cab tab"]), tokenizer)
    with pytest.raises(UserError, match="LM over tokens"):
        get_encodable_words(make_lm(tmp_path / "lm", ["▁c a t", "▁b a t"]), tokenizer, "lm")
    with pytest.raises(UserError, match="can encode 0 of its 2 words"):
        get_encodable_words(make_lm(tmp_path / "lm", ["кот спит"]), tokenizer, "lm")
    with pytest.raises(UserError, match=r"only 0\.0% of the words in the training transcripts"):
        get_encodable_words(make_lm(tmp_path / "lm", ["cat"]), tokenizer, "lm", ["bat tab"])


def test_hotwords_are_case_matched_and_ignored_if_unencodable(caplog):
    tokenizer = make_character_tokenizer("CKAT ")
    phrases = get_encodable_phrases(["cat", "CAFÉ"], tokenizer)
    assert phrases == ["CAT"]
    assert '"CAFÉ" is ignored' in caplog.text
    inputs = [make_peaked_log_probs("KAT", "CKAT "), make_peaked_log_probs("KATA", "CKAT ")]
    for log_probs in inputs:
        log_probs[0, 1] = log_probs[0, 2] - 0.5  # C scores slightly below K.
    scorers = combine_scorers(tokenizer, token_scorers=[build_hotword_scorer(phrases, tokenizer, 0.5)])
    search = CtcBeamSearch(tokenizer, 2, BeamSearchOptions(), scorers)
    assert [hypothesis.text for hypothesis in find_best_hypotheses(search, inputs)] == ["CAT", "KATA"]
