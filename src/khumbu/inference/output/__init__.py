"""Output formats of transcripts and alignments."""
