"""Finding out why TensorRT did not build a model, and what would make it build."""
