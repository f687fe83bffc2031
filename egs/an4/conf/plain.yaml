# A simplified light encoder, trained for half as many epochs. It is the base of the k2 configs.
name: plain
model:
  light: {dim: 112, layers: 6, patch_channels: 0, gated: false, dropout: 0.1}
augment: {frequency_jitter: 0, contrast: 0, hiss_probability: 0}
train:
  epochs: 70
  batch_seconds: 40
  lr: 0.02
  weight_decay: 0.1
