# A Zipformer with 1.6 M parameters, for small corpora and tests.
model:
  encoder: zipformer
  predictor_dim: 128
  joiner_dim: 128
  zipformer:
    downsampling: [1, 2, 4, 2]
    layers: [1, 1, 1, 1]
    dims: [96, 96, 96, 96]
    unmasked_dims: [96, 96, 96, 96]
    feedforward_dims: [256, 256, 256, 256]
    heads: [4, 4, 4, 4]
    kernels: [15, 15, 15, 15]
