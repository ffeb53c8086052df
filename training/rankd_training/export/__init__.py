"""From a fitted model to a checked bundle."""
