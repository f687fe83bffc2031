# Mini LibriSpeech on the self-supervised wav2vec 2.0 checkpoint, because the 960h checkpoint was already fine-tuned
# on these transcripts. This config has not been run.
base: mini.yaml
name: mini-wav2vec2
train:
  init: facebook/wav2vec2-base
tokens:
  size: 48
