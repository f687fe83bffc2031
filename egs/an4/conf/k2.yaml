# plain.yaml with k2 losses and kaldifeat features, and with the k2 decoding methods added.
base: plain.yaml
name: k2
features:
  extractor: kaldifeat
loss:
  engine: k2
decode:
  methods: [ctc-greedy, ctc-hlg, ctc-hlg-nbest, ctc-hlg-lattice, rnnt-greedy, rnnt-fast-beam, rnnt-fast-beam-lg]
