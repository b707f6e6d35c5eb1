"""The files of a cache directory: their layout, atomic writes, locks and verification."""
