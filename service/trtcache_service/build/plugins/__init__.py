"""Lists, checks, loads and compiles TensorRT plugins, which provide custom operators."""
