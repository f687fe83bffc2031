# Fine-tunes Whisper's encoder and decoder, and scores the model before and after fine-tuning.
name: whisper
corpus:
  normalize: basic # Lowercase text is closer to Whisper's output than AN4's uppercase transcripts are.
train:
  init: openai/whisper-tiny
decode:
  baselines: [openai/whisper-tiny]
score:
  normalize: english # Avoids counting errors where the base model outputs numbers as digits.
