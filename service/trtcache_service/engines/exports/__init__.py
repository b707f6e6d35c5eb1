"""Packing an engine for Triton or ONNX Runtime."""
