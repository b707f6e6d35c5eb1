"""The TensorRT and the GPUs of the machine that this code runs on: finding them, and loading an engine."""
