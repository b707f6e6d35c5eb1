"""Reading and writing calibration tables, in the formats of TensorRT and of ONNX Runtime."""
