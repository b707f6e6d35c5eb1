"""Converts ONNX models to lower precision and checks their accuracy, with NumPy and ONNX Runtime and no TensorRT."""
