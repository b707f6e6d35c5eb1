"""Running jobs on many machines, through Temporal. This package is imported only if TRTCACHE_TEMPORAL is set."""
