"""Reading TensorRT's descriptions of an engine's layers, and finding the precision of each."""
