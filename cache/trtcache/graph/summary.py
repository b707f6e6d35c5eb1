"""What is remembered of a model, so that a request for it need not open it again."""

from dataclasses import dataclass

SCHEME = 1  # of the graph hash

Dim = int | str | None  # fixed, symbolic, or dynamic with no name


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: str  # NumPy's name for the type, such as "float32"
    shape: tuple[Dim, ...] | None  # None where the model does not even give a rank
    sets_a_shape: bool = False  # its values certainly decide the shape of another tensor

    @property
    def is_dynamic(self) -> bool:
        return self.shape is None or not all(isinstance(dim, int) for dim in self.shape)

    def shape_text(self) -> str:
        if self.shape is None:
            return "of unknown rank"
        return "[" + ", ".join("?" if dim is None else str(dim) for dim in self.shape) + "]"


@dataclass(frozen=True)
class ModelSummary:
    graph_hash: str
    tensor_names: str  # digest of the inner tensor names
    node_names: str  # digest of the node names
    inputs: tuple[InputSpec, ...]
    has_int8_qdq: bool
    external_files: dict[str, str]  # location in the model -> the name that its file came under
    warnings: tuple[str, ...]
    structure: str | None = None  # the graph hash without the weights' values
    number_types: tuple[str, ...] | None = None  # names from precisions.py; None if an older trtcache made the summary


@dataclass(frozen=True)
class TableMatch:
    """A supplied calibration table, as far as it applies to one graph."""

    scales: str  # digest of the scales by their tensors' places, so that names and the table's form do not count
    matched: int
    entries: int


@dataclass(frozen=True)
class Selection:
    """What the names in a request pick out of its model."""

    keep_float: tuple[int, ...] = ()  # places of nodes, in canonical order
    table: TableMatch | None = None
    keep_float_names: tuple[str, ...] = ()  # of the same nodes, for messages
