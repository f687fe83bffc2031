"""Text normalization, word segmentation and tokenization."""
