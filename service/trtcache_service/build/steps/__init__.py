"""The steps that pipeline.py runs in order, and the context that they share."""
