"""What can be known of a tensor without data: its type, its shape and, if it is small, its elements."""

import math
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from trtcache.graph.skeleton import INLINE_BYTES
from trtcache.graph.summary import Dim

Type = ir.DataType
SIZE_TYPES = frozenset({Type.INT32, Type.INT64})
# The types that ONNX Runtime can exchange with NumPy.
PLAIN_TYPES = SIZE_TYPES | {Type.FLOAT, Type.FLOAT16, Type.DOUBLE, Type.BOOL, Type.INT8, Type.INT16}
PLAIN_TYPES |= {Type.UINT8, Type.UINT16, Type.UINT32, Type.UINT64}


class Fact(NamedTuple):
    """What shape inference knows about one tensor. A field is None if it is unknown."""

    dtype: ir.DataType | None = None  # Also None for a value that is not a tensor.
    shape: tuple[Dim, ...] | None = None
    data: bytes | None = None  # The tensor's bytes, if all its elements are known.
    sizes: tuple[Dim, ...] | None = None  # The elements of a tensor of sizes that is only partly known.
    container: bytes | None = None  # the TypeProto of a sequence, a map or an optional

    @classmethod
    def of_array(cls, array: NDArray[Any]) -> "Fact":
        data = array.tobytes() if array.nbytes <= INLINE_BYTES else None
        return cls(Type.from_numpy(array.dtype), array.shape, data)

    @classmethod
    def of_tensor(cls, tensor: ir.TensorProtocol) -> "Fact":
        fact = cls(tensor.dtype, tuple(tensor.shape.numpy()))
        return fact._replace(data=tensor.tobytes()) if fact.is_small else fact

    @classmethod
    def of_type(cls, proto: onnx.TypeProto) -> "Fact":
        if not proto.HasField("tensor_type"):
            return cls(container=proto.SerializeToString() or None)
        tensor = proto.tensor_type
        dtype = Type(tensor.elem_type) if tensor.elem_type else None
        return cls(dtype, tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None)

    @classmethod
    def declared(cls, value: ir.Value) -> "Fact":
        return cls.of_type(ir.serde.serialize_value(value).type) if value.type is not None else cls()

    @property
    def is_typed(self) -> bool:
        return self.dtype is not None or self.container is not None

    @property
    def volume(self) -> int | None:
        """The number of elements, or None unless every axis is known."""
        known = [dim for dim in self.shape or () if isinstance(dim, int)]
        return math.prod(known) if self.shape is not None and len(known) == len(self.shape) else None

    @property
    def is_small(self) -> bool:
        """Whether the tensor is small enough for inference to compute its elements."""
        if self.dtype is None or self.dtype not in PLAIN_TYPES or (volume := self.volume) is None:
            return False
        return volume * self.dtype.itemsize <= INLINE_BYTES

    @property
    def type_name(self) -> str:
        """NumPy's name for a tensor's type; otherwise `string`, `sequence`, `map`, `optional` or `unknown`."""
        if self.container:
            return (onnx.TypeProto.FromString(self.container).WhichOneof("value") or "").removesuffix("_type")
        if self.dtype is None:
            return "unknown"
        return "string" if self.dtype == Type.STRING else self.dtype.numpy().name

    def array(self) -> NDArray[Any]:
        assert self.data is not None
        assert self.dtype is not None
        return np.frombuffer(self.data, self.dtype.numpy()).reshape([int(dim or 0) for dim in self.shape or ()])

    def elements(self) -> tuple[Dim, ...] | None:
        """Return the elements of a small integer tensor, with None for each unknown element."""
        if self.dtype not in SIZE_TYPES or not self.is_small:
            return None
        if self.data is not None:
            return tuple(self.array().reshape(-1).tolist())
        return self.sizes or (None,) * (self.volume or 0)

    def holding(self, elements: tuple[Dim, ...]) -> "Fact":
        assert self.dtype is not None
        if all(isinstance(element, int) for element in elements):
            return self._replace(data=np.array(elements).astype(self.dtype.numpy()).tobytes())
        return self._replace(sizes=elements) if any(element is not None for element in elements) else self

    def either(self, other: "Fact") -> "Fact":
        """Return what holds for a tensor that may be either of the two, such as the output of an If."""
        if self == other:
            return self
        if self.shape is None or other.shape is None or len(self.shape) != len(other.shape):
            return Fact(self.dtype or other.dtype, container=self.container or other.container)
        shape = tuple(one if one == two else None for one, two in zip(self.shape, other.shape, strict=True))
        return Fact(self.dtype or other.dtype, shape)

    def type_proto(self) -> onnx.TypeProto:
        if self.dtype is None:
            return onnx.TypeProto.FromString(self.container or b"")
        return onnx.helper.make_tensor_type_proto(self.dtype, self.shape)


Facts = dict[ir.Value, Fact]


def _dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
