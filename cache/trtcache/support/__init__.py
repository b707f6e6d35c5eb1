"""General helpers that know nothing of engines: checksums, file locks, retries and text."""
