"""Converting a model to FP16 or BF16."""
