"""Signing engines and alias revisions. Only the process that publishes them holds the private key."""
