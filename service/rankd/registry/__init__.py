"""The model registry: versions, pins, traffic splits and training status, on disk or S3."""
