# Mini LibriSpeech on Whisper's encoder. On a CPU, that encoder is frozen and a light encoder is trained on its output.
base: mini.yaml
name: mini-whisper
train:
  init: openai/whisper-small
model:
  heads: [ctc, rnnt]
  pretrained.mask_share: 0.2
tokens:
  size: 48 # Mostly single characters, so that the model can output LM words that are not in the training set.
