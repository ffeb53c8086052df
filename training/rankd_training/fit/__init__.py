"""Fitting a model to samples."""
