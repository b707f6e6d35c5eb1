"""Lowers a model's precision, checks what that did to its outputs, and repairs it if need be."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from trtcache.accuracy import Accuracy, DataName
from trtcache.errors import AccuracyNotMetError, InvalidOptionsError, listed
from trtcache.options import AccuracyOptions
from trtcache_calibration.accuracy.evaluation import Checker, Measurement, misses
from trtcache_calibration.data.datasets import Dataset
from trtcache_calibration.lowering.repair import Attempt, repair
from trtcache_calibration.lowering.sensitivity import Ranking
from trtcache_calibration.lowering.variants import (
    Caster,
    CastVariants,
    Int8Variants,
    Variant,
    Variants,
    prequantized_variant,
)
from trtcache_calibration.quantize.insert import Quantizer

Step = Literal["lower", "check", "repair"]

_WORST_NAMED = 5
_TRIALS_AT_HALF = 30  # how long a repair takes is not known beforehand, so its progress only nears 1


@dataclass(frozen=True)
class Lowering:
    model: ir.Model
    accuracy: Accuracy
    warnings: list[str]


def lower(
    model: ir.Model,
    *,
    precision: Literal["fp16", "bf16", "int8"],
    remainder: Literal["fp32", "fp16"],
    table: Mapping[str, float] | None,
    ranges: Mapping[str, float] | None,
    keep_float: Collection[str],
    check: Dataset | None,
    limits: AccuracyOptions,
    data_name: DataName,
    weights_dir: Path,
    scratch: Path,
    on_progress: Callable[[Step, float], None],
) -> Lowering:
    """`model` is not changed. For int8 without a `table`, its own Q/DQ nodes are used.

    The result may have weights in `scratch`, an empty folder inside `weights_dir`: keep it until the engine is built.
    """
    on_progress("lower", 0)
    caster = Caster("fp16" if precision == "int8" else precision, ranges, frozenset(keep_float), weights_dir, scratch)
    rest = caster if remainder == "fp16" else None
    variants: Variants | None = None
    if precision != "int8":
        variants = CastVariants(model, caster)
    elif table is not None:
        variants = Int8Variants(Quantizer(model, table, caster.keep_float), rest)
    variant = variants.without(()) if variants else prequantized_variant(model, rest)
    label = precision.upper()
    if precision != "int8" and variant.layers and not variant.layers_lowered:
        why = " ".join(variant.warnings) or "keep_float names every layer."
        raise InvalidOptionsError(f"Nothing in this model can run in {label}. {why} Use fp32.")
    on_progress("lower", 1)

    if variants is None and rest is None:
        return _unchecked(variant, "The model came already quantized, so there is no float model to compare it with.")
    if check is None:
        return _unchecked(variant, "Give validation_data to have it compared with the original.")
    spill = scratch / "original-outputs"
    try:
        checker = Checker(model, check, data_name, weights_dir, spill, lambda done: on_progress("check", done / 2))
        measurement = checker.measure(variant.runnable(), lambda done: on_progress("check", (1 + done) / 2))
        first = result = Attempt(variant, measurement.comparison)
        if misses(first.comparison, limits) and limits.on_miss != "warn":
            miss = _Miss(model, variants, checker, limits, weights_dir, on_progress, f"In {label}, on {data_name},")
            result = miss.resolve(first, measurement)
    finally:
        spill.unlink(missing_ok=True)
    return _checked(first, result, limits, label, data_name, check.samples)


@dataclass
class _Miss:
    """What happens once the limits are missed."""

    model: ir.Model
    variants: Variants | None
    checker: Checker
    limits: AccuracyOptions
    weights_dir: Path
    on_progress: Callable[[Step, float], None]
    opening: str
    trials: float = 0

    def resolve(self, first: Attempt, measurement: Measurement) -> Attempt:
        variants = self.variants
        if variants is None or not variants.layers:
            raise self._error(first, [], "Leave the rest of the model in fp32")
        self.on_progress("repair", 0)
        feeds = self.checker.trial_feeds(measurement)
        ranking = Ranking(self.model, variants, feeds, self.checker.outputs, self.weights_dir, self._advance)
        if self.limits.on_miss == "fail":
            remedy = "Name them in keep_float, set accuracy.on_miss to repair"
            raise self._error(first, ranking.worst(_WORST_NAMED), remedy)

        def attempt(repaired: list[str]) -> Attempt:
            variant = variants.without(repaired)
            comparison = self.checker.measure(variant.runnable(), lambda _: self._advance(0)).comparison
            self._advance()
            return Attempt(variant, comparison)

        best = repair(first, attempt, ranking, len(variants.layers), self.limits)
        if misses(best.comparison, self.limits) or not best.variant.layers_lowered:
            remedy = "No repair that leaves a layer in that precision meets the limits. Use a higher precision"
            raise self._error(first, ranking.worst(_WORST_NAMED), remedy)
        self.on_progress("repair", 1)
        return best

    def _advance(self, trials: int = 1) -> None:
        self.trials += trials
        self.on_progress("repair", self.trials / (self.trials + _TRIALS_AT_HALF))

    def _error(self, first: Attempt, worst: list[str], remedy: str) -> AccuracyNotMetError:
        blame = f"The layers that do the most harm, worst first: {listed(map(repr, worst))}. " if worst else ""
        return AccuracyNotMetError(
            f"{self.opening} {listed(misses(first.comparison, self.limits) or [], '; ')} (simulated on the CPU). "
            f"{blame}{remedy}, lower the limit, or set accuracy.on_miss to warn.",
            nodes=worst,
            cosine=first.comparison.cosine,
            top1_agreement=first.comparison.top1_agreement,
        )


def _unchecked(variant: Variant, why: str) -> Lowering:
    warning = f"The accuracy of this engine is unchecked. {why}"
    return Lowering(variant.model, _accuracy(variant), [warning, *variant.warnings])


def _accuracy(variant: Variant) -> Accuracy:
    return Accuracy(
        checked=False,
        layers=variant.layers,
        layers_lowered=variant.layers_lowered,
        kept_float=list(variant.kept),
        kept_float_reasons=variant.kept,
    )


def _checked(
    first: Attempt, result: Attempt, limits: AccuracyOptions, label: str, data_name: DataName, samples: int
) -> Lowering:
    variant, comparison = result.variant, result.comparison
    if comparison.cosine is None and comparison.top1_agreement is None:
        return _unchecked(variant, f"On {data_name} its outputs hold no numbers to compare.")
    missed = misses(comparison, limits)
    warnings = list(variant.warnings)
    if missed:
        warnings.insert(
            0,
            f"In {label}, on {data_name}, {listed(missed, '; ')} (simulated on the CPU). "
            "Set accuracy.on_miss to repair to leave the most sensitive layers in float.",
        )
    if limits.min_top1_agreement is not None and comparison.top1_agreement is None:
        warnings.append("accuracy.min_top1_agreement was not applied: no output has one vector of scores per sample.")
    measured = {
        "checked": True,
        "met": None if missed is None else not missed,
        "cosine": comparison.cosine,
        "top1_agreement": comparison.top1_agreement,
        "cosine_before_repair": None if result is first else first.comparison.cosine,
        "measured_on": "onnxruntime-cpu",
        "data": data_name,
        "samples": samples,
        "outputs": comparison.report(),
    }
    return Lowering(variant.model, _accuracy(variant).model_copy(update=measured), warnings)
