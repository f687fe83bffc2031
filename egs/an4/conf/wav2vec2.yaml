# Fine-tunes wav2vec 2.0 with its pretrained CTC head, and scores it before and after fine-tuning.
name: wav2vec2
train:
  init: facebook/wav2vec2-base-960h
decode:
  baselines: [facebook/wav2vec2-base-960h]
