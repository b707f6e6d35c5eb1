"""The SQLite index, which makes listings and size limits fast. It can always be rebuilt from the files."""
