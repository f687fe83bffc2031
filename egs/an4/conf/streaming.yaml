# A causal light encoder, trained with dynamic chunk sizes.
name: streaming
model:
  causal: true
decode:
  chunk_ms: [160, 320, 640]
