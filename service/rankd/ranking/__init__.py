"""Answering a rank request. Start at pipeline.py, which runs the request's steps in order."""
