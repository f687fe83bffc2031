# A hybrid HMM on mini LibriSpeech. Like Kaldi's recipe, it downloads LibriSpeech's lexicon, pruned trigram and 4-gram.
base: mini.yaml
name: mini-hybrid
corpus:
  extras: [lexicon, ngrams]
tokens:
  unit: phone
  lexicon: "{work}/download/lm/librispeech-lexicon.txt"
lm:
  arpa: "{work}/download/lm/3-gram.pruned.1e-7.arpa.gz"
  rescore_arpa: "{work}/download/lm/4-gram.arpa.gz"
model:
  heads: [hmm]
