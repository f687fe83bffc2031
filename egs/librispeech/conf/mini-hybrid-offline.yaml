# A hybrid HMM on mini LibriSpeech, with your own pronunciation lexicon and LM text. Put them in the work directory
# under these names, or set their paths.
base: mini.yaml
name: mini-hybrid-offline
tokens:
  unit: phone
  lexicon: "{work}/lexicon.txt"
lm:
  text: ["{work}/lm-text.txt"]
  prune: [0, 0, 1]
model:
  heads: [hmm]
