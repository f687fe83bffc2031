"""Tests of ARPA parsing, the compiled LM cache and compilation under a memory budget."""

import gzip
import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ArpaOracle

from khumbu.base.errors import UserError
from khumbu.lm import arpa_reader, cache
from khumbu.lm.arpa_reader import read_arpa
from khumbu.lm.storage import open_bounded_allocator

VALID_ARPA = """\\data\\
ngram 1=5
ngram 2=3
ngram 3=1

\\1-grams:
-2.5\t<unk>
-99\t<s>\t-0.5
-1\t</s>
-0.5\ta\t-0.25
-0.75\tb\t-0.125

\\2-grams:
-0.25\t<s> a\t-0.0625
-0.5\ta b\t0.25
-0.125\tb </s>

\\3-grams:
-0.03125\t<s> a b

\\end\\
"""
QUERIES = [list(words) for length in range(4) for words in itertools.product("abz", repeat=length)]


def score_queries(model, queries=QUERIES):
    """Return the log10 probability of each sentence in `queries`."""
    _, log_probs, offsets = model.score_sentences([model.encode_words(query) for query in queries])
    return np.add.reduceat(log_probs, offsets[:-1]).tolist()


def score_queries_with_oracle(arpa_path, queries=QUERIES):
    """Return the result of `score_queries` according to the reference implementation."""
    return list(map(ArpaOracle(arpa_path).score_sentence, queries))


def write_arpa_file(directory, content):
    """Write `content`, which is text or bytes, to `lm.arpa` in `directory`, and return the path."""
    path = directory / "lm.arpa"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        VALID_ARPA,
        "\ufeff" + VALID_ARPA.replace("\n", "\r\n"),
        "Made by some tool, whose \\data\\ comes below\n\n" + VALID_ARPA.replace("\t", "   ").replace("\n", " \n\n"),
        VALID_ARPA.replace("<unk>", "<UNK>").replace("ngram 2=3", "ngram  2 =  3").replace("-99", "-inf").rstrip(),
        VALID_ARPA.replace("-0.03125", "-3.125E-2").replace("\t0.25", "\t+.25").replace("-0.125\tb <", "-125e-3\tb <"),
        VALID_ARPA.replace("ngram 3=1", "ngram 3=1\nngram 4=0").replace("\\end", "\\4-grams:\n\\end"),
    ],
)
def test_format_variants_give_equal_scores_at_any_block_size(tmp_path, content, monkeypatch):
    expected = score_queries_with_oracle(write_arpa_file(tmp_path, VALID_ARPA))
    path = write_arpa_file(tmp_path, content)
    assert score_queries(read_arpa(path)) == pytest.approx(expected)
    monkeypatch.setattr(arpa_reader, "_BLOCK_BYTES", 7)
    assert score_queries(read_arpa(path)) == pytest.approx(expected)


@pytest.mark.parametrize(
    "relative_path",
    ["arpa/input.arpa", "arpa/missing_backoffs.arpa", "arpa/unused_backoffs.arpa", "arpa/turtle.lm", "an4/etc/an4.lm"],
)
def test_third_party_arpa_scores_match_oracle(shared, relative_path):
    path = shared / relative_path
    oracle = ArpaOracle(path)
    rng = random.Random(0)
    words = [word for word in oracle.words if not word.startswith("<")]
    ngram_queries = [[word for word in ngram if word in words] for ngram in oracle.entries]
    random_queries = [rng.choices(words, k=rng.randint(0, 5)) for _ in range(200)]
    queries = ngram_queries + random_queries
    expected = list(map(oracle.score_sentence, queries))
    assert score_queries(read_arpa(path), queries) == pytest.approx(expected, abs=1e-4)


def test_missing_context_has_zero_backoff_weight(tmp_path):
    path = write_arpa_file(tmp_path, VALID_ARPA.replace("<s> a b", "b b a"))
    assert score_queries(read_arpa(path)) == pytest.approx(score_queries_with_oracle(path))


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (VALID_ARPA[: VALID_ARPA.index("\\3-grams")], r":17: the file ends before \\end"),
        (VALID_ARPA[: VALID_ARPA.index(" b\t0.25")], ":15: expected a log-probability, 2 words"),
        (VALID_ARPA.replace("2=3", "2=4"), ":18: the header declares 4 2-grams, but there are 3"),
        (VALID_ARPA.replace("2=3", "2=2"), ":16: the header declares 2 2-grams, but there are more"),
        (VALID_ARPA.replace("1=5", "1=6"), ":13: the header declares 6 1-grams"),
        (VALID_ARPA.replace("2=3", "2=99999999999"), ":3: .* at most"),
        (VALID_ARPA.replace("ngram 3=1\n", ""), r":17: expected \\end"),
        (VALID_ARPA.replace("a b\t", "a c\t"), ":15: expected 2 words that are among the 1-grams"),
        (VALID_ARPA.replace("-0.5\ta b", "-0,5\ta b"), ":15: expected a log-probability"),
        (VALID_ARPA.replace("-0.5\ta\t", "nan\ta\t"), ":10: expected a log-probability"),
        (VALID_ARPA.replace("b </s>", "a b"), '"a b" is listed twice'),
        ("just some text\n", r":1: the file ends before \\data"),
        ("", r":1: the file ends before \\data"),
    ],
)
def test_malformed_file_is_rejected_with_line_number(tmp_path, content, expected_message):
    with pytest.raises(UserError, match=expected_message):
        read_arpa(write_arpa_file(tmp_path, content))


BYTE_EDITS = st.tuples(st.integers(0, len(VALID_ARPA)), st.integers(0, 3), st.binary(max_size=3))


@given(st.lists(BYTE_EDITS, min_size=1, max_size=3))
def test_corrupt_file_gives_finite_scores_or_user_error(tmp_path, edits):
    content = bytearray(VALID_ARPA.encode())
    for position, deleted_byte_count, inserted_bytes in edits:
        content[position : position + deleted_byte_count] = inserted_bytes
    path = write_arpa_file(tmp_path, bytes(content))
    try:
        assert np.isfinite(score_queries(read_arpa(path))).all()
    except UserError as error:
        assert "lm.arpa" in str(error)


def test_gzip_file_is_read_unless_truncated(tmp_path):
    uncompressed_path = write_arpa_file(tmp_path, VALID_ARPA)
    compressed_content = gzip.compress(VALID_ARPA.encode())
    gzip_path = tmp_path / "lm.arpa.gz"
    gzip_path.write_bytes(compressed_content)
    assert score_queries(read_arpa(gzip_path)) == score_queries(read_arpa(uncompressed_path))
    gzip_path.write_bytes(compressed_content[:-20])
    with pytest.raises(UserError, match="not a complete gzip file"):
        read_arpa(gzip_path)


def test_compiled_lm_is_cached_until_file_changes(tmp_path, monkeypatch):
    compiled_paths = []

    def record_and_read_arpa(path, allocator):
        compiled_paths.append(path)
        return read_arpa(path, allocator)

    monkeypatch.setattr(cache, "read_arpa", record_and_read_arpa)
    path = write_arpa_file(tmp_path, VALID_ARPA)
    original_model = cache.load_ngram(path)
    cached_model = cache.load_ngram(path)
    assert len(compiled_paths) == 1
    assert score_queries(original_model) == score_queries(cached_model) == score_queries(read_arpa(path))
    write_arpa_file(tmp_path, VALID_ARPA.replace("-0.75", "-0.8"))
    modified_model = cache.load_ngram(path)
    assert score_queries(modified_model) != score_queries(original_model)
    assert modified_model.source_hash != original_model.source_hash


@given(st.integers(0, 1000), st.sampled_from([1e-9, 1e-6, 1e-5]))
def test_memory_mapped_compilation_equals_in_memory_compilation(tmp_path, seed, memory_gb):
    """The 3-grams are shuffled, and most of their contexts are missing."""
    rng = np.random.default_rng(seed)
    sections = []
    for order, ngram_count in (1, 6), (2, 12), (3, 60):
        ngrams = rng.permutation(list(itertools.product("abcdef", repeat=order)))[:ngram_count]
        lines = [f"{-rng.random():.3f} {' '.join(ngram)} {-rng.random():.3f}\n" for ngram in ngrams]
        sections.append(f"\\{order}-grams:\n{''.join(lines)}")
    path = write_arpa_file(tmp_path, f"\\data\\\nngram 1=6\nngram 2=12\nngram 3=60\n{''.join(sections)}\\end\\\n")
    with open_bounded_allocator(tmp_path, memory_gb) as allocator:
        actual_model = read_arpa(path, allocator)
    expected_model = read_arpa(path)
    for actual_array, expected_array in zip(actual_model.automaton, expected_model.automaton, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array)
