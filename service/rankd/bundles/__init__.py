"""The model bundle: its format, its versions on disk, and scoring with it."""
