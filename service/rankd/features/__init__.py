"""Turning raw values into the arrays that a network reads.

Training and serving share all of this code, so there is no train/serve skew in it. A value is parsed (parsing.py),
hashed to a FeatureID (ids.py), looked up in the model's vocabulary (vocabulary.py), given a default embedding if it
is unknown or missing (unknown_ids.py), and laid out as the network's input (encoder.py).
"""
