"""The model registry ("the models store"): versions, pins, traffic splits and training status, on disk or S3."""
