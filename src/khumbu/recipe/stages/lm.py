"""Stage 4: building the language models and decoding graphs."""

import logging
import shutil
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path

from khumbu.base import optional
from khumbu.base.files import link_or_copy, open_atomic, read_numbered_lines, remove_path, write_text
from khumbu.base.hashing import compute_file_hash, compute_path_fingerprint, compute_value_hash
from khumbu.lm.arpa_writer import write_arpa
from khumbu.lm.cache import compile_arpa
from khumbu.lm.held_out import HeldOutText
from khumbu.lm.kneser_ney import estimate_kneser_ney
from khumbu.lm.ngram import NgramModel
from khumbu.lm.perplexity import compute_perplexity
from khumbu.lm.sampling import sample_sentences
from khumbu.lm.storage import ArrayAllocator, open_bounded_allocator
from khumbu.lm.transforms import interpolate_ngrams
from khumbu.lm.vocabulary import get_encodable_words
from khumbu.recipe.experiment import Experiment
from khumbu.recipe.stage_inputs import get_lm_resource_names
from khumbu.recipe.stage_table import LM, TOKENS
from khumbu.text.scoring_normalizers import make_case_converter
from khumbu.text.target_normalizers import TARGET_NORMALIZERS
from khumbu.text.tokenizer_loader import load_tokenizer

log = logging.getLogger(__name__)

_LODR_ORDER = 2
_WORD_CACHE_SIZE = 200_000


class _LmBuilder:
    """Writes each LM resource as `NAME.lm` in the partial directory of stage 4."""

    def __init__(self, experiment: Experiment, allocator: ArrayAllocator) -> None:
        self.experiment = experiment
        self.allocator = allocator
        self.config = experiment.config
        self.lm_config = experiment.config.lm
        self.output_directory = experiment.get_partial_directory(LM)
        self.tokenizer = load_tokenizer(experiment.get_output_directory(TOKENS))
        self.dev_sentences = list(self.read_transcripts("dev"))

    def read_transcripts(self, split_name: str) -> Iterator[str]:
        """Iterate over the split's transcripts, normalized for language modelling."""
        return (self.tokenizer.normalize_for_lm(cut.text) for cut in self.experiment.load_cuts(split_name))

    def _adapt_word(self, word: str) -> str:
        """Return `word` in the tokenizer's case, and without punctuation if the tokenizer cannot encode that."""
        encodable_form = self.tokenizer.find_encodable_form(word, "none")
        return self.tokenizer.match_case(word) if encodable_form is None else encodable_form

    @cached_property
    def _external_text_path(self) -> Path:
        """A file with `lm.text` normalized like the transcripts, without the lines that contain dev or test text."""
        experiment = self.experiment
        evaluation_cuts = chain.from_iterable(map(experiment.load_cuts, experiment.evaluation_splits))
        training_texts = (cut.text for cut in experiment.load_cuts("train"))
        held_out_text = HeldOutText(((cut.id, cut.text) for cut in evaluation_cuts), training_texts)
        normalize_text = TARGET_NORMALIZERS[self.config.corpus.normalize]
        adapt_word = lru_cache(_WORD_CACHE_SIZE)(self._adapt_word)
        output_path = self.output_directory / "scratch/text.txt"
        with open_atomic(output_path) as output_file:
            for path in self.lm_config.text:
                line_count = 0
                removed_count = 0
                for _, line in read_numbered_lines(path):
                    line_count += 1
                    if line in held_out_text:
                        removed_count += 1
                    else:
                        sentence = " ".join(map(adapt_word, normalize_text(line).split()))
                        output_file.write(self.tokenizer.normalize_for_lm(sentence) + "\n")
                log.info("%s: removed %d of %d lines that contain dev or test text.", path, removed_count, line_count)
        return output_path

    def read_training_sentences(self) -> Iterator[str]:
        """Yield the non-empty training transcripts, then the sentences of `lm.text`."""
        yield from filter(None, self.read_transcripts("train"))
        if self.lm_config.text:
            yield from (line for _, line in read_numbered_lines(self._external_text_path))

    def estimate_ngram_lm(
        self, name: str, sentences: Iterator[str], order: int, prune_thresholds: tuple[int, ...] = ()
    ) -> NgramModel:
        """Estimate a Kneser-Ney LM, write it as `NAME.arpa`, and return it compiled."""
        arpa_path = self.output_directory / f"{name}.arpa"
        estimate_kneser_ney(sentences, arpa_path, order, prune_thresholds, self.lm_config.memory_gb)
        return compile_arpa(arpa_path, self.allocator)

    def build_word_ngram(self, name: str, order: int, external_arpa_path: Path | None) -> None:
        """Estimate a word LM or compile `external_arpa_path`. With `lm.arpa_weight` below 1, interpolate the two."""
        lm_config = self.lm_config
        if external_arpa_path is None:
            model = self.estimate_ngram_lm(name, self.read_training_sentences(), order, lm_config.prune)
        else:
            model = compile_arpa(external_arpa_path, self.allocator)
            if lm_config.arpa_weight < 1:
                sentences = map(make_case_converter(model.words), self.read_training_sentences())
                estimated_model = self.estimate_ngram_lm(name, sentences, order, lm_config.prune)
                arpa_path = self.output_directory / f"{name}.arpa"
                write_arpa(arpa_path, interpolate_ngrams(model, estimated_model, lm_config.arpa_weight))
                model = compile_arpa(arpa_path, self.allocator)
        # Called for its validation of the LM's vocabulary against the tokenizer and the transcripts.
        lm_label = str(external_arpa_path or "The estimated LM")
        get_encodable_words(model, self.tokenizer, lm_label, self.read_transcripts("train"))
        dev_result = compute_perplexity(model, self.dev_sentences)
        log.info(
            "%s LM: %d n-grams of order %d; on dev, perplexity %.1f and %.1f%% out-of-vocabulary words",
            name,
            model.ngram_count,
            model.order,
            dev_result.perplexity,
            100 * dev_result.oov / dev_result.words,
        )
        model.save(self.output_directory / f"{name}.lm")

    def build_word_lm(self) -> None:
        """Build the word LM for shallow fusion."""
        self.build_word_ngram("word", self.lm_config.order, self.lm_config.arpa)

    def build_rescoring_lm(self) -> None:
        """Build the word LM for rescoring, as a copy of `word.lm` if the two would be equal."""
        lm_config = self.lm_config
        uses_only_external_lm = lm_config.arpa is not None and lm_config.arpa_weight == 1
        if lm_config.rescore_arpa is None and (uses_only_external_lm or lm_config.rescore_order == lm_config.order):
            word_lm_directory = self.output_directory / "word.lm"
            shutil.copytree(word_lm_directory, self.output_directory / "rescore.lm", copy_function=link_or_copy)
        else:
            self.build_word_ngram("rescore", lm_config.rescore_order, lm_config.rescore_arpa or lm_config.arpa)

    def build_token_lm(self) -> None:
        """Build the token-level n-gram LM."""
        sentences = map(self.tokenizer.to_symbol_text, self.read_training_sentences())
        model = self.estimate_ngram_lm("token", sentences, self.lm_config.token_order, self.lm_config.prune)
        model.save(self.output_directory / "token.lm")

    def build_lodr_lm(self) -> None:
        """Build the LODR bigram. It approximates the transducer's internal LM, so it uses only training transcripts."""
        sentences = map(self.tokenizer.to_symbol_text, self.read_transcripts("train"))
        model = self.estimate_ngram_lm("lodr", sentences, _LODR_ORDER)
        model.save(self.output_directory / "lodr.lm")

    def build_neural_lm(self) -> None:
        """Train a recurrent LM, or store the name of the pretrained LM that `lm.neural` specifies."""
        from khumbu.base.devices import select_device
        from khumbu.inference.decoding.resources import PRETRAINED_LM_FILE_NAME
        from khumbu.lm.causal import CausalLm
        from khumbu.lm.recurrent import train_recurrent_lm

        lm_config = self.lm_config
        lm_directory = self.output_directory / "neural.lm"
        device = select_device(self.config.train.device)
        if lm_config.neural != "train":
            CausalLm(lm_config.neural, device)  # An LM that cannot be loaded fails here rather than after training.
            write_text(lm_directory / PRETRAINED_LM_FILE_NAME, lm_config.neural)
            fingerprint = compute_path_fingerprint(Path(lm_config.neural))
            write_text(lm_directory / "digest.txt", compute_value_hash([lm_config.neural, fingerprint]))
            return
        tokenizer = self.tokenizer
        train_tokens = sample_sentences(self.read_training_sentences(), tokenizer.encode, lm_config.neural_max_tokens)
        dev_tokens = [tokenizer.encode(sentence) for sentence in self.dev_sentences]
        dev_perplexity = train_recurrent_lm(
            lm_directory,
            train_tokens,
            dev_tokens,
            len(tokenizer),
            lm_config.neural_dim,
            lm_config.neural_epochs,
            device,
        )
        log.info("neural LM: on dev, perplexity %.1f per token", dev_perplexity)

    def build_decoding_graph(self, name: str, ctc_topology: str | None) -> None:
        """Compile `word.lm` into a k2 graph: HLG with a `ctc_topology`, or LG without one."""
        optional.require_package("k2", f"Building {name.upper()}")
        from khumbu.fsa.graphs import build_decoding_graph

        model = NgramModel.load(self.output_directory / "word.lm")
        words = get_encodable_words(model, self.tokenizer, "The word LM")
        graph_path = self.output_directory / f"{name}.lm"
        build_decoding_graph(graph_path, model, words, self.tokenizer, self.lm_config.graph_max_ngrams, ctc_topology)


def _build_lms(experiment: Experiment, allocator: ArrayAllocator) -> None:
    builder = _LmBuilder(experiment, allocator)
    required_names = get_lm_resource_names(experiment.config)
    build_functions: dict[str, Callable[[], None]] = {
        "word": builder.build_word_lm,
        "rescore": builder.build_rescoring_lm,
        "token": builder.build_token_lm,
        "lodr": builder.build_lodr_lm,
        "neural": builder.build_neural_lm,
        "hlg": lambda: builder.build_decoding_graph("hlg", experiment.config.loss.ctc_topology),
        "lg": lambda: builder.build_decoding_graph("lg", None),
    }
    for name, build_resource in build_functions.items():
        if name in required_names:
            build_resource()


def make_lms(experiment: Experiment) -> None:
    """Build every resource in `get_lm_resource_names`, after removing the output of an interrupted run."""
    output_directory = experiment.get_partial_directory(LM)
    for stale_path in output_directory.iterdir():
        remove_path(stale_path)
    with open_bounded_allocator(output_directory, experiment.config.lm.memory_gb) as allocator:
        _build_lms(experiment, allocator)
    metadata_paths = sorted([*output_directory.glob("*.lm/ngram.json"), *output_directory.glob("*.lm/digest.txt")])
    file_hashes = [compute_file_hash(path) for path in metadata_paths]
    experiment.write_output_hashes(LM, {"the LMs": compute_value_hash(file_hashes)})
