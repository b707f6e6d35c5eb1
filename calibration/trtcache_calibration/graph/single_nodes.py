"""Asks ONNX and ONNX Runtime about one node at a time: the types of its results, and their values."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from trtcache.graph.quantization import QDQ
from trtcache_calibration.graph.constants import RANDOM_OPERATORS
from trtcache_calibration.graph.facts import Fact

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, when onnxruntime is imported

import onnxruntime

Operands = Sequence[Fact | None]  # None stands for an optional input that is left out.

_IR_VERSION = 10
_LOG_ONLY_FATAL = 4
_POOLS = ("AveragePool", "LpPool", "MaxPool")
_CEIL_MODE_OPSETS = (21, 22)  # the formula changed between them
# Q/DQ nodes tell TensorRT which precision to use, so they must never be folded into constants.
_NEVER_COMPUTED = RANDOM_OPERATORS | {*QDQ, "DynamicQuantizeLinear", "Dropout"}


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found = []
    for attribute in node.attributes.data.values():
        if attribute.type == ir.AttributeType.GRAPH:
            found.append(attribute.as_graph())
        elif attribute.type == ir.AttributeType.GRAPHS:
            found.extend(attribute.as_graphs())
    return found


def is_standard(node: ir.Node) -> bool:
    """Return whether ONNX defines the operator. The domain cannot tell, as plugins often use the standard one."""
    return not node.domain and onnx.defs.has(node.op_type)


def is_computable(node: ir.Node) -> bool:
    """Return whether the node may be folded into constants once its inputs are known."""
    return is_standard(node) and node.op_type not in _NEVER_COMPUTED and not subgraphs(node)


def anonymous(node: ir.Node) -> bytes:
    """Serialize a node with numbered inputs and outputs, so that equivalent nodes give equal bytes."""
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend("" if value is None else f"in{index}" for index, value in enumerate(node.inputs))
    proto.output.extend(f"out{index}" if value.name else "" for index, value in enumerate(node.outputs))
    for attribute in node.attributes.values():
        ir.serde.serialize_attribute_into(proto.attribute.add(), attribute)
    return proto.SerializeToString()


class SingleNodes:
    """Infers and computes single nodes. Each method takes a node that `anonymous` has serialized."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._versions = dict(opsets)
        self._opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        self._session = lru_cache(maxsize=256)(self._load)

    def infer(self, node: bytes, operands: Operands) -> list[Fact]:
        """Raises ValueError where the operands do not suit the node."""
        proto, given = onnx.NodeProto.FromString(node), _by_name(operands)
        version = self._versions.get(proto.domain, 1)
        if not onnx.defs.has(proto.op_type, version, proto.domain):
            return [Fact()] * len(proto.output)
        if proto.op_type in _POOLS and any(it.name == "ceil_mode" and it.i for it in proto.attribute):
            # TensorRT counts a window that starts in the padding, and ONNX Runtime does not. The size is left unknown.
            one, other = (self._infer(proto, given, it) for it in _CEIL_MODE_OPSETS)
            return [first.either(second) for first, second in zip(one, other, strict=True)]
        return self._infer(proto, given, version)

    def _infer(self, proto: onnx.NodeProto, given: dict[str, Fact], version: int) -> list[Fact]:
        schema = onnx.defs.get_schema(proto.op_type, version, proto.domain)
        types = {name: fact.type_proto() for name, fact in given.items()}
        data = {name: onnx.numpy_helper.from_array(it.array()) for name, it in given.items() if it.data is not None}
        try:
            found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, self._opsets, _IR_VERSION)
        except onnx.checker.ValidationError:  # TensorRT and ONNX Runtime are less strict about attributes and types
            found = {}
        except (onnx.shape_inference.InferenceError, RuntimeError) as error:
            raise ValueError(str(error)) from error
        return [Fact.of_type(found[name]) if name in found else Fact() for name in proto.output]

    def infer_with_runtime(self, node: bytes, operands: Operands) -> list[Fact]:
        """ONNX Runtime knows operators of its own, and expands those that ONNX defines only as functions."""
        session = self._load(node, tuple(operands))
        found = {output.name: _fact_of(output) for output in session.get_outputs()} if session else {}
        return [found.get(name, Fact()) for name in onnx.NodeProto.FromString(node).output]

    def compute(self, node: bytes, arrays: Sequence[NDArray[Any] | None]) -> list[NDArray[Any]] | None:
        """Return the node's named outputs, or None if ONNX Runtime cannot compute them."""
        types = tuple(None if array is None else Fact(ir.DataType.from_numpy(array.dtype)) for array in arrays)
        if (session := self._session(node, types)) is None:
            return None
        try:
            return list(session.run(None, {f"in{index}": it for index, it in enumerate(arrays) if it is not None}))
        except Exception:  # ONNX Runtime's exceptions share no narrower base
            return None

    def _load(self, node: bytes, operands: tuple[Fact | None, ...]) -> Any:
        model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=self._opsets)
        graph = model.graph
        graph.name = "node"
        graph.node.add().ParseFromString(node)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in graph.node[0].output if name)
        for name, fact in _by_name(operands).items():
            if fact.data is None:
                graph.input.add(name=name, type=fact.type_proto())
            else:
                graph.initializer.append(onnx.numpy_helper.from_array(fact.array(), name))
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _LOG_ONLY_FATAL
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1  # Sums then round in the same way on every machine.
        options.enable_cpu_mem_arena = False  # an arena would hold on to the largest result of each session
        try:
            return onnxruntime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception:
            return None


def _by_name(operands: Operands) -> dict[str, Fact]:
    return {f"in{index}": fact for index, fact in enumerate(operands) if fact is not None}


def _fact_of(output: Any) -> Fact:
    dtype = ir.DataType.__members__.get(output.type.removeprefix("tensor(").removesuffix(")").upper())
    # ONNX Runtime gives the same empty shape for a scalar and for an unknown rank.
    return Fact(dtype, tuple(output.shape) or None) if dtype else Fact()
