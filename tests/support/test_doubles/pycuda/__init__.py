"""A test double for pycuda."""
