"""Fbank feature extraction and storage, and raw waveform input."""
