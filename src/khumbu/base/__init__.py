"""Infrastructure that every package may import."""
