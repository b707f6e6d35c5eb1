"""Comparing a converted model's outputs with the original's."""
