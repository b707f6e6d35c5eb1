"""Converting a model to lower precision, step by step: convert, check, repair."""
