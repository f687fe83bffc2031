"""Forced alignment of a transcript to audio."""
