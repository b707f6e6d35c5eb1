"""ONNX helpers: constants, shape inference, constant folding, opsets, and running a model in ONNX Runtime."""
