"""Grapheme-to-phoneme (G2P) conversion, learned from a lexicon, for the words that it lacks.

The model is a joint-sequence n-gram (Bisani and Ney 2008), and is decoded by beam search.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from khumbu.text.graphone_alignment import GraphoneCorpus, LexiconEntry, Phones, align_lexicon
from khumbu.text.graphone_ngram import GraphoneNgram

_NGRAM_ORDER = 8
_BEAM_SIZE = 16


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")


class _GraphoneDecoder:
    def __init__(self, corpus: GraphoneCorpus) -> None:
        self._graphones = corpus.graphones
        self._ngram = GraphoneNgram(corpus, _NGRAM_ORDER)
        ids_by_letter = defaultdict(list)
        for graphone_id, graphone in enumerate(corpus.graphones):
            ids_by_letter[graphone.letter].append(graphone_id)
        self._ids_by_letter = {letter: np.array(ids) for letter, ids in ids_by_letter.items()}

    def decode_word(self, word: str) -> Phones:
        """Return the best non-empty pronunciation of `word`, or an empty tuple if there is none."""
        states = self._ngram.initial_state[None]
        scores = np.zeros(1)
        hypotheses: list[Phones] = [()]
        for letter in word:
            graphone_ids = self._ids_by_letter.get(letter)
            if graphone_ids is None:
                if _is_punctuation(letter):
                    continue
                return ()
            graphone_scores, next_states = self._ngram.score_tokens(states, graphone_ids)
            candidate_scores = scores[:, None] + graphone_scores
            best_indices = np.argsort(-candidate_scores, axis=None, kind="stable")[:_BEAM_SIZE]
            parent_indices, candidate_indices = np.divmod(best_indices, len(graphone_ids))
            scores = candidate_scores[parent_indices, candidate_indices]
            states = next_states[parent_indices, candidate_indices]
            hypotheses = [
                hypotheses[parent_index] + self._graphones[graphone_id].phones
                for parent_index, graphone_id in zip(parent_indices, graphone_ids[candidate_indices], strict=True)
            ]
        end_scores, _ = self._ngram.score_tokens(states, np.array([self._ngram.boundary_id]))
        ranking = np.argsort(-(scores + end_scores[:, 0]), kind="stable")
        return next((hypotheses[index] for index in ranking if hypotheses[index]), ())


def predict_pronunciations(entries: Sequence[LexiconEntry], words: Iterable[str]) -> dict[str, Phones]:
    """Return a non-empty pronunciation for each of `words`, learned from the lexicon `entries`.

    A word is omitted if it has a digit, which is not read by its letters, if it has a character that the lexicon lacks,
    or if all its letters are always silent. Punctuation that the lexicon lacks is ignored. The result is independent of
    the order of `entries`.
    """
    words = [word for word in words if not any(map(str.isdigit, word))]
    entries = sorted({(word, phones) for word, phones in entries if word and phones})
    if not entries or not words:
        return {}
    decoder = _GraphoneDecoder(align_lexicon(entries))
    pronunciations = {word: decoder.decode_word(word) for word in words}
    return {word: phones for word, phones in pronunciations.items() if phones}
