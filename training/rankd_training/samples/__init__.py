"""Training samples: attribution, point-in-time joins, negatives, splits and batches."""
