"""Quantizing a model by inserting Q/DQ nodes."""
