"""Runs models with ONNX Runtime on the CPU, and turns its exceptions into trtcache's errors."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from trtcache.errors import (
    InvalidCalibrationError,
    InvalidModelError,
    OutOfMemoryError,
    TrtcacheError,
    UnsupportedOperatorError,
    listed,
)

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, when onnxruntime is imported

import onnxruntime

Tensors = Mapping[str, NDArray[Any]]
Effort = Literal["none", "constants", "all"]

# ONNX Runtime refuses an IR version newer than it knows, even where the model uses nothing new.
_MAX_IR_VERSION = 10
_LEVELS = {"none": "ORT_DISABLE_ALL", "constants": "ORT_ENABLE_BASIC", "all": "ORT_ENABLE_ALL"}
_FLOAT_TENSORS = {"tensor(float)", "tensor(float16)", "tensor(double)"}
_NUMERIC_TENSOR = re.compile(r"tensor\((float|float16|double|bool|u?int(8|16|32|64))\)")
_BF16 = onnx.TensorProto.BFLOAT16
_LOG_ONLY_FATAL = 4  # every error also arrives as an exception
_NO_KERNEL = re.compile(r"NOT_IMPLEMENTED|No Op registered|is not a registered function/op")
_NO_MEMORY = re.compile(r"bad_alloc|Failed to allocate memory")

# The custom operator libraries that every session loads. A worker runs only one job, so it sets them once.
operator_libraries: list[Path] = []


class Session:
    """An ONNX Runtime session. The `exposed` tensors are added to the outputs of the model.

    `optimize` trades a slower start and a copy of the weights for faster runs.
    """

    def __init__(
        self, model: ir.Model, weights_dir: Path, *, exposed: Iterable[str] = (), optimize: Effort = "none"
    ) -> None:
        proto = ir.to_proto(model)
        proto.ir_version = min(proto.ir_version, _MAX_IR_VERSION)
        _pass_bf16_as_float32(proto.graph)
        outputs = {output.name for output in proto.graph.output}
        for name in exposed:
            if name not in outputs:
                proto.graph.output.add(name=name)
        serialized = proto.SerializeToString()
        del proto
        try:
            self._session = onnxruntime.InferenceSession(
                serialized,
                _options(weights_dir, optimize),
                providers=["CPUExecutionProvider"],
                enable_fallback=False,
            )
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            raise _load_error(error, weights_dir) from error

    def float_tensors(self) -> set[str]:
        """The names of the inputs and outputs that hold floats."""
        tensors = self._session.get_inputs() + self._session.get_outputs()
        return {tensor.name for tensor in tensors if tensor.type in _FLOAT_TENSORS}

    def numeric_tensors(self) -> set[str]:
        """The names of the outputs that hold numbers or bools, rather than text, sequences or maps."""
        return {tensor.name for tensor in self._session.get_outputs() if _NUMERIC_TENSOR.fullmatch(tensor.type)}

    def run(self, names: Sequence[str], feed: Tensors, batch: str) -> dict[str, NDArray[Any]]:
        """Return the outputs `names`. `batch` describes the data in error messages."""
        if not names:  # to ONNX Runtime an empty list means every output
            return {}
        try:
            return dict(zip(names, self._session.run(names, feed), strict=True))
        except Exception as error:
            if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
                raise OutOfMemoryError(f"Memory ran out on {batch}. Use a smaller calibration batch size.") from error
            shapes = listed(f"{name!r} {list(array.shape)}" for name, array in feed.items())
            raise InvalidCalibrationError(
                f"The model failed on {batch} ({shapes}). Give samples and a batch size that the model can run. "
                f"ONNX Runtime says: {str(error).strip()}"
            ) from error


def _pass_bf16_as_float32(graph: onnx.GraphProto) -> None:
    """ONNX Runtime cannot exchange BF16 with NumPy, so a BF16 input or output that meets only Casts becomes float32."""
    narrow = {it.name: it for it in (*graph.input, *graph.output) if it.type.tensor_type.elem_type == _BF16}
    for node in graph.node if narrow else ():
        for name in (*node.input, *node.output) if node.op_type != "Cast" else ():
            narrow.pop(name, None)
    for node in graph.node if narrow else ():
        for attribute in node.attribute if narrow.keys() & set(node.output) else ():
            attribute.i = onnx.TensorProto.FLOAT if attribute.name == "to" else attribute.i
    for value in narrow.values():
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT


def _options(weights_dir: Path, optimize: Effort) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ONLY_FATAL
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, _LEVELS[optimize])
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights_dir))
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # Its integer kernels round differently.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Idle threads would slow NumPy.
    for library in operator_libraries:
        options.register_custom_ops_library(str(library))
    return options


def _load_error(error: Exception, weights_dir: Path) -> TrtcacheError:
    reason = str(error).strip().replace(f"{weights_dir}{os.sep}", "")
    if _NO_MEMORY.search(reason):
        return OutOfMemoryError(
            "Memory ran out while loading the model to run it on the data. Free some and try again."
        )
    if _NO_KERNEL.search(reason):
        return UnsupportedOperatorError(
            "Calibration and the accuracy check run the model with ONNX Runtime on the CPU, which lacks one of its "
            "operators. Name an ONNX Runtime operator library in `plugins`, or build without data: in fp32 or fp16, "
            f"from a calibration table, or from a model that already has Q/DQ nodes. ONNX Runtime says: {reason}"
        )
    return InvalidModelError(
        "ONNX Runtime cannot load the model to run it on the data. Export it again, or build without data. "
        f"ONNX Runtime says: {reason}"
    )
