"""Encoders, output heads, checkpoint importers and the model directory format."""
