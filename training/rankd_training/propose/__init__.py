"""Guessing a rankd.toml from the files."""
