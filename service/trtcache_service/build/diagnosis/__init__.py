"""Finds out why TensorRT failed to build a model, and which change would make it build."""
