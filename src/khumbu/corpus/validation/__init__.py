"""Data validation: audio statistics, duplicate detection and the report."""
