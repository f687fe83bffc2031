"""A script that fuzzes khumbu's parsers with mutated and pathological files, under memory and time limits.

Usage: fuzzing.py DIRECTORY ROUND_COUNT

Prints the number of inputs per outcome as JSON. For each distinct exception other than UserError, the first input that
raised it is saved in DIRECTORY, and its path is printed to standard error.
"""

import gzip
import json
import logging
import random
import re
import resource
import signal
import struct
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

import khumbu
from khumbu.audio.io import read_audio, resample_audio
from khumbu.base.errors import UserError
from khumbu.config.loader import load_config
from khumbu.config.methods import DecodingMethod
from khumbu.config.model import ModelMetadata
from khumbu.corpus.cuts import Cut, read_cuts
from khumbu.corpus.validation.audio_stats import inspect_cuts
from khumbu.inference.decoding.weights import TuningResult
from khumbu.jobs.contract import parse_launcher_arguments
from khumbu.jobs.queue_config import QueueConfig
from khumbu.lm.arpa_reader import read_arpa
from khumbu.lm.perplexity import compute_perplexity
from khumbu.text.lexicon import PhoneTokenizer

TIMEOUT_SECONDS = 10
MEMORY_LIMIT_BYTES = 2 << 30
WAV_HEADER_BYTES = 44
TESTS_DIRECTORY = Path(__file__).resolve().parents[1]
EDGE_CASE_TOKENS = [
    b"", b"-1", b"0", b"1e999", b"nan", b"9" * 5000, b"4000000000", b"\0", b"\xff", b"\r", b"\n", b'"', b"\\", b"/",
    b"~x/", b"..", "\u2028".encode(), "²".encode(), b"[", b"{", b"<v ", b"\\ud800", b"|", b":", b" ",
]  # fmt: skip
EDGE_CASE_JSON_VALUES = [
    None,
    True,
    -1,
    0,
    0.5,
    1e308,
    float("nan"),
    10**30,
    "",
    "x",
    "\ud800",
    [],
    [[]],
    [5],
    {},
    {"a": 1},
]
SAMPLE_CUT = Cut.from_file("a", "a.wav", (8000, 16000, 1), "ONE TWO", "ana", {"accent": "x"}).data
SAMPLE_SUBTITLES = (
    "1\n00:00:00,000 --> 00:00:00,200\n<i>One</i> [music]\n\n2\n00:00:00,200 --> 00:00:00,400\n<v Ana>two\n"
)
SAMPLE_TEXTGRID = (
    'File type = "ooTextFile"\n"TextGrid"\n0\n0.5\n<exists>\n1\n"IntervalTier"\n"ana"\n0\n0.5\n1\n0\n0.4\n"one"\n'
)
SAMPLE_ARPA = (
    "\\data\\\nngram 1=3\nngram 2=1\n\\1-grams:\n-1 <s> -.5\n-0.5 a -1\n-1 </s>\n\\2-grams:\n-0.2 <s> a\n\\end\\\n"
)
EXPONENTIAL_ALIAS_YAML = "a0: &a0 {x: 1, y: 1}\n" + "".join(
    f"a{depth + 1}: &a{depth + 1} {{x: *a{depth}, y: *a{depth}}}\n" for depth in range(60)
)
SAMPLE_KALDI_FILES = {"wav.scp": "r a.wav\n", "text": "u ONE TWO\n", "segments": "u r 0.0 0.4\n", "utt2spk": "u ana\n"}
SAMPLE_RECORDING_FILES = {"recordings.jsonl": json.dumps(SAMPLE_CUT["recording"])}
SAMPLE_TABLE_ROW = {"audio": "a.wav", "text": "one", "offset": 0.1, "duration": 0.2}
SAMPLE_TUNING_RESULT = {"format": 1, "ranking": ["ctc-beam"], "weights": {"ctc-beam": {"": {"a": 1}}}, "search": {}}


class ParserCase(NamedTuple):
    """A parser, and the valid input from which its mutated inputs are derived."""

    file_name: str
    valid_content: str | None
    """None for a.wav, which is generated in the directory of every case."""
    parse_file: Callable[[Path], object]
    sibling_files: Mapping[str, str] = {}
    """The contents of other files that the parser requires in the same directory, by file name."""


def read_text_without_nul(path):
    """Return the text of `path` without NUL characters, which a command-line argument cannot contain."""
    return path.read_text(errors="surrogateescape").replace("\0", "")


def parse_config_override(path):
    load_config(path.parent / "empty.yaml", [read_text_without_nul(path)])


def parse_launcher_command_line(path):
    parse_launcher_arguments(read_text_without_nul(path).split())


def score_file(path):
    khumbu.score(path, path)


def evaluate_arpa_file(path):
    compute_perplexity(read_arpa(path), ["a b"])


def import_and_read_cuts(path):
    output_directory = path.parent / ".output"
    khumbu.import_corpus(path, output_directory)
    list(read_cuts(output_directory / "cuts.jsonl.gz"))


def import_parent_directory(path):
    import_and_read_cuts(path.parent)


def inspect_manifest(path):
    cuts = list(read_cuts(path))
    inspect_cuts(cuts)
    return [(cut.text, hash(cut.speaker)) for cut in cuts]


def read_and_resample_audio(path):
    samples, sample_rate = read_audio(path)
    resample_audio(samples, sample_rate, 16000)


def read_model_metadata(path):
    ModelMetadata.read(path.parent)


def read_tuned_weights(path):
    tuning_result = TuningResult.read(path.parent)
    method_names = [*tuning_result.ranking, "ctc-beam"]
    tuning_result.get_weights(DecodingMethod.parse(method_names[0]), "")


PARSER_CASES = [
    ParserCase(
        "c.yaml", "train: {epochs: 3}\nmodel:\n  preset: zipformer-s\n  heads: [ctc]\nlm.arpa: a\n", load_config
    ),
    ParserCase(
        "c.yaml", "base: b.yaml\ndecode.methods: [ctc-beam-lm]\nlm.neural: x\n", load_config, {"b.yaml": "name: b"}
    ),
    ParserCase("override", "model.heads=[ctc, rnnt]", parse_config_override, {"empty.yaml": ""}),
    ParserCase("slurm.conf", "command sbatch\noption mem=* --mem=$0\ndefault gpu=0\n", QueueConfig.read),
    ParserCase("arguments", "--mem 2G --max-jobs-run 2 -p a JOB=1:4 JOB.log ls", parse_launcher_command_line),
    ParserCase("text", "a one two\nb three\n", score_file),
    ParserCase("a.trn", "one two (a)\nthree (b)\n", score_file),
    ParserCase("recogs-a", "a:\tref=['one', 'two']\na:\thyp=['one']\n", score_file),
    ParserCase("a.arpa", SAMPLE_ARPA, evaluate_arpa_file),
    ParserCase("lexicon", "ONE W AH N\nONE(2) HH W AH N\n", PhoneTokenizer.read_lexicon),
    ParserCase(
        "t.csv", 'Title\naudio,text,start,end,split\na.wav,"one, two",0.1,0:00:00.4,train\n', import_and_read_cuts
    ),
    ParserCase("t.jsonl", json.dumps(SAMPLE_TABLE_ROW), import_and_read_cuts),
    ParserCase("cuts.jsonl", json.dumps(SAMPLE_CUT), import_and_read_cuts),
    ParserCase("cuts.jsonl", json.dumps(SAMPLE_CUT), inspect_manifest),
    ParserCase(
        "supervisions.jsonl", json.dumps(SAMPLE_CUT["supervisions"][0]), import_and_read_cuts, SAMPLE_RECORDING_FILES
    ),
    *(
        ParserCase(file_name, content, import_parent_directory, SAMPLE_KALDI_FILES)
        for file_name, content in SAMPLE_KALDI_FILES.items()
    ),
    ParserCase("a.srt", SAMPLE_SUBTITLES, import_parent_directory),
    ParserCase("a.vtt", "WEBVTT\n\n" + SAMPLE_SUBTITLES, import_parent_directory),
    ParserCase("a.TextGrid", SAMPLE_TEXTGRID, import_parent_directory),
    ParserCase("a.wav", None, read_and_resample_audio),
    ParserCase("model.json", (TESTS_DIRECTORY / "format-2/model/model.json").read_text(), read_model_metadata),
    ParserCase("decoding.json", json.dumps(SAMPLE_TUNING_RESULT), read_tuned_weights),
]
# Inputs that would cause deep recursion or excessive time or memory use in a naive parser, by file name.
PATHOLOGICAL_INPUTS = {
    "c.yaml": [
        EXPONENTIAL_ALIAS_YAML,
        "a: &a {b: *a}",
        "lm.text: &a [*a]",
        "a: " + "[" * 100_000,
        "? [a]\n: 1",
        "#" * 10**6,
    ],
    "t.jsonl": ["[" * 10**6],
    "cuts.jsonl": ['{"supervisions": ' + "[" * 10**6],
    "model.json": ["[" * 10**6],
    "a.srt": [SAMPLE_SUBTITLES + "<v " * 10**6, "a" * 10**7, SAMPLE_SUBTITLES + "[" * 10**6],
    "a.TextGrid": [SAMPLE_TEXTGRID + '"' * 10**6, SAMPLE_TEXTGRID.replace("\n1\n", "\n999999999999\n")],
    "t.csv": ["audio,text\n" + '"a.wav,\n' * 20_000, "," * 10**6, "audio,text\n" + "a/" * 10**5 + "a.wav,one"],
    "text": ["a " + "b " * 3_000_000],
}


def mutate_json(value, rng):
    """Return a copy of the JSON `value` in which one nested element is replaced by an edge case value or deleted."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(EDGE_CASE_JSON_VALUES)
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key = rng.choice(keys)
    mutated_value = value.copy()
    mutated_value[key] = mutate_json(value[key], rng)
    if rng.random() < 0.05:
        del mutated_value[key]
    return mutated_value


def mutate_wav_header(content, rng):
    """Return `content` with 4 bytes at a random offset in the WAV header replaced by an edge case integer."""
    offset = rng.randrange(0, WAV_HEADER_BYTES, 2)
    field_value = rng.choice([0, 1, 3, 2**31 - 1, 2**32 - 1])
    return content[:offset] + struct.pack("<I", field_value) + content[offset + 4 :]


def mutate_tokens(content, rng):
    """Return `content` with one or two tokens replaced. With probability 1/4, it is also truncated."""
    tokens = re.findall(rb"[\w.]+|[^\w.]", content)
    for _ in range(rng.randint(1, 2)):
        index = rng.randrange(len(tokens))
        edge_case = rng.choice(EDGE_CASE_TOKENS)
        random_token = rng.choice(tokens)
        repeated_token = tokens[index][:20] * 3000
        tokens[index] = rng.choice([edge_case, edge_case, edge_case + tokens[index], random_token, repeated_token])
    end_index = rng.choice([None, None, None, index])
    return b"".join(tokens[:end_index])


def mutate_content(content, rng):
    """Return a random mutation of the bytes `content`, using a strategy that suits its format."""
    if content.startswith(b"{") and rng.random() < 0.7:
        mutated_value = mutate_json(json.loads(content), rng)
        return json.dumps(mutated_value).encode()
    if content.startswith(b"RIFF"):
        return mutate_wav_header(content, rng)
    return mutate_tokens(content, rng)


def raise_timeout(*_):
    raise TimeoutError


def run_parser(parse_file, path):
    """Return "accepted", "rejected" for a UserError, or the type and last khumbu stack frame of another exception."""
    signal.alarm(TIMEOUT_SECONDS)
    try:
        parse_file(path)
    except UserError:
        return "rejected"
    except Exception as error:
        khumbu_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/khumbu/" in frame.filename]
        return f"{type(error).__name__} in {khumbu_frames[-1:]}"
    finally:
        signal.alarm(0)
    return "accepted"


def write_case_files(case, case_directory):
    """Create `case_directory` with the valid files of `case`, and return the path of the file to mutate."""
    case_directory.mkdir()
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, 8000)
    soundfile.write(case_directory / "a.wav", noise, 16000)
    for file_name, content in case.sibling_files.items():
        (case_directory / file_name).write_text(content)
    input_path = case_directory / case.file_name
    if case.valid_content is not None:
        input_path.write_text(case.valid_content)
    return input_path


def fuzz_parsers(work_directory, round_count):
    """Run each parser on its pathological inputs and `round_count` mutations, and return the count of each outcome."""
    outcome_counts = Counter()
    oversized_gzip_path = work_directory / "oversized.gz"  # One line of 3 GB when decompressed.
    oversized_gzip_path.write_bytes(gzip.compress(b"a" * 10**7) * 300)
    outcome_counts[run_parser(score_file, oversized_gzip_path)] += 1

    for case_index, case in enumerate(PARSER_CASES):
        input_path = write_case_files(case, work_directory / str(case_index))
        case.parse_file(input_path)  # The unmodified input must be accepted.
        valid_content = input_path.read_bytes()
        rng = random.Random(case_index)
        pathological_inputs = [text.encode() for text in PATHOLOGICAL_INPUTS.get(case.file_name, ())]
        mutated_inputs = [mutate_content(valid_content, rng) for _ in range(round_count)]
        for content in pathological_inputs + mutated_inputs:
            input_path.write_bytes(content)
            outcome = run_parser(case.parse_file, input_path)
            outcome_counts[outcome] += 1
            if outcome not in ("accepted", "rejected") and outcome_counts[outcome] == 1:
                reproducer_path = work_directory / f"{len(outcome_counts)}-{case.file_name}"
                reproducer_path.write_bytes(content)
                print(reproducer_path, outcome, file=sys.stderr)
    return outcome_counts


def main():
    work_directory = Path(sys.argv[1])
    round_count = int(sys.argv[2])
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    signal.signal(signal.SIGALRM, raise_timeout)
    logging.disable(logging.WARNING)
    outcome_counts = fuzz_parsers(work_directory, round_count)
    print(json.dumps(outcome_counts))


if __name__ == "__main__":
    main()
