"""Axes inside a model whose sizes depend on data, such as the number of frames that a speech model produces.

No profile gives their ranges, and trtcache guesses none. So the nodes after such an axis stay ONNX, unless the request
gives the axis a range in `dims`, under the name `TENSOR[AXIS]`.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import onnx_ir as ir

from trtcache.errors import InvalidOptionsError, listed
from trtcache.options import DimRange
from trtcache.support.globs import suggestion
from trtcache_calibration.graph.facts import Facts
from trtcache_calibration.graph.inference import Axis
from trtcache_calibration.graph.operators import SHAPE_READERS, operator
from trtcache_service.build.partition.cutting import Cutter

_WORTH_A_WARNING = 0.05  # the share of the model's weights
_MOST_NAMED = 3


def axes_by_name(graph: ir.Graph, facts: Facts) -> dict[str, Axis]:
    """The axes of the graph's inner tensors that `facts` gives no size, by their names in `dims`."""
    return {
        f"{value.name}[{axis}]": (value, axis)
        for node in graph
        for value in node.outputs
        for axis, size in enumerate(facts[value].shape or ())
        if not isinstance(size, int)
    }


def given_ranges(dims: Mapping[str, DimRange], graph: ir.Graph, facts: Facts) -> dict[Axis, DimRange]:
    """Find the axes that `dims` names. `facts` has the shapes at fixed input sizes, so other axes depend on data."""
    axes = axes_by_name(graph, facts) if dims else {}
    if unknown := dims.keys() - axes.keys():
        raise InvalidOptionsError(
            f"dims names {min(unknown)!r:.200}, which is no axis whose size depends on data."
            f"{suggestion(min(unknown), axes)} Leave it out, and the build's warnings name the axes that need a range."
        )
    return {axes[name]: sizes for name, sizes in dims.items()}


def without_added_zeros(model: ir.Model) -> ir.Model:
    """Return a copy in which each `x + zeros_like(x)` is just `x`.

    PyTorch exports such a sum for an optional term that is absent. After a convolution with a dynamic size, TensorRT
    takes the zeros for a bias and fails, so each sum would cut an engine in two.
    """
    model = model.clone()
    for node in model.graph:
        if operator(node) == "Add" and len(node.inputs) == 2:
            first, second = node.inputs
            if kept := next((x for x, y in ((first, second), (second, first)) if _is_zeros_like(y, x)), None):
                node.op_type = "Identity"
                node.replace_input_with(0, kept)
                node.resize_inputs(1)
    for node in reversed(list(model.graph)):
        if operator(node) in ("ConstantOfShape", "Shape") and not (
            node.outputs[0].uses() or node.outputs[0].is_graph_output()
        ):
            model.graph.remove(node, safe=True)
    return model


def _is_zeros_like(value: ir.Value | None, other: ir.Value | None) -> bool:
    if (fill := _producer(value, "ConstantOfShape")) is None or (shape := _producer(fill.inputs[0], "Shape")) is None:
        return False
    element = fill.attributes.get_tensor("value")
    return shape.inputs[0] is other and not shape.attributes and (element is None or not element.numpy().any())


def _producer(value: ir.Value | None, name: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and operator(node) == name and node.inputs else None


def weight_bytes(values: Iterable[ir.Value]) -> int:
    return sum(value.const_value.nbytes for value in values if value.const_value is not None)


def missing_range_warnings(cutter: Cutter, facts: Facts, stranded: Collection[ir.Node]) -> list[str]:
    """Name each data-dependent axis for whose lack of a range many weights stay ONNX."""
    graph, causes = cutter.model.graph, _first_unknown_shapes(cutter, facts)
    weights: dict[ir.Value, set[ir.Value]] = {}
    for node in (node for node in graph if node in stranded):
        reads = cutter.reads[node]
        for cause in set().union(*(causes.get(value, ()) for value in reads)):
            weights.setdefault(cause, set()).update(value for value in reads if value.is_initializer())
    total = weight_bytes(value for each in cutter.model.graphs() for value in each.initializers.values())
    shares = Counter({cause: weight_bytes(values) / (total or 1) for cause, values in weights.items()})
    warnings = []
    for cause, share in shares.most_common(_MOST_NAMED):
        axes = (axis for axis, size in enumerate(facts[cause].shape or ()) if not isinstance(size, int))
        names = [repr(f"{cause.name}[{axis}]") for axis in axes]
        if names and share >= _WORTH_A_WARNING and (source := cause.producer()):
            warnings.append(
                f"{share:.0%} of the weights stay ONNX, because the {source.op_type} node {source.name!r} gives "
                f"a size that depends on data. If you know its range, give it in dims (--dim) as {listed(names)}."
            )
    return warnings


def _first_unknown_shapes(cutter: Cutter, facts: Facts) -> dict[ir.Value, set[ir.Value]]:
    """For each tensor with an unknown shape, or that holds such a shape, the tensors where the unknown sizes began."""
    causes: dict[ir.Value, set[ir.Value]] = {}
    holds_sizes: set[ir.Value] = set()
    for node in cutter.model.graph:
        reads = cutter.reads[node]
        inherited: set[ir.Value] = set().union(*(causes.get(value, ()) for value in reads))
        is_arithmetic = all(value in holds_sizes or facts[value].data is not None for value in reads)
        for value in node.outputs:
            if facts[value].volume is None:
                causes[value] = inherited or {value}
            elif inherited and facts[value].data is None and (is_arithmetic or node.op_type in SHAPE_READERS):
                causes[value] = inherited
                holds_sizes.add(value)
    return causes
