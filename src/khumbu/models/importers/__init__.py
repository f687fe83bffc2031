"""Converters from icefall and Hugging Face checkpoints to khumbu models."""
