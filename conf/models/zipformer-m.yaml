# Zipformer-M, with icefall's dimensions.
model:
  encoder: zipformer
  predictor_dim: 512
  joiner_dim: 512
  zipformer:
    layers: [2, 2, 3, 4, 3, 2]
    dims: [192, 256, 384, 512, 384, 256]
    unmasked_dims: [192, 192, 256, 256, 256, 192]
    feedforward_dims: [512, 768, 1024, 1536, 1024, 768]
