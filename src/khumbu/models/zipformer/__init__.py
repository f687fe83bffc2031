"""The Zipformer encoder (Yao et al., arXiv 2310.11230): equivalent to icefall's, with batch-first tensors."""
