# CTC over the phones of AN4's lexicon, where a word may have several pronunciations. Requires k2.
# Decodes with an HLG graph built from a bigram LM, then rescores the lattices with a 4-gram LM.
base: plain.yaml
name: phones
tokens:
  unit: phone
  lexicon: "{corpus}/etc/an4.dic"
lm:
  order: 2
model:
  heads: [ctc]
decode:
  methods: [ctc-hlg, ctc-hlg-nbest, ctc-hlg-lattice]
train:
  epochs: 50
