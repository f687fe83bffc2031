"""Decoding methods: first-pass search, rescoring, LM loading and weight tuning."""
