"""Corpus download, import and validation, and Lhotse cut manifests."""
