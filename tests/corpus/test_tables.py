"""Tests of the table readers: CSV and TSV dialects, spreadsheets and JSON lines."""

import csv
import datetime
import io
import json

import openpyxl
import pytest
from corpora import run_corpus_import
from hypothesis import given
from hypothesis import strategies as st
from support import write_noise

from khumbu.base.errors import UserError
from khumbu.corpus.clips import Clip, ReadOptions
from khumbu.corpus.readers.detection import read_source

HEADER = ["audio", "text", "speaker", "start", "end", "accent"]
ROWS = [
    ["wav/a.wav", "NA", "007", "0.25", "1.5", "Kiwi"],
    ["wav/a.wav", "007", "Zoë", "1.5", "2", ""],
    ["wav/b é.wav", 'Well, he said; "no"', "Zoë", "", "", "Scots"],
]


@pytest.fixture(scope="module")
def corpus_directory(tmp_path_factory):
    """A directory with the two audio files that ROWS refers to."""
    directory = tmp_path_factory.mktemp("tables")
    for seed, stem in enumerate(["a", "b é"]):
        write_noise(directory / f"wav/{stem}.wav", 2, seed=seed)
    return directory


def format_csv(rows, separator=",", **dialect_options):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, lineterminator="\n", **dialect_options).writerows(rows)
    return buffer.getvalue()


def read_rows(path, **columns):
    """Return the rows of the table at `path`, with the locations of clips cleared so that tables can be compared."""
    rows = read_source(path, ReadOptions(columns))
    return [row._replace(location="") if isinstance(row, Clip) else row for row in rows]


def parse_table(directory, content, file_name="clips.csv", **columns):
    """Write `content` to `directory/file_name`, and return its rows."""
    (directory / file_name).write_bytes(content.encode())
    return read_rows(directory / file_name, **columns)


REFERENCE_CSV = format_csv([HEADER, *ROWS])


def test_standard_csv_is_imported(corpus_directory, tmp_path):
    parse_table(corpus_directory, REFERENCE_CSV)
    cuts, findings = run_corpus_import(corpus_directory / "clips.csv", tmp_path)
    actual = {cut_id: (cut.text, cut.speaker, cut.data["start"], cut.duration) for cut_id, cut in cuts.items()}
    assert actual == {
        "a-00000250-00001500": ("NA", "007", 0.25, 1.25),
        "a-00001500-00002000": ("007", "Zoë", 1.5, 0.5),
        "b_é": ('Well, he said; "no"', "Zoë", 0, 2),
    }
    assert cuts["b_é"].data["supervisions"][0]["custom"] == {"accent": "Scots"}
    assert findings == []


TABLE_VARIANTS = {
    "semicolons and decimal commas": format_csv([HEADER, *ROWS], ";").replace("0.25", "0,25").replace("1.5", "1,5"),
    "tabs": format_csv([HEADER, *ROWS], "\t"),
    "tabs without quoting": "\n".join("\t".join(row) for row in [HEADER, *ROWS]),
    "pipes": format_csv([HEADER, *ROWS], "|"),
    "all quoted": format_csv([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "BOM and CRLF": "\ufeff" + REFERENCE_CSV.replace("\n", "\r\n"),
    "CR": REFERENCE_CSV.replace("\n", "\r"),
    "column aliases": REFERENCE_CSV.replace(
        "audio,text,speaker,start,end", "File Name, TRANSCRIPT ,Speaker_ID,Start (s),End Time"
    ),
    "empty rows": REFERENCE_CSV.replace("\n", "\n\n,,,,,\n"),
    "title rows": 'sep=,\n"My clips; 2026, with audio",,,\n\n' + REFERENCE_CSV,
    "trailing separators": REFERENCE_CSV.replace("\n", ",,\n"),
    "short rows": REFERENCE_CSV.replace(",\n", "\n"),
    "index column": format_csv([["", *HEADER], *([index, *row] for index, row in enumerate(ROWS))]),
    "repeated header": REFERENCE_CSV + ",".join(HEADER),
    "backslashes": REFERENCE_CSV.replace("wav/", ".\\wav\\"),
    "Windows drive letter": REFERENCE_CSV.replace("wav/", "C:\\Users\\Me\\My corpus\\wav\\"),
    "case-insensitive paths": REFERENCE_CSV.replace("wav/a.wav", "WAV\\A.WAV"),
    "NFD file names": REFERENCE_CSV.replace("b é", "b e\u0301"),
    "file stems": REFERENCE_CSV.replace("wav/", "").replace(".wav", ""),
    "clock times": REFERENCE_CSV.replace("0.25", "0:00:00.250").replace(",1.5", ",00:01.5"),
    "milliseconds": REFERENCE_CSV.replace("start,end", "start_ms,end_ms")
    .replace("0.25", "250")
    .replace("1.5", "1500")
    .replace(",2,", ",2000,"),
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variant_matches_reference_csv(corpus_directory, variant):
    assert parse_table(corpus_directory, TABLE_VARIANTS[variant]) == parse_table(corpus_directory, REFERENCE_CSV)


def test_spreadsheet_and_json_lines_match_reference_csv(corpus_directory):
    expected_rows = parse_table(corpus_directory, REFERENCE_CSV)
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes that are no corpus"])
    sheet = workbook.create_sheet("clips")
    typed_row = [*ROWS[0][:3], datetime.time(0, 0, 0, 250000), 1.5, "Kiwi"]
    for row in ["My clips"], [], HEADER, typed_row, *ROWS[1:]:
        sheet.append(row)
    workbook.save(corpus_directory / "clips.xlsx")
    assert read_rows(corpus_directory / "clips.xlsx") == expected_rows

    absolute_path = str(corpus_directory / "wav/a.wav")
    json_rows = [
        {"audio_filepath": absolute_path, "text": "NA", "speaker": "007", "offset": 0.25, "duration": 1.25,
         "accent": "Kiwi"},
        {"audio": {"path": "wav/a.wav"}, "sentence": "007", "speaker": "Zoë", "start": 1.5, "end": 2, "accent": None},
        {"file_name": "wav/b é.wav", "transcription": ROWS[2][1], "speaker": "Zoë", "accent": "Scots"},
    ]  # fmt: skip
    assert parse_table(corpus_directory, "\n".join(map(json.dumps, json_rows)), "manifest.json") == expected_rows


@pytest.mark.parametrize("separator", "\t,")
def test_unpaired_quote_does_not_merge_rows(corpus_directory, separator):
    texts = ['"So it starts', "plain", 'so it ends"', '"Stop" he said', 'a 12" record']
    lines = [f"audio{separator}text", *(f"wav/a.wav{separator}{text}" for text in texts)]
    assert [clip.text for clip in parse_table(corpus_directory, "\n".join(lines))] == texts


@given(
    texts=st.lists(st.text(st.sampled_from("ab ,;\"\n|'=é"), max_size=8), min_size=1, max_size=4),
    separator=st.sampled_from(",;\t"),
    is_text_first=st.booleans(),
)
def test_csv_writer_output_round_trips(corpus_directory, texts, separator, is_text_first):
    rows = [["audio", "text"], *(["wav/a.wav", text] for text in texts)]
    if is_text_first:
        rows = [row[::-1] for row in rows]
    clips = parse_table(corpus_directory, format_csv(rows, separator))
    assert [clip.text.split() for clip in clips] == [text.split() for text in texts]


def test_explicit_columns_resolve_unknown_and_ambiguous_headers(corpus_directory):
    content = "snd,text,transcript\nwav/a.wav,one,two\n"
    with pytest.raises(UserError, match=r"among snd, text, transcript\. Name them with --columns"):
        parse_table(corpus_directory, content)
    with pytest.raises(UserError, match='the text could be "text" or "transcript"'):
        parse_table(corpus_directory, content, audio="SND")
    (clip,) = parse_table(corpus_directory, content, audio="snd", text="transcript")
    assert (clip.text, clip.custom_fields) == ("two", {"text": "one"})
    headerless_clips = parse_table(corpus_directory, "a|One, 1|one one\nb é|2|two", audio="1", text="3")
    assert [clip.text for clip in headerless_clips] == ["one one", "two"]


def test_unquoted_separator_is_detected_before_empty_last_cell(corpus_directory):
    content = "audio,text,speaker\nwav/a.wav,one, two,\nwav/a.wav,three,\nwav/a.wav,four,,,\n"
    parse_error, *clips = parse_table(corpus_directory, content)
    assert parse_error.reason.startswith("has 4 cells, but there are 3 columns")
    assert [clip.text for clip in clips] == ["three", "four"]


def test_all_errors_are_reported_in_one_pass(corpus_directory, tmp_path, cli):
    rows = ["wav/a.wav,one, two,train,0", "wav/a.wav,x,fold3,0", "wav/a.wav,x,dev,soon", ",x,dev,0", "gone.wav,x,dev,0"]
    parse_table(corpus_directory, "\n".join(["audio,text,split,start", *rows]))
    result = cli("data", "import", corpus_directory / "clips.csv", tmp_path)
    expected_fragments = [
        ":2: has 5 cells",
        ':3: the split "fold3"',
        ':4: "soon" is not a time',
        ":5: has an empty audio cell",
        "gone.wav: no such",
    ]
    for fragment, line in zip(expected_fragments, result.stderr.splitlines()[1:], strict=True):
        assert fragment in line
    assert result.exit_code == 1
    assert list(tmp_path.iterdir()) == []


@given(
    content=st.one_of(st.binary(max_size=60), st.text(max_size=60).map(lambda text: f"audio,text,end\n{text}".encode()))
)
@pytest.mark.parametrize("file_name", ["x.csv", "x.jsonl", "x.xlsx"])
def test_arbitrary_bytes_yield_rows_or_user_error(corpus_directory, file_name, content):
    path = corpus_directory / file_name
    path.write_bytes(content)
    try:
        assert all(row.location.startswith(str(corpus_directory)) for row in read_source(path, ReadOptions()))
    except UserError as error:
        assert file_name in str(error)
