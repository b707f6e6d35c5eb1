"""Variants of a model in lower precision. Each leaves a different set of layers in higher precision."""

from collections import Counter
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

import onnx_ir as ir

from trtcache.accuracy import ScaleChange
from trtcache.errors import listed
from trtcache_calibration.cast.convert import Cast, cast
from trtcache_calibration.cast.simulation import simulate
from trtcache_calibration.graph import operators
from trtcache_calibration.graph.constants import find_constants
from trtcache_calibration.quantize.layers import KEEP_FLOAT
from trtcache_calibration.quantize.prequantized import count_layers
from trtcache_calibration.quantize.quantizer import Quantizer

REPAIR = "repair"


@dataclass(frozen=True)
class Variant:
    model: ir.Model
    layers: int
    layers_lowered: int
    kept: dict[str, str]  # Why each node stays in higher precision, by node name.
    warnings: list[str] = field(default_factory=list)
    is_cast: bool = False
    layers_refined: int = 0
    changed_scales: dict[str, ScaleChange] = field(default_factory=dict)

    def runnable(self) -> ir.Model:
        """Return a model that reproduces the rounding of this variant in ONNX Runtime on the CPU."""
        return simulate(self.model) if self.is_cast else self.model


class Variants(Protocol):
    @property
    def layers(self) -> list[str]:
        """The nodes that a repair may leave in higher precision, in graph order."""

    def without(self, repaired: Collection[str]) -> Variant:
        """Convert all layers but `repaired`."""

    def only(self, layers: Collection[str]) -> ir.Model:
        """Return a runnable model in which only `layers` are converted."""


@dataclass(frozen=True)
class Caster:
    precision: str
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

    def variant(
        self, model: ir.Model, repaired: Collection[str] = (), reported: Container[str] | None = None
    ) -> Variant:
        """If `reported` is given, only the nodes in it are listed as staying in FP32."""
        result = self.cast(model, repaired)
        chosen = dict.fromkeys(repaired, REPAIR) | dict.fromkeys(self.keep_float, KEEP_FLOAT)
        kept = {
            name: chosen.get(name, cause) for name, cause in result.kept.items() if reported is None or name in reported
        }
        warnings = _stay_in_fp32({name: cause for name, cause in kept.items() if name not in chosen})
        return Variant(result.model, result.layers, result.layers_lowered, kept, warnings, is_cast=True)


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
        in_float = self._caster.cast(self._model, computing).kept  # This leaves out integer arithmetic.
        kept_anyway = self._caster.cast(self._model).kept
        return [name for name in computing if name in in_float and name not in kept_anyway]

    def without(self, repaired: Collection[str]) -> Variant:
        return self._caster.variant(self._model, repaired)

    def only(self, layers: Collection[str]) -> ir.Model:
        return simulate(self._caster.cast(self._model, set(self.layers).difference(layers)).model)


class QuantizedVariants:
    """With a `remainder`, all that is not quantized is cast, including the layers that a repair leaves out."""

    def __init__(self, model: ir.Model, quantizer: Quantizer, remainder: Caster | None) -> None:
        self._nodes = {node.name or "" for node in model.graph.all_nodes()}
        self._quantizer = quantizer
        self._remainder = remainder
        self.layers = quantizer.layers

    def without(self, repaired: Collection[str]) -> Variant:
        quantizer, quantized = self._quantizer, set(self.layers).difference(repaired)
        variant = Variant(
            quantizer.quantize(quantized),
            len(self.layers) + len(quantizer.kept),
            len(quantized),
            quantizer.kept | dict.fromkeys(repaired, REPAIR),
            quantizer.warnings,
            layers_refined=len(quantized & quantizer.refined),
            changed_scales=quantizer.changed_scales(quantized),
        )
        return _with_remainder(variant, self._remainder, self._nodes)

    def only(self, layers: Collection[str]) -> ir.Model:
        return self._quantizer.quantize(layers)


def prequantized_variant(model: ir.Model, remainder: Caster | None) -> Variant:
    return _with_remainder(Variant(model, *count_layers(model), {}), remainder, None)


def _with_remainder(quantized: Variant, remainder: Caster | None, reported: Container[str] | None) -> Variant:
    if remainder is None:
        return quantized
    rest = remainder.variant(quantized.model, reported=reported)
    warnings = quantized.warnings + rest.warnings
    return replace(quantized, model=rest.model, kept=rest.kept | quantized.kept, warnings=warnings, is_cast=True)


def _stay_in_fp32(causes: Mapping[str, str]) -> list[str]:
    """One line is enough, because nearly every model has such nodes."""
    if not causes:
        return []
    subject = "1 node stays" if len(causes) == 1 else f"Each of {len(causes)} nodes stays"
    (commonest, _), *others = Counter(causes.values()).most_common()
    if others:
        return [f"{subject} in FP32, most often because {commonest}. accuracy.kept_float_reasons lists them."]
    return [f"{subject} in FP32 because {commonest}: {listed(map(repr, causes))}."]


def _is_embedding(node: ir.Node, constants: set[ir.Value]) -> bool:
    return node.op_type == "Gather" and node.inputs[0] in constants
