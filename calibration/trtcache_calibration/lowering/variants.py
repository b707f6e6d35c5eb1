"""A model in lower precision, in variants that each leave different layers in float."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, Protocol

import onnx_ir as ir

from trtcache_calibration.cast.convert import Cast, cast
from trtcache_calibration.cast.simulation import simulate
from trtcache_calibration.graph import operators
from trtcache_calibration.graph.constants import find_constants
from trtcache_calibration.quantize.insert import Quantizer
from trtcache_calibration.quantize.layers import KEEP_FLOAT, stays_float
from trtcache_calibration.quantize.prequantized import count_layers

REPAIR = "repair"


@dataclass(frozen=True)
class Variant:
    model: ir.Model
    layers: int
    layers_lowered: int
    kept: dict[str, str]  # the reason, by node name
    warnings: list[str] = field(default_factory=list)
    is_cast: bool = False

    def runnable(self) -> ir.Model:
        """What shows its rounding in ONNX Runtime on the CPU."""
        return simulate(self.model) if self.is_cast else self.model


class Variants(Protocol):
    @property
    def layers(self) -> list[str]:
        """The nodes that a repair may leave in float, in graph order."""

    def without(self, repaired: Collection[str]) -> Variant:
        """Everything lowered but `repaired`."""

    def only(self, layers: Collection[str]) -> ir.Model:
        """A runnable copy in which nothing but `layers` is lowered."""


@dataclass(frozen=True)
class Caster:
    precision: Literal["fp16", "bf16"]
    ranges: Mapping[str, float] | None
    keep_float: frozenset[str]
    weights_dir: Path
    scratch: Path

    def cast(self, model: ir.Model, also_kept: Collection[str] = ()) -> Cast:
        return cast(
            model,
            self.precision,
            ranges=self.ranges,
            keep_float=self.keep_float.union(also_kept),
            weights_dir=self.weights_dir,
            scratch=self.scratch,
        )

    def variant(self, model: ir.Model, repaired: Collection[str] = ()) -> Variant:
        result = self.cast(model, repaired)
        chosen = dict.fromkeys(repaired, REPAIR) | dict.fromkeys(self.keep_float, KEEP_FLOAT)
        by_cause: dict[str, list[str]] = {}
        for name, cause in result.kept.items():
            if name not in chosen:
                by_cause.setdefault(cause, []).append(repr(name))
        return Variant(
            result.model,
            result.layers,
            result.layers_lowered,
            {name: chosen.get(name, cause) for name, cause in result.kept.items()},
            [stays_float(names, cause) for cause, names in by_cause.items()],
            is_cast=True,
        )


class CastVariants:
    def __init__(self, model: ir.Model, caster: Caster) -> None:
        self._model = model
        self._caster = caster

    @cached_property
    def layers(self) -> list[str]:
        constants = find_constants(self._model)
        follow_neighbours = operators.QUANTIZERS | operators.SHAPE_READERS | operators.CASTS | operators.SOURCES
        computing = [
            node.name or ""
            for node in self._model.graph.all_nodes()
            if not constants.issuperset(node.outputs)
            and operators.operator(node) not in follow_neighbours
            and (operators.operator(node) not in operators.MOVERS or _is_embedding(node, constants))
        ]
        in_float = self._caster.cast(self._model, computing).kept  # integer arithmetic is not reported
        kept_anyway = self._caster.cast(self._model).kept
        return [name for name in computing if name in in_float and name not in kept_anyway]

    def without(self, repaired: Collection[str]) -> Variant:
        return self._caster.variant(self._model, repaired)

    def only(self, layers: Collection[str]) -> ir.Model:
        return simulate(self._caster.cast(self._model, set(self.layers).difference(layers)).model)


class Int8Variants:
    """With a `remainder`, what is not INT8 is cast, and so are the layers that a repair takes out of INT8."""

    def __init__(self, quantizer: Quantizer, remainder: Caster | None) -> None:
        self._quantizer = quantizer
        self._remainder = remainder
        self.layers = quantizer.layers

    def without(self, repaired: Collection[str]) -> Variant:
        quantizer, lowered = self._quantizer, set(self.layers).difference(repaired)
        kept = quantizer.kept | dict.fromkeys(repaired, REPAIR)
        layers = len(self.layers) + len(quantizer.kept)
        variant = Variant(quantizer.quantize(lowered), layers, len(lowered), kept, quantizer.warnings)
        return _with_remainder(variant, self._remainder)

    def only(self, layers: Collection[str]) -> ir.Model:
        return self._quantizer.quantize(layers)


def prequantized_variant(model: ir.Model, remainder: Caster | None) -> Variant:
    return _with_remainder(Variant(model, *count_layers(model), {}), remainder)


def _with_remainder(int8: Variant, remainder: Caster | None) -> Variant:
    if remainder is None:
        return int8
    rest = remainder.variant(int8.model)
    warnings = int8.warnings + rest.warnings
    return Variant(rest.model, int8.layers, int8.layers_lowered, rest.kept | int8.kept, warnings, is_cast=True)


def _is_embedding(node: ir.Node, constants: set[ir.Value]) -> bool:
    return node.op_type == "Gather" and node.inputs[0] in constants
