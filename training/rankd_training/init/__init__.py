"""Proposing a config from files that nothing is known about."""
