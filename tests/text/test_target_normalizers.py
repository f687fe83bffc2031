"""Target normalizers preserve each language's orthography, and non-speech tags are removed."""

import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from recipes import run_recipe
from support import make_character_tokenizer, make_lm, write_noise

import khumbu
from khumbu.corpus.cuts import read_cuts
from khumbu.lm.vocabulary import get_encodable_words
from khumbu.scoring.error_counts import count_errors
from khumbu.text.scoring_normalizers import SCORING_NORMALIZERS
from khumbu.text.tags import find_tags
from khumbu.text.target_normalizers import TARGET_NORMALIZERS
from khumbu.text.tokenizer_loader import load_tokenizer

WORDS_BY_LANGUAGE = {
    "Catalan": "col·legi",
    "Persian": "می\u200cخواهم",
    "Sinhala": "ශ්\u200dරී",
    "Thai": "น้\u0e33",
    "Lao": "ນ້\u0eb3ໜ້າ",
    "Malayalam": "അവന്\u200d",
    "Kannada": "ಬಸ್\u200c",
    "Hebrew": "צה״ל ג׳ירפה",
    "Tibetan": "བོད་སྐད",
    "Burmese": "ကျောင်း၌",
    "Armenian": "և",
    "Korean": "ㅋㅋ",
    "Uzbek": "o‘zbek tog‘",
    "Portuguese": "nº",
    "Hindi": "हिन्दी",
}
WORDS_WITH_INTERNAL_PUNCTUATION = [
    "peut-être",
    "un po' di",
    "'t is 's avonds",
    "eu:n",
    "3.5%",
    "at&t",
    "ジョン・スミス",
    "בית־ספר",
]


@pytest.mark.parametrize("normalizer_name", ["lower", "basic"])
@pytest.mark.parametrize("language", WORDS_BY_LANGUAGE)
def test_target_normalizers_preserve_orthography(language, normalizer_name):
    text = WORDS_BY_LANGUAGE[language]
    assert TARGET_NORMALIZERS[normalizer_name](f"«{text}», ({text})!") == f"{text} {text}"


@pytest.mark.parametrize("text", WORDS_WITH_INTERNAL_PUNCTUATION)
def test_lower_preserves_word_internal_punctuation(text):
    assert TARGET_NORMALIZERS["lower"](f'"{text}" - ok?') == f"{text} ok"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  “Don’t,” she SAID—'ﬁne, then'. ", "don't she said fine then"),
        ("'Hello, he said.", "hello he said"),
        ("Işık İstanbul'da ılık", "ışık istanbul'da ılık"),
        ("I met Erdoğan in Iowa", "i met erdoğan in iowa"),
        ("ΟΔΟΣ.", "οδος"),
        ("Cafe\u0301 Ｆｕｌｌ ｶﾞ ﻣﻦ", "café full ガ من"),
        ("soft\u00adware \u200fאב\u200e a\u200cb", "software אב ab"),
        ("\u200cمی\u200c\u200cروم\u200c سـلام", "می\u200cروم سلام"),
        ("ท\u0e4d\u0e32", "ท\u0e33"),
        ("ինչո՞ւ", "ինչու"),
        ("a · b--c", "a b c"),
    ],
)
def test_lower_removes_only_typography(text, expected):
    assert TARGET_NORMALIZERS["lower"](text) == expected


@given(st.lists(st.text("abAB19'-.,:\"%", max_size=6)))
def test_basic_target_and_scoring_normalizers_agree_on_ascii(words):
    """Models and experiments of version 0.4.0 were trained on text from the `basic` scoring normalizer."""
    text = " ".join(words).replace("''", "'")
    text = text.replace("''", "")  # A second pass, for runs of three or more apostrophes.
    assert TARGET_NORMALIZERS["basic"](text) == SCORING_NORMALIZERS["basic"](text)


@given(st.text(), st.sampled_from(list(TARGET_NORMALIZERS)))
def test_target_normalizers_are_invariant_to_unicode_normalization_form(text, normalizer_name):
    normalize = TARGET_NORMALIZERS[normalizer_name]
    assert normalize(unicodedata.normalize("NFD", text)) == normalize(unicodedata.normalize("NFC", text))


def test_typographic_apostrophe_in_lm_matches_ascii_apostrophe_in_tokenizer(tmp_path):
    lm = make_lm(tmp_path / "lm", ["don’t"])
    tokenizer = make_character_tokenizer("dont' ")
    assert list(get_encodable_words(lm, tokenizer, "lm")) == ["don't"]


def test_scoring_treats_equivalent_encodings_as_equal():
    assert count_errors("cafe\u0301 don’t", "café don't").total == 0


@pytest.mark.parametrize(
    "tag", ["<unk>", "[laughter]", "[background noise]", "<SPOKEN_NOISE>", "<no speech>", "{breath}", "++UM++", "</s>"]
)
def test_tags_are_removed_from_targets_and_ignored_in_scoring(tag):
    text = f"yes {tag} no {tag}{tag}"
    assert find_tags(text) == [tag] * 3
    for normalizer_name, normalize in TARGET_NORMALIZERS.items():
        assert normalize(text).lower() == "yes no", normalizer_name
    for normalizer_name in SCORING_NORMALIZERS:
        assert count_errors(text, f"{tag} yes no", "word", normalizer_name) == (2, 0, 0, 0), normalizer_name


@pytest.mark.parametrize("text", ["a < b > c", "<lY Al>n", "x<y>z", "c++ and c++", "(an aside)", "<3 >_<"])
def test_brackets_that_are_not_tags_are_preserved(text):
    assert TARGET_NORMALIZERS["none"](text) == text


def test_markup_is_removed_from_targets():
    assert TARGET_NORMALIZERS["lower"]("<i>Yes</i>, 你好[笑]再见") == "yes 你好 再见"


def test_score_command_reports_tag_counts(tmp_path, cli):
    (tmp_path / "ref").write_text("a yes <unk> no [laughter]\n")
    (tmp_path / "hyp").write_text("a yes no\n")
    result = cli("score", tmp_path / "ref", tmp_path / "hyp", "--json")
    assert json.loads(result.stdout).items() >= {"errors": 0, "words": 2}.items()
    assert "2 non-speech tags: <unk> (1), [laughter] (1)" in result.stderr


@pytest.mark.parametrize(
    ("alphabet", "expected"), [("col·egi- ", "col·legi-lo"), ("col·egi ", "col·legi lo"), ("COLEGI ", "COL LEGI LO")]
)
def test_find_encodable_form_uses_least_aggressive_normalizer(alphabet, expected):
    assert make_character_tokenizer(alphabet).find_encodable_form("Col·legi-lo!", "lower") == expected


@pytest.mark.slow
def test_new_recipe_preserves_orthography_and_reports_tag_counts(tmp_path):
    sentence = " ".join([*WORDS_BY_LANGUAGE.values(), "peut-être"])
    rows = []
    for index in range(12):
        write_noise(tmp_path / f"{index}.wav", 4, seed=index)
        rows.append(json.dumps({"audio": f"{index}.wav", "text": f"Yes <unk> {sentence}. [laughter]"}))
    (tmp_path / "clips.jsonl").write_text("\n".join(rows))
    khumbu.new_recipe(tmp_path / "recipe", tmp_path / "clips.jsonl")
    output = run_recipe(tmp_path / "recipe", "--stop-stage", 3, recipe=tmp_path / "recipe")[1]
    assert "24 non-speech tags: <unk> (12), [laughter] (12)" in output
    tokenizer = load_tokenizer(tmp_path / "recipe/data/lang")
    for split_name in "train", "test":
        cuts = read_cuts(tmp_path / f"recipe/data/manifests/cuts_{split_name}.jsonl.gz")
        assert {tokenizer.decode(tokenizer.encode(cut.text)) for cut in cuts} == {f"yes {sentence}"}
