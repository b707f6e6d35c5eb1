"""Turning a request into a build spec and its key, and explaining why a key missed."""
