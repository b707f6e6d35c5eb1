"""The operations that `Store` offers, grouped by subject. Each takes the locks that it needs."""
