"""Finding the TensorRT and the GPUs of this machine."""
