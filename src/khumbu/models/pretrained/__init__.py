"""Encoders that are initialized from published weights: the wav2vec 2.0 family and Whisper."""
