"""The parts of the command line that need neither TensorRT nor ONNX. `trtcache_service.cli` builds on them."""
