"""Runs any decoding method on encoded utterances: a first-pass search, then optional rescoring."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from khumbu.base import optional
from khumbu.config.methods import DecodingMethod
from khumbu.config.recipe import DecodeConfig
from khumbu.inference.decoding.rescoring import FirstPassResult, NbestLists, Rescorer
from khumbu.inference.decoding.resources import DecodingResources
from khumbu.inference.decoding.weights import DecodingWeights
from khumbu.models.directory import LoadedModel
from khumbu.search.attention import AttentionSearch, AttentionSearchOptions, compute_attention_scores
from khumbu.search.beam import BeamSearchOptions
from khumbu.search.ctc import CtcBeamSearch
from khumbu.search.fusion import (
    apply_lm_weight,
    build_token_scorer,
    build_word_scorer,
    combine_scorers,
    get_null_word_scorer,
)
from khumbu.search.greedy import make_greedy_search
from khumbu.search.hmm import HmmBeamSearch
from khumbu.search.hotwords import build_hotword_scorer, get_encodable_phrases
from khumbu.search.hypothesis import BatchSearch
from khumbu.search.lattice import Lattice
from khumbu.search.lattice_paths import find_nbest_paths
from khumbu.search.lexicon import LexiconScorer, LexiconScorerBuilder
from khumbu.search.scorers import FusionScorers, TokenScorer, WordScorer
from khumbu.search.transducer import TransducerBeamSearch
from khumbu.text.lexicon import PhoneTokenizer
from khumbu.text.tokenizer import DecoderPrompt
from khumbu.text.whisper import WhisperTokenizer

if TYPE_CHECKING:
    from khumbu.fsa.decoding import DecodingGraph

_MAX_LEXICON_HYPOTHESES = 1 << 14
"""Limits the batch size times the beam size of a lexicon search, which needs about 1.5 kB for each hypothesis."""


class Decoder:
    """Creates and runs the searches of one model. Caches the LM scorers and decoding graphs that they use."""

    def __init__(
        self,
        loaded_model: LoadedModel,
        resources: DecodingResources,
        config: DecodeConfig,
        hotwords: Iterable[str] = (),
        prompt: DecoderPrompt | None = None,
    ) -> None:
        self.model = loaded_model.model
        self.tokenizer = loaded_model.tokenizer
        self.outputs_phones = isinstance(self.tokenizer, PhoneTokenizer)
        self.resources = resources
        self.config = config
        self._prompt = prompt or DecoderPrompt()
        self.tokenizer.validate_prompt(self._prompt)
        if isinstance(self.tokenizer, WhisperTokenizer):
            # Whisper is biased through its prompt, where the hotwords appear as preceding text, and not by a scorer.
            context = " ".join([self._prompt.context, ", ".join(hotwords)]).strip()
            self._prompt = replace(self._prompt, context=context)
            hotwords = ()
        self._hotword_phrases = get_encodable_phrases(hotwords, self.tokenizer, loaded_model.text_normalization)
        self._hotword_scorer: TokenScorer | None = None
        if self._hotword_phrases:
            self._hotword_scorer = build_hotword_scorer(self._hotword_phrases, self.tokenizer, config.hotword_bonus)
        self._word_scorer: WordScorer | None = None
        self._token_scorers: dict[str, TokenScorer] = {}
        self._lexicon_scorer_builders: dict[bool, LexiconScorerBuilder] = {}
        self._graphs: dict[str, DecodingGraph] = {}

    def _get_word_scorer(self) -> WordScorer:
        """Return the cached, unweighted scorer of the word n-gram."""
        if self._word_scorer is None:
            hotwords = " ".join(self._hotword_phrases).split()
            ngram = self.resources.get_ngram("word")
            word_ids = self.resources.get_word_ids("word")
            self._word_scorer = build_word_scorer(ngram, self.tokenizer, word_ids, hotwords)
        return self._word_scorer

    def _get_token_scorer(self, lm_name: str) -> TokenScorer:
        """Return the cached, unweighted scorer of the token n-gram `lm_name`."""
        if lm_name not in self._token_scorers:
            ngram = self.resources.get_ngram(lm_name)
            lm_path = self.resources.get_path(lm_name)
            self._token_scorers[lm_name] = build_token_scorer(ngram, self.tokenizer, str(lm_path))
        return self._token_scorers[lm_name]

    def build_scorers(self, method: DecodingMethod, weights: DecodingWeights) -> FusionScorers:
        """Return the weighted shallow fusion scorers of `method`: hotwords, word n-gram, token n-gram and LODR."""
        word_scorer = get_null_word_scorer(self.tokenizer)
        if "lm" in method.modifiers:
            word_scorer = self._get_word_scorer()._replace(
                weight=weights["lm_weight"], unknown_penalty=weights["unknown_penalty"]
            )
        word_scorer = word_scorer._replace(word_bonus=weights.get("word_bonus", 0.0))

        token_scorers = []
        if self._hotword_scorer is not None:
            token_scorers.append(self._hotword_scorer)
        token_lm_weights = {"token": weights.get("token_lm_weight", 0), "lodr": -weights.get("lodr_weight", 0)}
        for lm_name, lm_weight in token_lm_weights.items():
            if lm_name in method.required_resources:
                token_scorers.append(apply_lm_weight(self._get_token_scorer(lm_name), lm_weight))
        return combine_scorers(self.tokenizer, word_scorer, token_scorers)

    def _build_lexicon_scorer(self, method: DecodingMethod, weights: DecodingWeights) -> LexiconScorer:
        """Return the weighted scorer of a phone model's beam search: the lexicon, the word n-gram and hotwords."""
        assert isinstance(self.tokenizer, PhoneTokenizer)
        lm_weight = weights["lm_weight"] if "lm" in method.modifiers else 1
        # At weight 0, the LM's states would only prevent recombination.
        has_lm = "lm" in method.modifiers and lm_weight != 0
        if has_lm not in self._lexicon_scorer_builders:
            ngram = self.resources.get_ngram("word") if has_lm else None
            word_ids = self.resources.get_word_ids("word") if has_lm else None
            self._lexicon_scorer_builders[has_lm] = LexiconScorerBuilder(
                self.tokenizer, ngram, word_ids, self._hotword_scorer, self._hotword_phrases
            )
        return self._lexicon_scorer_builders[has_lm].build_scorer(lm_weight, weights.get("word_bonus", 0))

    def create_search(self, method: DecodingMethod, weights: DecodingWeights, utterance_count: int) -> BatchSearch:
        """Create the greedy or beam search of `method` for a batch of `utterance_count` utterances."""
        if self.outputs_phones:
            method.validate_for_phones()
        if method.head == "attention":
            is_beam_search = method.search == "beam"
            attention_options = AttentionSearchOptions(
                beam_size=self.config.beam if is_beam_search else 1,
                ctc_weight=weights.get("ctc_weight", 0),
                length_power=weights.get("length_power", 1),
                prompt=self._prompt,
            )
            attention_scorers = self.build_scorers(method, weights) if is_beam_search else None
            return AttentionSearch(self.model, self.tokenizer, utterance_count, attention_options, attention_scorers)
        if method.search == "greedy":
            return make_greedy_search(self.model, method.head, self.tokenizer, utterance_count)
        scorers: FusionScorers | LexiconScorer
        if self.outputs_phones:
            options = BeamSearchOptions.for_lexicon(self.config.beam, weights.get("blank_penalty", 0))
            scorers = self._build_lexicon_scorer(method, weights)
        else:
            options = BeamSearchOptions(self.config.beam, weights["blank_penalty"])
            scorers = self.build_scorers(method, weights)
        if method.head == "hmm":
            assert self.model.hmm is not None
            assert isinstance(self.tokenizer, PhoneTokenizer)
            assert isinstance(scorers, LexiconScorer)
            unit_table = self.model.hmm.unit_table.cpu().numpy()
            log_prior = self.model.hmm.log_prior.detach().cpu().numpy()
            return HmmBeamSearch(
                unit_table, log_prior, weights["prior_weight"], self.tokenizer, utterance_count, options, scorers
            )
        if method.head == "ctc":
            return CtcBeamSearch(self.tokenizer, utterance_count, options, scorers)
        assert self.model.transducer is not None
        return TransducerBeamSearch(self.model.transducer, self.tokenizer, utterance_count, options, scorers)

    def _get_decoding_graph(self, method: DecodingMethod) -> "DecodingGraph":
        """Return the cached k2 graph of `method`: HLG, LG, or the trivial graph if it uses no LM."""
        optional.require_package("k2", f"The method {method}", self.model.device.type)
        from khumbu.fsa.decoding import DecodingGraph

        graph_name = "".join(method.first_pass_method.required_resources)
        if graph_name not in self._graphs:
            graph_directory = self.resources.get_path(graph_name) if graph_name else None
            self._graphs[graph_name] = DecodingGraph(graph_directory, self.tokenizer, self.model.device, self.config)
        return self._graphs[graph_name]

    def _generate_lattices(
        self, method: DecodingMethod, weights: DecodingWeights, search_inputs: Sequence[Tensor]
    ) -> list[Lattice]:
        graph = self._get_decoding_graph(method)
        if method.head == "ctc":
            return graph.generate_ctc_lattices(search_inputs, weights["lm_weight"], weights["blank_penalty"])
        transducer = self.model.transducer
        assert transducer is not None

        def compute_joiner_log_probs(encoder_frames: Tensor, contexts: Tensor) -> Tensor:
            # k2 fills the initial context with blanks, whereas in training it is one blank preceded by padding (-1).
            next_tokens = torch.cat([contexts[:, 1:], torch.ones_like(contexts[:, :1])], 1)
            padded_contexts = contexts.masked_fill(next_tokens == 0, -1)
            predictor_out = transducer.from_predictor(transducer.run_predictor(padded_contexts))
            log_probs = transducer.run_joiner(encoder_frames, predictor_out).log_softmax(-1)
            log_probs[:, 0] -= weights["blank_penalty"]
            return log_probs

        return graph.generate_transducer_lattices(
            search_inputs, compute_joiner_log_probs, transducer.context_size, weights.get("lm_weight", 0)
        )

    @torch.no_grad()
    def run_first_pass(
        self, method: DecodingMethod, weights: DecodingWeights, search_inputs: Sequence[Tensor], max_hypotheses: int = 0
    ) -> FirstPassResult:
        """Run the search of `method`, and return up to `max_hypotheses` hypotheses per utterance.

        `search_inputs` contains each utterance's `(frames, dim)` `Model.compute_search_input` for `method.head`. If
        `max_hypotheses` is 0, the limit is `config.paths` for a k2 method and `config.beam` for any other.
        """
        if method.needs_k2:
            lattices = self._generate_lattices(method, weights, search_inputs)
            output_symbols = self._get_decoding_graph(method).output_strings
            path_count = max_hypotheses or self.config.paths
            nbest_lists = [find_nbest_paths(lattice, output_symbols, path_count) for lattice in lattices]
            return FirstPassResult(nbest_lists, lattices, output_symbols)
        batch_size = len(search_inputs)
        if self.outputs_phones:
            batch_size = _MAX_LEXICON_HYPOTHESES // BeamSearchOptions.for_lexicon(self.config.beam).beam_size
        batch_size = max(1, batch_size)
        nbest_lists = []
        for start in range(0, len(search_inputs), batch_size):
            batch = search_inputs[start : start + batch_size]
            search = self.create_search(method, weights, len(batch))
            search.advance(batch)
            nbest_lists += search.get_hypotheses(max_hypotheses or self.config.beam)
        return FirstPassResult(nbest_lists)

    def run_second_pass(
        self,
        method: DecodingMethod,
        weights: DecodingWeights,
        first_pass_result: FirstPassResult,
        encoder_out: Sequence[Tensor] = (),
    ) -> NbestLists:
        """Return the n-best lists after the rescoring of `method`, or those of the first pass if it has no rescoring.

        `encoder_out` contains each utterance's `(frames, dim)` encoder output, which only attention rescoring needs.
        """
        if "attention" in method.modifiers and "attention" not in first_pass_result.text_scores:
            assert self.model.attention is not None
            first_pass_result.text_scores["attention"] = compute_attention_scores(
                self.model.attention, self.tokenizer, encoder_out, first_pass_result.nbest_lists
            )
        if method == method.first_pass_method:
            return first_pass_result.nbest_lists
        rescorer = Rescorer(first_pass_result, self.resources, weights, self.model.device)
        return rescorer.rescore(method, self.config.paths)
