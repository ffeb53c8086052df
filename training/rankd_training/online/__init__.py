"""The hourly loop: drain, attribute, fit, gate, publish, checkpoint.

`retrainer.py` runs those steps in order, and names the file that holds each one's details. Start there.
"""
