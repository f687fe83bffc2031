"""SentencePiece and phone tokenizers, and the `basic` scoring normalizer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_character_tokenizer

from khumbu.base.errors import UserError
from khumbu.text.bpe import train_sentencepiece
from khumbu.text.lexicon import PhoneTokenizer
from khumbu.text.scoring_normalizers import SCORING_NORMALIZERS

DIGITS = ["ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE"]
DIGIT_TOKENIZER = train_sentencepiece([" ".join(DIGITS[index:]) for index in range(10)])


def test_too_large_vocabulary_size_is_reduced_with_warning(caplog):
    tokenizer = train_sentencepiece(DIGITS * 20, 500)
    assert len(tokenizer) < 60
    assert f"has too few distinct subwords. Using {len(tokenizer)}" in caplog.text


def test_too_small_vocabulary_size_is_increased_with_warning(caplog):
    text = "".join(map(chr, range(0x4E00, 0x4E64)))
    tokenizer = train_sentencepiece([text], 30)
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert "has too many distinct characters. Using 104" in caplog.text


def test_character_level_model_emits_one_token_per_character():
    tokenizer = train_sentencepiece(DIGITS, character_level=True)
    assert tokenizer.to_symbol_text("one two") == "▁ O N E ▁ T W O"


@given(st.lists(st.text("ZERONTWHFUIVSXG", min_size=1, max_size=8), max_size=6))
def test_sentencepiece_round_trips_text_and_locates_words(words):
    text = " ".join(words)
    tokens = DIGIT_TOKENIZER.encode(text)
    assert DIGIT_TOKENIZER.decode(tokens) == text
    word_spans = DIGIT_TOKENIZER.locate_words(tokens, text)
    decoded_words = [
        DIGIT_TOKENIZER.decode(tokens[first_index : last_index + 1]) for first_index, last_index in word_spans
    ]
    assert decoded_words == words


def test_encoded_transcript_never_contains_blank_id():
    assert DIGIT_TOKENIZER.blank_id not in DIGIT_TOKENIZER.encode("ONE <blk> TWO")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  “Don’t,” she SAID—'ﬁne'. ", "don't she said fine"),
        ("हिन्दी।", "हिन्दी"),
        ("Cafe\u0301", "café"),
        ("你好，世界", "你好 世界"),
    ],
)
def test_basic_scoring_normalizer_removes_case_and_punctuation(text, expected):
    assert SCORING_NORMALIZERS["basic"](text) == expected


def test_lexicon_reader_merges_variants_and_converts_letter_case(tmp_path):
    (tmp_path / "dic").write_bytes("\ufeff;;; comment\r\na  AH\r\na(2)\tEY Y\r\n\r\nyes Y EH S # note\r\n".encode())
    tokenizer = PhoneTokenizer.read_lexicon(tmp_path / "dic", ["A", "YES"])
    word_alternatives = tokenizer.encode_word_alternatives("A YES")
    pronunciations = [[tokenizer.decode(tokens) for tokens in alternatives] for alternatives in word_alternatives]
    assert pronunciations == [["AH", "EY Y"], ["Y EH S"]]
    tokens = [tokenizer.symbols.index(phone) for phone in ["EY", "Y", "Y", "EH", "S"]]
    assert tokenizer.locate_words(tokens, "A YES") == [(0, 1), (2, 4)]


@pytest.mark.parametrize(
    ("text", "message"),
    [("A AH\n", "no pronunciation for B, C. Add"), ("A AH\nB\n", 'dic:2: "B" has no phones'), ("A 1.0 AH", "lexiconp")],
)
def test_invalid_lexicon_is_rejected(tmp_path, text, message):
    (tmp_path / "dic").write_text(text)
    with pytest.raises(UserError, match=message):
        PhoneTokenizer.read_lexicon(tmp_path / "dic", "ABC")


@pytest.mark.parametrize(
    ("alphabet", "expected_name"), [("AB ", "upper"), ("ab ", "basic"), ("你好", "basic"), ("Ab ", "none")]
)
def test_normalizer_name_is_inferred_from_alphabet(alphabet, expected_name):
    assert make_character_tokenizer(alphabet).normalizer_name == expected_name
