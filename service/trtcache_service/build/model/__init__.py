"""Loading the ONNX model of a job, and writing it out again."""
