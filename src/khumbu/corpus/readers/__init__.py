"""Readers for the supported corpus formats: tables, sidecar transcripts, Kaldi directories and Lhotse manifests."""
