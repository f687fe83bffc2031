"""Estimation, serialization and querying of n-gram and neural language models (LMs)."""
