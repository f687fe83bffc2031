"""Validation that runs before the first stage."""
