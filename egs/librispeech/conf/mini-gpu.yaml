# Mini LibriSpeech on one GPU. It targets a WER below Kaldi's published 6.9%, and like Kaldi it uses the official
# LibriSpeech LMs. It has never been run, so its settings are only a starting point.
base: 960h.yaml
name: mini-gpu
corpus:
  train: [train-clean-5]
  dev: []
  dev_share: 0.05
  test: [dev-clean-2]
tokens:
  size: 100 # With a small vocabulary, every BPE token is frequent enough in five hours of speech.
model:
  preset: zipformer-s
loss:
  ctc_weight: 0.5
  consistency_weight: 0.2
augment:
  frequency_warp: 0.08
  frequency_jitter: 1.5
  contrast: 0.2
  time_masks: 25
  time_mask_share: 0.375
train:
  epochs: 150
  total_batch_seconds: null
  batch_seconds: 200
  lr_epochs: 30
  schedule_seconds: 200
  keep_epochs: 40
decode:
  beam: 64
  methods: [ctc-beam-lm, ctc-beam-lm-rescore, rnnt-beam-lm-lodr, rnnt-beam-lm-lodr-rescore]
