"""Turning events into training samples: attribution, point-in-time joins, negatives, splits and batches.

1. `attribution` labels each impression from the clicks that follow it.
2. A `SampleSource` holds the labelled rows, and all that was known about their users and items over time. Files give
   one through `data_files.read_log` and `FileSource`. The journal gives one in `online.journal`.
3. `dataset.build_samples` groups the rows by request, and joins each to what was known before it.
4. `splits` holds rows out, `statistics` fits the schema, and `batches` encodes the network's inputs.
"""
