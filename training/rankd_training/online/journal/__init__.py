"""The journal's files, which hold everything that was written to the store or served from it."""
