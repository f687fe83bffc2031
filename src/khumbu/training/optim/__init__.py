"""Optimizers, learning-rate schedules and flat parameter buffers."""
