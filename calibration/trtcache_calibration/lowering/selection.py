"""Matches the user's names to a graph: the nodes in `keep_float`, and the tensors in a supplied table."""

import difflib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
import onnx_ir as ir
from blake3 import blake3

from trtcache.errors import InvalidCalibrationError, InvalidOptionsError, listed
from trtcache.graph.summary import TableMatch
from trtcache_calibration.graph.branches import branch_activations
from trtcache_calibration.graph.constants import find_constants
from trtcache_calibration.quantize.layers import CONVOLUTIONS, WEIGHTED_OPERATORS
from trtcache_calibration.tables.text import check_magnitude, table_name


@dataclass(frozen=True)
class MatchedTable:
    scales: dict[str, float]  # by tensor name, in graph order
    match: TableMatch


def select_nodes(aliases: Mapping[ir.Node, set[str]], patterns: Sequence[str]) -> dict[int, str]:
    """Return the selected nodes' names by node index. `aliases` has all names of every node, in graph order."""
    known = set().union(*aliases.values())
    names = sorted(known)
    selected: set[str] = set()
    for pattern in patterns:
        # An exact name wins, because names may hold brackets, which a glob would read as a character set.
        matches = {pattern} if pattern in known else {name for name in names if fnmatchcase(name, pattern)}
        if not matches:
            nearest = difflib.get_close_matches(pattern[:200], names[:10_000], n=3, cutoff=0.3) or names[:3]
            raise InvalidOptionsError(
                f"keep_float has {pattern!r:.200}, which is no node's name and matches none. Give names or globs; "
                f"the model has for example {listed(map(repr, nearest))}."
            )
        selected |= matches
    return {place: node.name or "" for place, (node, own) in enumerate(aliases.items()) if own & selected}


def match_table(model: ir.Model, table: Mapping[str, float]) -> MatchedTable:
    constants = find_constants(model)
    values = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]
    activations = [value.name for value in values if value.name and value not in constants]
    in_branches = [value.name or "" for value in branch_activations(model)]
    if any(table_name(name) in table for name in in_branches):  # Other tables keep the digest that they have had.
        activations += in_branches
    found = {name: table[table_name(name)] for name in activations if table_name(name) in table}
    in_use = _layer_inputs(model, constants)
    _check_belongs(found, in_use, table, {value.name for value in model.graph.inputs})
    for name in in_use:
        if not 0 <= found.get(name, 0) < math.inf:
            raise InvalidCalibrationError(
                f"The calibration table gives tensor {name!r} the scale {found[name]}, and a layer reads that "
                "tensor. Calibrate again, or take its line out to leave the layer unquantized.",
                tensor=name,
            )
    quantized = {*in_use, *_residual_inputs(model)}
    for name, scale in found.items():
        check_magnitude(name, scale, is_quantized=name in quantized)
    scales = {name: scale for name, scale in found.items() if scale >= 0}  # This also drops NaN.
    by_place = np.array([scales.get(name, -1) for name in activations], "<f4")
    return MatchedTable(scales, TableMatch(blake3(by_place.tobytes()).hexdigest(), len(scales), len(table)))


def _layer_inputs(model: ir.Model, constants: set[ir.Value]) -> list[str]:
    names = (
        node.inputs[0].name
        for node in model.graph
        if node.op_type in WEIGHTED_OPERATORS
        and [value in constants for value in node.inputs[:2]] == [False, True]
        and node.inputs[0] is not None
    )
    return list(dict.fromkeys(filter(None, names)))


def _residual_inputs(model: ir.Model) -> Iterator[str | None]:
    """The operands of each Add that follows a convolution. One of them may be quantized as a skip connection."""
    for node in model.graph:
        if node.op_type == "Add" and any(
            it.op_type in (*CONVOLUTIONS, "BatchNormalization") for it in node.predecessors()
        ):
            yield from (value.name for value in node.inputs if value is not None)


def _check_belongs(
    found: Mapping[str, float], in_use: list[str], table: Mapping[str, float], inputs: set[str | None]
) -> None:
    """Refuse a table of another model. One matching name, such as "input", or some unknown names prove nothing."""
    missing = [name for name in in_use if name not in found]
    covers_most_layers = 2 * len(missing) < len(in_use)
    inner = set(in_use) - inputs
    has_no_inner = bool(inner) and inner.isdisjoint(found)
    if not found or has_no_inner or not (covers_most_layers or len(found) == len(table)):
        raise InvalidCalibrationError(
            f"The calibration table is for another model: {len(found)} of its {len(table)} names are tensors of this "
            f"one, and it lacks the inputs of {len(missing)} of {len(in_use)} layers, such as "
            f"{listed(map(repr, missing[:3]))}. Send the table made from this very export, or calibration_data."
        )
