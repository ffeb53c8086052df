"""The hourly loop: drain, attribute, fit, gate, publish, checkpoint."""
