"""Builds the decoding graphs L, G, LG and HLG (Mohri, Pereira and Riley, 2002)."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import k2
import numpy as np

from khumbu.base.arrays import Array
from khumbu.base.files import write_text
from khumbu.base.hashing import compute_file_hash
from khumbu.fsa.arcs import FINAL_LABEL, make_fsa, save_fsa
from khumbu.lm.ngram import EOS_ID, NgramModel
from khumbu.lm.transforms import prune_ngram
from khumbu.text.tokenizer import Tokenizer, write_symbol_table

log = logging.getLogger(__name__)


def build_lexicon_fsa(pronunciations: Sequence[Sequence[Sequence[int]]], vocabulary_size: int) -> k2.Fsa:
    """Build the lexicon transducer L, which maps each token sequence in `pronunciations[i]` to word label i + 1.

    Input labels from `vocabulary_size` upwards are disambiguation symbols, which make LG determinizable. The first,
    #0, passes G's back-off symbol through. The others end each pronunciation that equals or is a prefix of another.
    """
    entries = [
        (word_label, tuple(phones))
        for word_label, alternatives in enumerate(pronunciations, 1)
        for phones in alternatives
    ]
    homophone_counts = Counter(phones for _, phones in entries)
    proper_prefixes = {phones[:length] for phones in homophone_counts for length in range(1, len(phones))}
    disambiguation_counts: Counter[tuple[int, ...]] = Counter()
    backoff_label = len(pronunciations) + 1
    arcs = [(0, 0, vocabulary_size, backoff_label)]
    state_count = 1
    for word_label, phones in entries:
        if homophone_counts[phones] > 1 or phones in proper_prefixes:
            disambiguation_counts[phones] += 1
            phones += (vocabulary_size + disambiguation_counts[phones],)
        new_state_count = len(phones) - 1
        path = [0, *range(state_count, state_count + new_state_count), 0]
        path_outputs = [word_label] + [0] * new_state_count
        arcs += zip(path, path[1:], phones, path_outputs, strict=False)
        state_count += new_state_count
    arcs.append((0, state_count, FINAL_LABEL, FINAL_LABEL))
    source_states, target_states, labels, output_labels = zip(*arcs, strict=True)
    return k2.arc_sort(make_fsa(source_states, target_states, labels, output_labels=output_labels))


def _resolve_childless_nodes(model: NgramModel, history_nodes: Array) -> tuple[Array, Array]:
    """Return each LM node's longest suffix in `history_nodes`, and the log10 back-off weight of reaching that suffix.

    Both arrays are `(nodes,)`. A node in `history_nodes` resolves to itself, with weight 0.
    """
    automaton = model.automaton
    resolved_nodes = np.arange(len(automaton.label))
    backoff_sums = np.zeros(len(automaton.label))
    backoff_sums[: len(automaton.backoff)] = automaton.backoff
    backoff_sums[history_nodes] = 0
    for start, end in pairwise(model.level_offsets):
        childless_nodes = np.setdiff1d(np.arange(start, end), history_nodes, assume_unique=True)
        resolved_nodes[childless_nodes] = resolved_nodes[automaton.suffix[childless_nodes]]
        backoff_sums[childless_nodes] += backoff_sums[automaton.suffix[childless_nodes]]
    return resolved_nodes, backoff_sums


def build_grammar_fsa(model: NgramModel, word_ids: Sequence[int]) -> k2.Fsa:
    """Build the grammar G from `model`, restricted to the LM words `word_ids`, with natural-log scores.

    `word_ids[i]` gets label i + 1. Back-off arcs have the input label `len(word_ids) + 1`.
    """
    automaton = model.automaton
    # Only histories with a continuation become states. Epsilon removal would copy arcs into any other history.
    history_nodes = np.flatnonzero(np.diff(automaton.first_child) > 0)
    resolved_nodes, backoff_sums = _resolve_childless_nodes(model, history_nodes)
    final_state = len(history_nodes)
    node_to_state = np.zeros(len(automaton.backoff), np.int64)
    non_start_nodes = history_nodes[history_nodes != resolved_nodes[model.start_state]]
    node_to_state[non_start_nodes] = np.arange(1, final_state)

    word_id_to_label = np.zeros(len(model.unigram_log_probs), np.int64)
    word_id_to_label[list(word_ids)] = np.arange(1, len(word_ids) + 1)
    word_id_to_label[EOS_ID] = FINAL_LABEL
    ngram_nodes = 1 + np.flatnonzero(word_id_to_label[automaton.label[1:]])
    ngram_labels = word_id_to_label[automaton.label[ngram_nodes]]
    is_final_arc = ngram_labels == FINAL_LABEL
    backoff_nodes = history_nodes[1:]  # The root has no back-off arc.
    suffix_nodes = automaton.suffix[backoff_nodes]

    # Each array lists the n-gram arcs, and then the back-off arcs.
    source_states = node_to_state[np.concatenate([automaton.compute_parents()[ngram_nodes], backoff_nodes])]
    target_states = np.concatenate(
        [
            np.where(is_final_arc, final_state, node_to_state[resolved_nodes[ngram_nodes]]),
            node_to_state[resolved_nodes[suffix_nodes]],
        ]
    )
    labels = np.concatenate([ngram_labels, np.full(len(backoff_nodes), len(word_ids) + 1)])
    scores = np.concatenate(
        [
            automaton.weight[ngram_nodes] + backoff_sums[ngram_nodes] * ~is_final_arc,
            automaton.backoff[backoff_nodes] + backoff_sums[suffix_nodes],
        ]
    )
    scores *= math.log(10)
    output_labels = np.concatenate([ngram_labels, np.zeros(len(backoff_nodes))])
    grammar = make_fsa(source_states, target_states, labels, scores, output_labels)
    del source_states, target_states, labels, scores, output_labels  # Free them before arc_sort copies the FSA.
    return k2.arc_sort(grammar)


def _compose_lg(lexicon: k2.Fsa, grammar: k2.Fsa, vocabulary_size: int) -> k2.Fsa:
    """Compose L with G, determinize the result, and remove its disambiguation symbols and epsilons."""
    graph = k2.connect(k2.compose(lexicon, grammar))
    graph = k2.determinize(graph)
    graph = k2.connect(graph)
    graph.labels = graph.labels.masked_fill(graph.labels >= vocabulary_size, 0)
    graph = k2.connect(k2.remove_epsilon(graph))
    graph.aux_labels = graph.aux_labels.remove_values_eq(0)
    return k2.arc_sort(graph)


def build_decoding_graph(
    output_directory: Path,
    model: NgramModel,
    word_to_id: Mapping[str, int],
    tokenizer: Tokenizer,
    max_ngrams: int,
    ctc_topology: str | None,
) -> None:
    """Write L, G and the decoding graph to `output_directory`. The graph is HLG, or LG if `ctc_topology` is None.

    `word_to_id` maps the graph's words to their ids in `model`, which is first pruned to at most `max_ngrams` n-grams.
    """
    if model.ngram_count > max_ngrams:
        pruned_model = prune_ngram(model, max_ngrams)
        log.info(
            "Pruned the LM from %d to %d n-grams for the graph (lm.graph_max_ngrams).",
            model.ngram_count,
            pruned_model.ngram_count,
        )
        model = pruned_model
    vocabulary_size = len(tokenizer)
    lexicon = build_lexicon_fsa([tokenizer.encode_word_alternatives(word)[0] for word in word_to_id], vocabulary_size)
    grammar = build_grammar_fsa(model, list(word_to_id.values()))
    graph = _compose_lg(lexicon, grammar, vocabulary_size)
    if ctc_topology:
        topology = k2.ctc_topo(vocabulary_size - 1, modified=ctc_topology == "modified")
        graph = k2.connect(k2.compose(topology, graph, inner_labels="tokens"))
        graph = k2.arc_sort(graph)
    log.info("%s has %d states and %d arcs.", "HLG" if ctc_topology else "LG", graph.shape[0], graph.num_arcs)
    output_directory.mkdir(exist_ok=True)
    save_fsa(output_directory / "L.npz", lexicon)
    save_fsa(output_directory / "G.npz", grammar)
    save_fsa(output_directory / "graph.npz", graph)
    write_symbol_table(output_directory / "words.txt", ["<eps>", *word_to_id])
    write_text(output_directory / "digest.txt", compute_file_hash(output_directory / "graph.npz"))
