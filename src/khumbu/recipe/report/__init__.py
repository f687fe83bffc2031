"""The content of report.html."""
