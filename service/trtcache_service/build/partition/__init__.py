"""Finds the nodes of a model that TensorRT supports, and splits the model into engine parts and ONNX parts."""
