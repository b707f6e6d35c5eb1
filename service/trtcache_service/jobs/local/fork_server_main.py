"""The fork server's main module. It does the slow imports once, so that no build pays for them."""

import os
import sys

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # A process that forks must have no threads.

import onnx

import trtcache_service.build.pipeline
import trtcache_service.jobs.local.worker  # noqa: F401
from trtcache_service.build.process.fork_server import serve

onnx.defs.has("Relu")  # The first look-up registers every operator, which is slow.

if __name__ == "__main__":
    serve(int(sys.argv[-1]))
    os._exit(0)  # Unloading the libraries would keep a command's standard error open for longer.
