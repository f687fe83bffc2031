"""Round-trip tests: parsing each text format's output restores the data, for any id that the importer generates."""

import csv
import json
import unicodedata

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import khumbu
from khumbu.config.loader import dump_config, load_config, override_settings
from khumbu.config.recipe import Config
from khumbu.corpus.readers.timed import read_subtitles, read_text_grid
from khumbu.inference.output.formats import OUTPUT_FORMATS
from khumbu.inference.transcript import Span, Transcript, join_spans
from khumbu.lm.arpa_reader import read_arpa
from khumbu.lm.arpa_writer import write_arpa
from khumbu.scoring.readers import read_scoring_transcripts
from khumbu.scoring.scores import ScoringResult
from khumbu.scoring.writers import write_scoring_details
from khumbu.text.lexicon import PhoneTokenizer
from khumbu.text.segmentation import split_words
from khumbu.text.tags import find_tags
from khumbu.text.tokenizer import read_symbol_table, write_symbol_table
from khumbu.text.tokenizer_loader import load_tokenizer
from khumbu.text.transcripts import read_transcripts, write_transcripts

PRINTABLE_CHARACTERS = st.characters(categories=["L", "M", "N", "P", "S"], exclude_characters="’")
DELIMITER_FRAGMENTS = st.sampled_from([*"()[]{}<>:;#=\"'\\,/-&|%你好a1", ";;", "-->", "ref=", "(1)", "&amp;"])
FIELDS = st.lists(PRINTABLE_CHARACTERS | DELIMITER_FRAGMENTS, min_size=1, max_size=4).map(
    lambda parts: unicodedata.normalize("NFC", "".join(parts))
)
TEXTS = st.lists(FIELDS, max_size=5).map(" ".join).filter(lambda text: not find_tags(text))
TRANSCRIPTS = st.dictionaries(FIELDS, TEXTS, min_size=1, max_size=4)


def make_transcript(text):
    """Return a `Transcript` of `text` with consecutive words of 0.25 s each."""
    words = []
    for index, word in enumerate(split_words(text)):
        words.append(Span(word.text, index / 4, (index + 1) / 4, 0.5, word.joined))
    return Transcript(text, words, [], [])


def format_transcript(format_name, utterance_id, transcript):
    return "".join(OUTPUT_FORMATS[format_name].serialize(utterance_id, [transcript]))


@given(TRANSCRIPTS)
def test_kaldi_text_round_trip(tmp_path, texts):
    write_transcripts(tmp_path / "text", texts)
    assert read_transcripts(tmp_path / "text") == texts
    lines = [format_transcript("text", utterance_id, make_transcript(text)) for utterance_id, text in texts.items()]
    assert "".join(lines) == (tmp_path / "text").read_text()


@given(TRANSCRIPTS)
@example({"take_(1)": "a (b)", "(2)": "", "a:b": ";; c", "=1": "['d',"})
def test_trn_recogs_and_csv_round_trip(tmp_path, hypotheses):
    references = {utterance_id: f"{text} word".strip() for utterance_id, text in hypotheses.items()}
    write_scoring_details(tmp_path, "hyp", ScoringResult(references, hypotheses))
    assert read_scoring_transcripts(tmp_path / "ref.trn", "ref") == references
    assert read_scoring_transcripts(tmp_path / "recogs-hyp.txt", "ref") == references
    assert read_scoring_transcripts(tmp_path / "hyp.trn", "hyp") == hypotheses
    assert read_scoring_transcripts(tmp_path / "recogs-hyp.txt", "hyp") == hypotheses
    with (tmp_path / "hyp.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    for row, (utterance_id, text) in zip(rows, hypotheses.items(), strict=True):
        # A leading apostrophe prevents a spreadsheet from evaluating the cell as a formula.
        assert row["id"] in (utterance_id, f"'{utterance_id}")
        assert row["hypothesis"] in (text, f"'{text}")


@given(FIELDS, TEXTS)
def test_json_and_ctm_round_trip(utterance_id, text):
    transcript = make_transcript(text)
    row = json.loads(format_transcript("json", utterance_id, transcript))
    words = [Span(**word) for word in row["words"]]
    assert (row["id"], row["text"], words) == (utterance_id, text, transcript.words)
    assert join_spans(words) == text
    ctm_rows = [line.split() for line in format_transcript("ctm", utterance_id, transcript).splitlines()]
    actual = [(fields[0], fields[4], float(fields[2]), float(fields[3])) for fields in ctm_rows]
    assert actual == [(utterance_id, word.text, word.start, 0.25) for word in words]


@pytest.mark.parametrize("suffix", [".srt", ".vtt"])
@given(text=TEXTS)
@example(text="1 --> 2 &amp; <3 {\\a")
def test_subtitles_round_trip(tmp_path, suffix, text):
    transcript = make_transcript(f"word {text}".strip())
    khumbu.write_transcript(transcript, tmp_path / f"talk{suffix}")
    cues = list(read_subtitles(tmp_path / f"talk{suffix}"))
    actual = "".join(cue.text for cue in cues)
    assert actual.replace(" ", "").replace("\u2060", "") == transcript.text.replace(" ", "")
    assert cues[0].start == 0


@given(TEXTS)
def test_textgrid_round_trip(tmp_path, text):
    transcript = make_transcript(text)
    khumbu.write_transcript(transcript, tmp_path / "talk.TextGrid")
    actual = [(cue.text, cue.start, cue.end) for cue in read_text_grid(tmp_path / "talk.TextGrid", "words")]
    assert actual == [(word.text, word.start, word.end) for word in transcript.words]


@given(st.lists(FIELDS, min_size=1))
def test_symbol_table_round_trip(tmp_path, symbols):
    write_symbol_table(tmp_path / "words.txt", symbols)
    assert read_symbol_table(tmp_path / "words.txt") == symbols


@given(st.lists(st.tuples(FIELDS, st.lists(FIELDS, min_size=1, max_size=3).map(tuple)), min_size=1, max_size=4))
@example([("a(1)", ("#", "1.0")), (";;;", ("0.5",))])
def test_lexicon_round_trip(tmp_path, entries):
    expected = PhoneTokenizer(entries)
    expected.save(tmp_path)
    actual = load_tokenizer(tmp_path)
    assert (actual.pronunciations, actual.symbols) == (expected.pronunciations, expected.symbols)


@given(st.lists(TEXTS.filter(bool), min_size=1, max_size=4))
def test_arpa_round_trip(tmp_path, sentences):
    khumbu.train_lm(sentences, tmp_path / "first.arpa", order=2)
    expected = read_arpa(tmp_path / "first.arpa")
    assert set(expected.words[3:]) == set(" ".join(sentences).split())
    write_arpa(tmp_path / "second.arpa", expected)
    actual = read_arpa(tmp_path / "second.arpa")
    assert actual.words == expected.words
    for actual_array, expected_array in zip(actual.automaton, expected.automaton, strict=True):
        assert actual_array == pytest.approx(expected_array, abs=1e-5)


@given(FIELDS | st.sampled_from(["no", "null", "~", "007", "1e3"]))
def test_config_round_trip(tmp_path, text):
    config = override_settings(Config(), {"model.attention.language": text})
    (tmp_path / "config.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "config.yaml") == config
