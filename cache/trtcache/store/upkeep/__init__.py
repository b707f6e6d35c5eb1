"""Keeping a cache directory small and intact: the size limit, eviction, pruning and verifying."""
