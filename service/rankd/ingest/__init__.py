"""Validating and writing events and records. Every transport takes this one path to the feature store."""
