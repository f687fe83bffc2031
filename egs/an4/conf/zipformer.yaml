# A small Zipformer, of the same size as the icefall baseline. On so little data the light encoder has a lower WER.
name: zipformer
model:
  preset: zipformer-tiny
augment: {frequency_jitter: 0, contrast: 0, hiss_probability: 0}
train:
  epochs: 16
  batch_seconds: 30
  lr_epochs: 8
  schedule_seconds: 3 # The regularization schedules assume far more steps than this run has.
