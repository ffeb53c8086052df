"""The model bundle: the files of one immutable model version, and opening and running them."""
