"""Optimisation: training a network and its embedding table on samples. `trainer.py` is the place to start."""
