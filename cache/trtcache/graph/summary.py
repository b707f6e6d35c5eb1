"""The facts that are stored about a model, so that later requests need not open the model again."""

import math
import re
from dataclasses import dataclass

SCHEME = 1  # version of the graph hash's format

Dim = int | str | None  # a fixed size, the name of a dynamic axis, or None for an unnamed dynamic axis

_PLACEHOLDER = re.compile(r"\W+|-1|none|unk|unknown", re.IGNORECASE)


def is_placeholder(dim: Dim) -> bool:
    """Whether an axis has a name such as `?`, which exporters write for "unknown" and which ties it to no other."""
    return isinstance(dim, str) and _PLACEHOLDER.fullmatch(dim) is not None


@dataclass(frozen=True)
class InputSpec:
    """The name, element type and declared shape of one model input."""

    name: str
    dtype: str  # NumPy's name for the type, such as "float32"
    shape: tuple[Dim, ...] | None  # None if the model does not declare a rank
    sets_a_shape: bool = False  # True if the input's values are known to determine another tensor's shape.

    @property
    def is_dynamic(self) -> bool:
        return self.shape is None or not all(isinstance(dim, int) for dim in self.shape)

    @property
    def axes(self) -> tuple[Dim, ...]:
        """The declared shape, with None in place of each placeholder name."""
        return tuple(None if is_placeholder(dim) else dim for dim in self.shape or ())

    @property
    def volume(self) -> int:
        """The number of elements, or -1 where it is not fixed."""
        return -1 if self.is_dynamic else math.prod(dim for dim in self.shape or () if isinstance(dim, int))

    def shape_text(self) -> str:
        if self.shape is None:
            return "of unknown rank"
        return "[" + ", ".join("?" if dim is None else str(dim) for dim in self.shape) + "]"


@dataclass(frozen=True)
class ModelSummary:
    """A model's hashes, inputs and other facts that cache keys and request validation need."""

    graph_hash: str
    tensor_names: str  # hash of the intermediate tensors' names
    node_names: str  # hash of the node names
    inputs: tuple[InputSpec, ...]
    has_int8_qdq: bool
    external_files: dict[str, str]  # external-data location -> name of the uploaded file
    warnings: tuple[str, ...]
    structure: str | None = None  # the graph hash without the weights' values
    number_types: tuple[str, ...] | None = None  # names from precisions.py; None if an older trtcache made the summary
    # These two decide which version of a step is in the key. They are None if an older trtcache made the summary.
    has_layers_in_branches: bool | None = None
    has_negative_int4_scales: bool | None = None
    fp16_removes_bf16: bool = False  # The model has BF16, and converting it to FP16 removes all of it.


@dataclass(frozen=True)
class TableMatch:
    """The result of matching a user's calibration table against the tensors of one model."""

    # Hash of the scales by tensor position, so that tensor names and the table's file format do not affect it.
    scales: str
    matched: int
    entries: int


@dataclass(frozen=True)
class Selection:
    """The nodes and tensors of a model that a request's `keep_float` option and calibration table refer to."""

    keep_float: tuple[int, ...] = ()  # indices of the nodes in canonical order
    table: TableMatch | None = None
    keep_float_names: tuple[str, ...] = ()  # names of the same nodes, for messages
