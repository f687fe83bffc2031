# Synthetic speech from espeak-ng: a 36-word vocabulary, with dev and test voices that are not in the training set.
# docs/config.md lists every setting.
corpus:
  dev: [dev]
  synthetic: true
model:
  light: {dim: 96, layers: 5}
  predictor_dim: 64
  joiner_dim: 64
train:
  epochs: 20
  batch_seconds: 40
