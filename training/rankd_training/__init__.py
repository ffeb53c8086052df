"""Training for rankd, installed by the extra `rankd[train]`."""
