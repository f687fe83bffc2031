"""Public and synthetic corpora: downloads, directory layouts and speech synthesis."""
