"""The GPU, through pycuda: devices, their memory, and the layouts of tensors in it."""
