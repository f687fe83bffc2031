"""The package version. pyproject.toml has the same value."""

__version__ = "0.4.0"
