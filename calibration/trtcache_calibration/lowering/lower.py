"""Converts a model to lower precision, checks what that did to its outputs, and repairs it if necessary."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from trtcache.accuracy import Accuracy, DataName
from trtcache.errors import AccuracyNotMetError, InvalidOptionsError, listed
from trtcache.options import AccuracyOptions
from trtcache.precisions import PRECISIONS
from trtcache_calibration.accuracy.evaluation import Checker
from trtcache_calibration.data.datasets import Dataset
from trtcache_calibration.lowering import report
from trtcache_calibration.lowering.repair import Attempt, repair
from trtcache_calibration.lowering.sensitivity import Ranking
from trtcache_calibration.lowering.variants import (
    Caster,
    CastVariants,
    QuantizedVariants,
    Variant,
    Variants,
    prequantized_variant,
)
from trtcache_calibration.quantize.prequantized import is_quantized
from trtcache_calibration.quantize.quantizer import Quantizer

Step = Literal["lower", "check", "repair"]
OnProgress = Callable[[Step, float], None]

_WORST_NAMED = 5
_FEW_LAYERS = 0.04  # As a share of all layers.
_TRIALS_AT_HALF = 30  # The length of a repair is not known in advance. Its progress is 0.5 after this many trials.
# If scales or weights are fitted to the checked data, every fourth batch is left out of the fitting.
_HELD_OUT_STEP, _FEWEST_BATCHES_TO_HOLD_OUT = 4, 16


@dataclass(frozen=True)
class Lowering:
    model: ir.Model
    accuracy: Accuracy
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """What to convert a model to."""

    precision: str
    remainder: str = "fp32"
    # The scales to quantize with; empty for a weights-only precision. None keeps the Q/DQ nodes that the model has.
    table: Mapping[str, float] | None = None
    ranges: Mapping[str, float] | None = None  # The largest magnitude of each activation, to foresee overflow.
    keep_float: Collection[str] = ()
    fit_data: Dataset | None = None  # The samples to which smoothing and the weights' rounding are fitted.
    smoothing: bool = False
    block_size: int = 64


@dataclass(frozen=True, kw_only=True)
class Check:
    """What to compare the converted model with."""

    data: Dataset  # The same object as `fit_data` if the samples are the same.
    data_name: DataName
    limits: AccuracyOptions
    reference: ir.Model | None = None  # The float model that an already quantized model came from.


def lower(
    model: ir.Model,
    conversion: Conversion,
    check: Check | None,
    weights_dir: Path,
    scratch: Path,
    on_progress: OnProgress,
) -> Lowering:
    """`model` is not changed.

    The result may have weights in `scratch`, an empty folder inside `weights_dir`. Keep it until the engine is built.
    """
    with ExitStack() as cleanup:
        on_progress("lower", 0)
        converter = _Converter(model, conversion, check, weights_dir, scratch)
        if converter.quantizer:
            cleanup.callback(converter.quantizer.close)
        variant = converter.first_variant(lambda done: on_progress("lower", done))
        on_progress("lower", 1)
        if not variant.is_cast and not converter.variants and not (check and check.reference):
            why = "The model came already quantized. Give the float model as reference_model, with validation_data."
            return Lowering(variant.model, *report.unchecked(variant, why))
        if check is None:
            why = "Give validation_data to have it compared with the original."
            return Lowering(variant.model, *report.unchecked(variant, why))

        spill = scratch / "original-outputs"
        cleanup.callback(spill.unlink, missing_ok=True)
        reference = check.reference or model
        _require_same_interface(model, reference)
        checker = Checker(
            model,
            reference,
            check.data,
            check.data_name,
            weights_dir,
            spill,
            lambda done: on_progress("check", done / 2),
        )
        held_out = converter.held_out if converter.is_fitted else ()
        measurement = checker.measure(variant.runnable(), held_out, lambda done: on_progress("check", (1 + done) / 2))
        first = Attempt(variant, measurement)
        result = _Repairer(converter, checker, check, on_progress).resolve(first)

    compared_with = (
        "reference_model" if check.reference else "quantized_model" if is_quantized(model) else "float_model"
    )
    accuracy, warnings = report.checked(
        first, result, check.limits, converter.label, check.data_name, check.data.samples, compared_with
    )
    if converter.quantizer and conversion.remainder == "fp32":
        warnings += report.suggest_fp16_remainder(result.variant.model)
    return Lowering(result.variant.model, accuracy, warnings)


class _Converter:
    """Sets up the cast or the quantizer that a conversion asks for."""

    def __init__(
        self, model: ir.Model, conversion: Conversion, check: Check | None, weights_dir: Path, scratch: Path
    ) -> None:
        self.model, self.conversion, self.weights_dir = model, conversion, weights_dir
        self.label = conversion.precision.upper()
        self.quantizer: Quantizer | None = None
        self.variants: Variants | None = None
        self.is_fitted = False
        batches = check.data.batch_count if check and check.data is conversion.fit_data else 0
        self.held_out = range(_HELD_OUT_STEP - 1, batches * (batches >= _FEWEST_BATCHES_TO_HOLD_OUT), _HELD_OUT_STEP)

        self._quantizes = PRECISIONS[conversion.precision].is_quantized
        cast_to = conversion.remainder if self._quantizes else conversion.precision
        keep_float = frozenset(conversion.keep_float)
        self._caster = (
            Caster(cast_to, conversion.ranges, keep_float, weights_dir, scratch) if cast_to != "fp32" else None
        )
        if self._quantizes and conversion.table is not None:
            self.quantizer = Quantizer(
                model,
                conversion.precision,
                conversion.table,
                keep_float=keep_float,
                block_size=conversion.block_size,
                weights_dir=weights_dir,
                scratch=scratch,
            )
            self.variants = QuantizedVariants(model, self.quantizer, self._caster)
        elif self._caster and not self._quantizes:
            self.variants = CastVariants(model, self._caster)

    def first_variant(self, on_progress: Callable[[float], None]) -> Variant:
        if self.variants is None:
            return prequantized_variant(self.model, self._caster)
        if (quantizer := self.quantizer) and self.conversion.fit_data:
            if self.conversion.smoothing:
                quantizer.sample(self.conversion.fit_data, self.held_out, lambda done: on_progress(0.4 * done))
                quantizer.smooth(lambda done: on_progress(0.4 + 0.2 * done))
                self.is_fitted = bool(quantizer.changed_scales(quantizer.layers))
            # If only weights are quantized, better rounding is always worth its time.
            if quantizer.format.is_weights_only:
                self.refine(lambda done: on_progress(0.6 + 0.3 * done))
        variant = self.variants.without(())
        if not self._quantizes and variant.layers and not variant.layers_lowered:
            why = " ".join(variant.warnings) or "keep_float names every layer."
            raise InvalidOptionsError(f"Nothing in this model can run in {self.label}. {why} Use fp32.")
        return variant

    def refine(self, on_progress: Callable[[float], None]) -> bool:
        """Fit the weights and biases to the data. Return False if that cannot be done, or has been done."""
        quantizer, data = self.quantizer, self.conversion.fit_data
        if quantizer is None or data is None or quantizer.refined:
            return False
        if not quantizer.has_samples:
            quantizer.sample(data, self.held_out, lambda done: on_progress(done / 2))
        quantizer.refine(lambda done: on_progress((1 + done) / 2))
        self.is_fitted |= bool(quantizer.refined)
        return bool(quantizer.refined)


class _Repairer:
    """Does what `accuracy.on_miss` asks for: first better weights, then fewer layers in the lower precision."""

    def __init__(self, converter: _Converter, checker: Checker, check: Check, on_progress: OnProgress) -> None:
        self._converter, self._checker, self._check, self._on_progress = converter, checker, check, on_progress
        self._trials = 0

    def resolve(self, first: Attempt) -> Attempt:
        converter, limits = self._converter, self._check.limits
        is_missed = bool(first.measurement.misses(limits))
        # Smoothing is fitted to samples as a repair is, so its result needs the same margin for unseen inputs.
        lacks_margin = converter.is_fitted and limits.on_miss == "repair" and first.measurement.excess(limits) > 1
        if limits.on_miss == "warn" or not (is_missed or lacks_margin):
            return first
        self._refuse_hopeless(first)
        self._on_progress("repair", 0)
        if limits.on_miss == "fail":
            remedy = "Name them in keep_float, set accuracy.on_miss to repair"
            raise self._error(first, self._ranking(first).worst(_WORST_NAMED), remedy)

        best = self._if_better(first, self._refine)
        # Smoothing suits the calibration data more closely than the table does, which hurts if that data is unusual.
        if best.measurement.misses(limits) and best.variant.changed_scales:
            best = self._if_better(best, self._use_table)
        if best.measurement.excess(limits) > 1:
            best = self._leave_out_layers(first, best)
        self._on_progress("repair", 1)
        return best

    def _if_better(self, best: Attempt, change: Callable[[Quantizer], bool]) -> Attempt:
        """Change the quantizer and check the result. Undo the change unless it helps."""
        if (quantizer := self._converter.quantizer) is None:
            return best
        before = quantizer.save()
        if not change(quantizer):
            return best
        attempt, limits = self._attempt(()), self._check.limits
        new, old = ((bool(it.measurement.misses(limits)), it.measurement.excess(limits)) for it in (attempt, best))
        if new < old:
            return attempt
        quantizer.restore(before)
        return best

    def _refine(self, _: Quantizer) -> bool:
        return self._converter.refine(lambda _: self._advance(0))

    def _use_table(self, quantizer: Quantizer) -> bool:
        quantizer.reset()
        if quantizer.format.is_weights_only:
            self._refine(quantizer)
        return True

    def _refuse_hopeless(self, first: Attempt) -> None:
        """A repair cannot undo what an already quantized model has lost."""
        converter, limits = self._converter, self._check.limits
        if self._check.reference:
            uploaded = (
                self._checker.measure(converter.model, (), lambda _: None)
                if first.variant.model is not converter.model
                else None
            )
            if uploaded is None or uploaded.misses(limits):
                remedy = "The uploaded model itself is that far from reference_model. Send the float model instead"
                raise self._error(first, [], remedy)
        if converter.variants is None or not converter.variants.layers:
            raise self._error(first, [], "Leave the rest of the model in fp32")

    def _leave_out_layers(self, first: Attempt, start: Attempt) -> Attempt:
        variants, limits = self._converter.variants, self._check.limits
        assert variants is not None
        budgets = [len(variants.layers) - 1]
        if self._converter.is_fitted:  # A few layers are enough if they meet the limits, even without the full margin.
            budgets.insert(0, int(_FEW_LAYERS * len(variants.layers)))
        if budgets[0] == 0 and not start.measurement.misses(limits):
            return start
        ranking, attempt = self._ranking(start), cache(self._attempt)
        for most in budgets:
            result = repair(start, attempt, ranking, most, limits)
            if result.best.variant.layers_lowered and not result.best.measurement.misses(limits):
                return result.best
        finding = "No repair that leaves a layer in that precision meets the limits."
        if result.stopped_at is not None:
            finding = (
                f"No repair was found: the search stopped, because leaving up to {result.stopped_at} of "
                f"{len(variants.layers)} layers in higher precision barely helped."
            )
        is_mixed = self._converter.quantizer and self._converter.conversion.remainder != "fp32"
        remedy = f"{finding} {'Set remainder to fp32, use' if is_mixed else 'Use'} a higher precision"
        raise self._error(first, ranking.worst(_WORST_NAMED), remedy)

    def _attempt(self, repaired: tuple[str, ...]) -> Attempt:
        converter = self._converter
        assert converter.variants is not None
        variant = converter.variants.without(repaired)
        held_out = converter.held_out if converter.is_fitted else ()
        measurement = self._checker.measure(variant.runnable(), held_out, lambda _: self._advance(0))
        self._advance()
        return Attempt(variant, measurement)

    def _ranking(self, attempt: Attempt) -> Ranking:
        converter, feeds = self._converter, self._checker.trial_feeds(attempt.measurement)
        assert converter.variants is not None
        return Ranking(
            converter.model, converter.variants, feeds, self._checker.outputs, converter.weights_dir, self._advance
        )

    def _advance(self, trials: int = 1) -> None:
        self._trials += trials
        self._on_progress("repair", self._trials / (self._trials + _TRIALS_AT_HALF))

    def _error(self, first: Attempt, worst: list[str], remedy: str) -> AccuracyNotMetError:
        finding = report.describe_miss(first, self._check.limits, self._converter.label, self._check.data_name)
        blame = f"The layers that do the most harm, worst first: {listed(map(repr, worst))}. " if worst else ""
        comparison = first.measurement.comparison
        return AccuracyNotMetError(
            f"{finding} {blame}{remedy}, lower the limit, or set accuracy.on_miss to warn.",
            nodes=worst,
            cosine=comparison.cosine,
            top1_agreement=comparison.top1_agreement,
        )


def _require_same_interface(model: ir.Model, reference: ir.Model) -> None:
    own, other = ({it.name for it in each.graph.inputs if not it.is_initializer()} for each in (model, reference))
    faults = [f"input {name!r} is in only one of them" for name in sorted(map(str, own ^ other))]
    outputs = {value.name for value in reference.graph.outputs}
    faults += [f"reference_model has no output {it.name!r}" for it in model.graph.outputs if it.name not in outputs]
    if faults:
        raise InvalidOptionsError(
            f"The model cannot be compared with reference_model: {listed(faults, '; ')}. "
            "Give the float model that this model was quantized from."
        )
