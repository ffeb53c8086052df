"""The trainer's side of the journal: its files, and the rows that they give."""
