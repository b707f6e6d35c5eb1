"""Everything that trtcache stores. `Store`, in store.py, is the only way in for code outside this package."""
