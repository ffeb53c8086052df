"""Reading the files that users export, and writing scored rows."""
