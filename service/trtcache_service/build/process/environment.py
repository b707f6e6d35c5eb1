"""The environment of the processes that load TensorRT: workers, and the probes of the machine and of plugins.

No variable is part of a key, so one that can change an engine must not reach these processes. Whole families of names
are withheld, because NVIDIA documents only a few of the variables that its libraries read. Other names pass, because
a plugin may need variables of its own.
"""

import os
import re

_CHANGES_A_BUILD = re.compile(
    r"""
    __ | _?(NV|TRT_|TENSORRT|MYELIN|CASK|XMMA)             # TensorRT, and its compiler's __LUNOWUD and __EXNOWUD
    | _?CU(DA|DNN|BLAS|SPARSE|TLASS|TENSOR|PTI)            # the driver, and the libraries that TensorRT builds with
    | LLVM_ | MLIR_ | LIBNVVM_ | PTX | AS_SECURE_LOG_FILE$ | MAKEFLAGS$  # the compilers inside TensorRT
    | ORT_ | MLAS_ | ONNX | ALLOW_RELEASED_ONNX_OPSET_ONLY$  # ONNX Runtime, which calibrates and folds constants
    """,
    re.VERBOSE,
)
# These belong to the families above, but only say which GPUs, folders and share of the machine may be used.
_DESCRIBES_THE_MACHINE = re.compile(
    r"CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|HOME|PATH|ROOT|CACHE_\w+|MPS_\w+)"
    r"|NVIDIA_(VISIBLE_DEVICES|DRIVER_CAPABILITIES)"
    r"|ORT_(DISABLE_TELEMETRY|INT(RA|ER)_OP_NUM_THREADS)"
)
# Workers parse strangers' files and use no network. A proxy's URL can hold a password.
_SECRET = re.compile(r"TOKEN|SECRET|PASSW(OR)?D|CREDENTIAL|_KEY|_PROXY$|^AWS_|^TEMPORAL_", re.IGNORECASE)


def is_withheld(name: str) -> bool:
    changes_a_build = _CHANGES_A_BUILD.match(name) and not _DESCRIBES_THE_MACHINE.fullmatch(name)
    return bool(changes_a_build or _SECRET.search(name))


def build_environment() -> dict[str, str]:
    """The environment for a new build process. Variables that the process unset itself would stay visible in /proc."""
    kept = {name: value for name, value in os.environ.items() if not is_withheld(name)}
    # Without this, an onnx.py or numpy.py in the current folder would be imported in the library's place.
    return kept | {"PYTHONSAFEPATH": "1"}
