"""Data-parallel training: process groups, gradient reduction and torchrun."""
