"""A test double for classic TensorRT, of the version that TEST_DOUBLE_MACHINE names.

It has only the names that NVIDIA's bindings of that version have (api.json). TensorRT-RTX really parses and builds
each network; the "engine" is that build's description and the model, which ONNX Runtime then runs.
"""

import ctypes

import tensorrt_rtx

from tensorrt import _build, _run
from tensorrt._strict import ENUMS, MACHINE, VERSION, has

_library = ctypes.CDLL(MACHINE["library"])
(ctypes.c_int * 4).in_dll(_library, "version")[:] = VERSION
__version__ = MACHINE["version"]


def __getattr__(name):
    if not has("tensorrt", name):
        raise AttributeError(f"module 'tensorrt' has no attribute {name!r}")
    for place in (ENUMS, vars(_build), vars(_run)):
        if name in place:
            return place[name]
    return getattr(tensorrt_rtx, name)
