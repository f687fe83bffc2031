# CTC and transducer heads on Whisper's encoder, with a newly trained tokenizer.
name: whisper-encoder
train:
  init: openai/whisper-base
model:
  heads: [ctc, rnnt]
