"""Losses, decoding graphs and lattice generation with k2. No other package imports k2."""
