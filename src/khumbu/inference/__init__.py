"""Inference with a trained model: transcription, streaming recognition and forced alignment."""
