# Fine-tunes Whisper's encoder and decoder on mini LibriSpeech, and scores the model before and after fine-tuning.
# It has not been run.
base: mini.yaml
name: mini-whisper-whole
corpus:
  normalize: basic
train:
  init: openai/whisper-base
decode:
  baselines: [openai/whisper-base]
  beam: 5
score:
  normalize: english
