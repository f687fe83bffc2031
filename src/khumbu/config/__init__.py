"""Typed configuration for recipes and models: schema, loading, validation and automatic defaults."""
