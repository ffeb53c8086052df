"""From files to point-in-time samples and batches."""
