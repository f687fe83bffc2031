# CTC and an attention decoder on the light encoder, with joint training and joint decoding.
name: attention
model:
  heads: [ctc, attention]
