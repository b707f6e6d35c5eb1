"""Aliases, and what moving one changes for the nodes that use it."""
