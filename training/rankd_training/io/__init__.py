"""Files in and out: reading the tables that users export, and writing scored rows."""
