"""Word segmentation of scripts without spaces, in word timestamps, captions, forced alignment and hotwords."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import tones
from hypothesis import given
from hypothesis import strategies as st
from support import make_character_tokenizer

from khumbu.inference.alignment.utterances import generate_utterance_rows
from khumbu.inference.alignment.word_tokens import tokenize_words
from khumbu.inference.merging import DecodedSegment, merge_segment_transcripts
from khumbu.inference.output.captions import build_captions
from khumbu.inference.recognizer import Recognizer
from khumbu.inference.transcript import FrameTiming, Transcript, join_spans
from khumbu.lm.automaton import advance_state
from khumbu.search.hotwords import build_hotword_scorer
from khumbu.search.hypothesis import Hypothesis
from khumbu.text.lexicon import PhoneTokenizer
from khumbu.text.segmentation import join_words, split_words
from khumbu.text.tokenizer import CharacterTokenizer


@pytest.mark.parametrize(
    "expected",
    [
        "“你|好，|世|界。”|他|说：|“我|有|3.5|个|iPhone。”",
        '"你|好"，|（好）',
        "きょ|う|は|ラー|メ|ン、",
        "น้ำ|แข็|ง|ไม่|มี|๑๒",
        "ភា|សា|ខ្មែ|រ",
        "བོད་|སྐད།",
        "한국어",
        "well-known,really",
    ],
)
def test_split_words_finds_boundaries_without_spaces(expected):
    assert [word.text for word in split_words(expected.replace("|", ""))] == expected.split("|")


@given(st.text() | st.text("你好เกา้ำ“”(),.ab1 ーっ་ཀ្ក\u200b$"))
def test_split_and_join_preserve_all_characters(text):
    assert join_words(split_words(text)) == " ".join(text.split())


def make_hypothesis(tokens, tokenizer, first_frames):
    return Hypothesis(
        text=tokenizer.decode(tokens),
        tokens=tokens,
        first_frames=first_frames,
        log_probs=[0.0] * len(tokens),
        acoustic_score=0,
        score=0,
    )


def test_characters_get_separate_timestamps_and_split_shared_token_duration():
    tokenizer = CharacterTokenizer(["<blk>", "你", "好世", "o", "k", " "], " ", ["<blk>"], blank_id=0, unknown_id=0)
    hypothesis = make_hypothesis([1, 2, 3, 4, 5, 1], tokenizer, [0, 10, 20, 21, 25, 30])
    words = Transcript.from_hypotheses([hypothesis], tokenizer, FrameTiming(0.1)).words
    assert [(word.text, word.start, word.end, word.joined) for word in words] == [
        ("你", 0, 0.1, False),
        ("好", 1, 1.05, True),
        ("世", 1.05, 1.1, True),
        ("ok", 2, 2.2, True),
        ("你", 3, 3.1, False),
    ]


def test_overlapping_segments_are_merged_without_space():
    text = "".join(map(chr, range(0x4E00, 0x4E28)))  # One character per second.
    tokenizer = make_character_tokenizer(text)
    left_hypothesis = make_hypothesis(list(range(1, 31)), tokenizer, list(range(30)))
    right_hypothesis = make_hypothesis(list(range(27, 41)), tokenizer, list(range(14)))
    left = DecodedSegment([left_hypothesis], FrameTiming(frame_seconds=1, start=0), overlaps_previous=False)
    right = DecodedSegment([right_hypothesis], FrameTiming(frame_seconds=1, start=26), overlaps_previous=True)
    transcript = merge_segment_transcripts([left, right], tokenizer)
    assert transcript.text == text
    assert [word.start for word in transcript.words] == list(range(40))


@pytest.fixture
def chinese_recognizer(tmp_path, monkeypatch):
    """The tone recognizer with a tokenizer that maps the tones a, b and c to three Chinese characters."""
    monkeypatch.setattr("khumbu.audio.vad._compute_speech_probabilities", tones.compute_energy_vad)
    loaded_model = replace(
        tones.make_tone_recognizer(tmp_path).loaded_model,
        tokenizer=make_character_tokenizer("甲乙丙 "),
        text_normalization="lower",
    )
    return Recognizer(loaded_model, tmp_path)


@pytest.mark.parametrize("template", ["{}{}", "“{}，{}。”", "{}3{}", "「{}」[音乐]{}", "2024{}Python{}"])
def test_long_chinese_text_is_aligned_captioned_and_split_into_utterances(chinese_recognizer, tmp_path, template):
    tone_text = "".join(np.random.default_rng(0).choice(list("abc"), 308))  # 37 s
    characters = tone_text.translate(str.maketrans("abc", "甲乙丙"))
    text = template.format(characters[:100], characters[100:])
    alignment = chinese_recognizer.align(tones.synthesize_text(tone_text), text)
    assert alignment.text == join_spans(alignment.words) == text.replace("[音乐]", " ")

    word_starts = [word.start for word in alignment.words if re.search("[甲乙丙]", word.text)]
    assert word_starts == pytest.approx(tones.TONE_SECONDS * np.arange(308), abs=0.13)

    lines = [line for caption in build_captions(alignment.words) for line in caption.lines]
    assert "".join(lines).replace(" ", "") == alignment.text.replace(" ", "")
    # A wide character takes two bytes in GBK. So do the quotation marks, which are only one column wide.
    assert max(len(line.encode("gbk")) - line.count("“") - line.count("”") for line in lines) <= 42

    rows = list(generate_utterance_rows(alignment, tmp_path / "talk.wav"))
    assert "".join(row["text"] for row in rows).replace(" ", "") == alignment.text.replace(" ", "")
    assert max(row["end"] - row["start"] for row in rows) <= 15
    assert all(row["end"] <= next_row["start"] for row, next_row in pairwise(rows))


def test_characters_of_lexicon_entry_share_its_phone_range():
    tokenizer = PhoneTokenizer([("北京", ("b", "ei", "j", "ing")), ("好", ("h", "ao"))])
    tokens, located_words = tokenize_words(split_words("北京 好。"), tokenizer, "lower")
    assert tokenizer.decode(tokens) == "b ei j ing h ao"
    assert [(word.first_token, word.last_token) for word in located_words.values()] == [(0, 3), (0, 3), (4, 5)]


def compute_hotword_bonus(phrases, text):
    """Return the total score of the hotword scorer of `phrases` on `text`, with a bonus of 1 per character."""
    tokenizer = make_character_tokenizer("北京大学ab,。 ")
    scorer = build_hotword_scorer(phrases, tokenizer, 1.0)
    end_of_utterance_token = len(tokenizer)
    state = scorer.start_state
    total_bonus = 0
    for token in [*tokenizer.encode(text), end_of_utterance_token]:
        for symbol in scorer.symbols[scorer.symbol_offsets[token] : scorer.symbol_offsets[token + 1]]:
            score, state = advance_state(scorer.automaton, state, symbol)
            total_bonus += score
    return total_bonus


@pytest.mark.parametrize(
    ("phrase", "text", "expected_bonus"),
    [
        ("北京", "大北京学", 2),
        ("北京", "北京北京。", 4),
        ("北京大学", "北京 大学", 4),
        ("北京 大学", "北京大学", 4),
        ("北京", "北大京", 0),
        ("北京", "北。京", 0),
        ("ab", "北ab京", 2),
        ("ab", "ab, b", 2),
        ("ab", "北aba京", 0),
    ],
)
def test_hotwords_match_at_word_boundaries_without_spaces(phrase, text, expected_bonus):
    assert compute_hotword_bonus([phrase], text) == pytest.approx(expected_bonus)


@given(st.lists(st.text("北京大", min_size=1, max_size=4), min_size=1, max_size=4, unique=True), st.text("北京大 "))
def test_hotword_bonus_equals_total_length_of_substring_matches(phrases, text):
    unspaced_text = text.replace(" ", "")
    expected_bonus = 0
    for phrase in phrases:
        match_count = sum(unspaced_text.startswith(phrase, index) for index in range(len(unspaced_text)))
        expected_bonus += match_count * len(phrase)
    assert compute_hotword_bonus(phrases, text) == pytest.approx(expected_bonus)
