"""The write path: validating events and records, and writing them to the feature store.

Every transport parses its input into the types in `messages`, and then calls `events.ingest_events`,
`records.ingest_records` or `records.delete_record`. Nothing in this package knows about HTTP.
"""
