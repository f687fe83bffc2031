# Mini LibriSpeech from scratch, with jointly trained CTC, transducer and attention heads. It has not been run.
base: mini.yaml
name: mini-attention
model:
  heads: [ctc, rnnt, attention]
