# Zipformer-S, with icefall's dimensions.
model:
  encoder: zipformer
  predictor_dim: 512
  joiner_dim: 512
  zipformer:
    layers: [2, 2, 2, 2, 2, 2]
    dims: [192, 256, 256, 256, 256, 256]
    unmasked_dims: [192, 192, 192, 192, 192, 192]
    feedforward_dims: [512, 768, 768, 768, 768, 768]
