"""Storing engines that were built elsewhere. No imported file is ever deserialized or unpickled."""
