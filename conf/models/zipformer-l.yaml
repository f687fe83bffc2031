# Zipformer-L, with icefall's dimensions.
model:
  encoder: zipformer
  predictor_dim: 512
  joiner_dim: 512
  zipformer:
    layers: [2, 2, 4, 5, 4, 2]
    dims: [192, 256, 512, 768, 512, 256]
    unmasked_dims: [192, 192, 256, 320, 256, 192]
    feedforward_dims: [512, 768, 1536, 2048, 1536, 768]
