"""Wheel selection for k2 and kaldifeat, and installation diagnostics."""
