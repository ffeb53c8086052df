"""The feature store in one SQLite file."""
