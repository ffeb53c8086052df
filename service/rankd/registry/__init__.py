"""The model registry: versions, pins, traffic splits and training status, in a folder or on S3."""
