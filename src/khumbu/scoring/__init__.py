"""Error rates, confidence intervals, system comparisons and result files."""
