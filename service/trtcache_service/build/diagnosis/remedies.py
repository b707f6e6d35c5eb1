"""Tries variations of a failed request on the whole model, so that errors recommend only changes that really build."""

import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from trtcache.capabilities import Feature, numbers
from trtcache.errors import listed
from trtcache.options import BuilderOptions, Profile, ShapeRange
from trtcache.precisions import PRECISIONS, RequestedPrecision
from trtcache.target import Target
from trtcache_calibration.cast.convert import cast
from trtcache_service.build.model.io_casts import IoCasts
from trtcache_service.build.partition.build_check import Precision16
from trtcache_service.build.steps.context import BuildContext
from trtcache_service.build.tensorrt.trial_process import BuildFault, BuildSettings

_DEFAULTS = BuilderOptions()


@dataclass(frozen=True)
class Variant:
    """The inputs of one trial build.

    The model has already been converted to its precision, but the requested input and output formats are not applied
    yet.
    """

    model: ir.Model
    builder: BuilderOptions
    target: Target
    profiles: list[Profile]


class Remedies:
    """Searches for a change to a request that makes it build. `model` is the model that failed to build."""

    def __init__(self, context: BuildContext, model: ir.Model) -> None:
        spec = context.job.spec
        self._context = context
        self.asked = Variant(model, spec.builder, spec.engine_target, spec.profiles)

    def fault(self, variant: Variant) -> BuildFault | None:
        """Runs a trial build of `variant`, and returns its failure, or None if it builds."""
        io_casts = IoCasts.of(self._context.loaded.model, variant.builder)
        settings = BuildSettings(variant.target, variant.builder, variant.profiles, io_casts.layouts())
        return self._context.trials.build(ir.to_proto(io_casts.retyped(variant.model)), settings)

    def builder_options(self) -> list[str]:
        """Returns the builder options whose removal makes the model build, or an empty list if removal does not help.

        Each option is tried by itself first, and then all the options that the request sets.
        """
        names = list(self.asked.builder.model_dump(exclude_defaults=True))
        for tried in [*([name] for name in names), *([names] if len(names) > 1 else [])]:
            builder = self.asked.builder.model_copy(update={name: getattr(_DEFAULTS, name) for name in tried})
            if self.fault(replace(self.asked, builder=builder)) is None:
                return tried
        return []

    def builds_at_fixed_sizes(self) -> bool:
        """Returns whether the model builds when each profile's min and max shapes are set to its opt shapes.

        If the shapes are fixed already, this returns False without building.
        """
        fixed = [
            {name: ShapeRange(min=it.optimum, opt=it.optimum, max=it.optimum) for name, it in profile.items()}
            for profile in self.asked.profiles
        ]
        return fixed != self.asked.profiles and self.fault(replace(self.asked, profiles=fixed)) is None

    def lowest_compute_capability(self) -> str | None:
        """Returns the lowest compute capability, above the lowest requested one, that the model builds for, or None."""
        choice, named = self._context.backend.choice, self.asked.target.compute_capability
        if not (named and choice.has(Feature.CHOSEN_CAPABILITIES)):
            return None
        available = choice.sources[0].compute_capability
        for lowest in (it for it in sorted(available, key=numbers) if numbers(it) > min(map(numbers, named))):
            kept = [lowest, *(it for it in named if numbers(it) > numbers(lowest))]
            target = self.asked.target.model_copy(update={"compute_capability": kept})
            if self.fault(replace(self.asked, target=target)) is None:
                return lowest
        return None

    def precision(self, culprits: Collection[str] = ()) -> str | None:
        """Returns a sentence that recommends the smallest precision change that builds, or None if none does.

        `culprits` names the nodes that fail after conversion to lower precision.
        """
        context = self._context
        for words, model, precision, keep_float in self._precision_changes(culprits):
            with tempfile.TemporaryDirectory(dir=context.scratch) as scratch:
                if precision:
                    root = context.store.root
                    result = cast(
                        model, precision, ranges=None, keep_float=keep_float, weights_dir=root, scratch=Path(scratch)
                    )
                    if not result.layers_lowered:
                        continue
                    model = result.model
                if self.fault(replace(self.asked, model=model)) is None:
                    return f"The model builds with {words}."
        return None

    def _precision_changes(
        self, culprits: Collection[str]
    ) -> Iterator[tuple[str, ir.Model, Precision16 | None, Collection[str]]]:
        """Yields the precision changes to try, smallest first.

        Each is a tuple of a description, the model to start from, the precision to cast to, and the nodes to keep in
        FP32.
        """
        loaded, lowering = self._context.loaded, self._context.job.spec.lowering
        original, kept = loaded.model, loaded.keep_float
        asked: RequestedPrecision = lowering.precision if lowering else "fp32"
        if asked == "fp16" or asked == "bf16":
            if culprits:
                yield f"{listed(map(repr, culprits))} in keep_float", original, asked, [*kept, *culprits]
            if kept:
                yield "no keep_float", original, asked, ()
        elif lowering and lowering.remainder == "fp32":
            yield "remainder fp16", self.asked.model, "fp16", kept
        if asked != "fp16":
            yield "precision fp16", original, "fp16", kept
        if asked != "bf16" and self._context.backend.has(PRECISIONS["bf16"].requirement):
            yield "precision bf16", original, "bf16", kept
        if lowering:
            yield "precision fp32", original, None, ()
