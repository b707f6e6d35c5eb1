"""Trying changes to a request on the whole model, so that an error recommends only what has built."""

import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from trtcache.capabilities import Feature, numbers
from trtcache.errors import listed
from trtcache.options import BuilderOptions, Profile, ShapeRange
from trtcache.target import Target
from trtcache_calibration.cast.convert import cast
from trtcache_service.build.context import BuildContext
from trtcache_service.build.model.io_casts import IoCasts
from trtcache_service.build.partition.build_check import Precision16
from trtcache_service.build.tensorrt.trial_process import BuildFault, BuildSettings

_DEFAULTS = BuilderOptions()


@dataclass(frozen=True)
class Variant:
    """A request as TensorRT is given it. The model is lowered, but its inputs and outputs have their own types."""

    model: ir.Model
    builder: BuilderOptions
    target: Target
    profiles: list[Profile]


class Remedies:
    """`model` is the one that failed to build."""

    def __init__(self, context: BuildContext, model: ir.Model) -> None:
        spec = context.job.spec
        self._context = context
        self.asked = Variant(model, spec.builder, spec.engine_target, spec.profiles)

    def fault(self, variant: Variant) -> BuildFault | None:
        boundary = IoCasts.of(self._context.loaded.model, variant.builder)
        settings = BuildSettings(variant.target, variant.builder, variant.profiles, boundary.layouts())
        return self._context.trials.build(ir.to_proto(boundary.retyped(variant.model)), settings)

    def builder_options(self) -> list[str]:
        """The options without which the model builds: one if that is enough, and otherwise all that are set."""
        names = list(self.asked.builder.model_dump(exclude_defaults=True))
        for tried in [*([name] for name in names), *([names] if len(names) > 1 else [])]:
            builder = self.asked.builder.model_copy(update={name: getattr(_DEFAULTS, name) for name in tried})
            if self.fault(replace(self.asked, builder=builder)) is None:
                return tried
        return []

    def builds_at_fixed_sizes(self) -> bool:
        """Whether it builds once each profile's min and max are its opt."""
        fixed = [
            {name: ShapeRange(min=it.optimum, opt=it.optimum, max=it.optimum) for name, it in profile.items()}
            for profile in self.asked.profiles
        ]
        return fixed != self.asked.profiles and self.fault(replace(self.asked, profiles=fixed)) is None

    def lowest_compute_capability(self) -> str | None:
        """The lowest that it builds for, if the request names a lower one."""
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
        """A sentence with the first change of precision that builds. `culprits` are nodes that fail once lowered."""
        context = self._context
        for words, model, precision, keep_float in self._precision_changes(culprits):
            with tempfile.TemporaryDirectory(dir=context.scratch) as scratch:
                if precision:
                    root = context.store.layout.root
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
        """The words for each, the model to start from, and how to cast that. The smallest changes come first."""
        loaded, lowering = self._context.loaded, self._context.job.spec.lowering
        original, kept = loaded.model, loaded.keep_float
        asked = lowering.precision if lowering else "fp32"
        if asked == "fp16" or asked == "bf16":
            if culprits:
                yield f"{listed(map(repr, culprits))} in keep_float", original, asked, [*kept, *culprits]
            if kept:
                yield "no keep_float", original, asked, ()
        elif lowering and lowering.remainder == "fp32":
            yield "remainder fp16", self.asked.model, "fp16", kept
        if asked != "fp16":
            yield "precision fp16", original, "fp16", kept
        if asked != "bf16" and self._context.backend.has(Feature.BF16):
            yield "precision bf16", original, "bf16", kept
        if lowering:
            yield "precision fp32", original, None, ()
