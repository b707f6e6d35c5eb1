"""Comparing two build specs, to say in the words of a request why their keys differ."""

from collections.abc import Iterable, Iterator
from typing import Any

from trtcache.errors import listed
from trtcache.explain import Difference, Miss
from trtcache.keys.specs import BuildSpec, DataSpec
from trtcache.options import DEFAULT_MIN_NODES, AccuracyOptions
from trtcache.precisions import PRECISIONS

_DATA_MEMBERS = ("batch_size", "preprocess")
_GPU_MEMBERS = ("gpu", "sm_count")
_RESOLVED_OPTIONS = ("precision", "profiles", "builder", "embed_plugins", "fold_constants", "partition")


def differences(old: BuildSpec, new: BuildSpec) -> list[Difference]:
    """List what differs between two specs. The list is empty exactly if their keys are equal."""
    if old.key == new.key:
        return []
    found = []
    if old.graph_hash != new.graph_hash:
        same_structure = old.structure is not None and old.structure == new.structure
        found.append(Difference(what="weights" if same_structure else "graph", was=old.graph_hash, now=new.graph_hash))
    before, after = dict(_facts(old)), dict(_facts(new))
    # If the precisions differ, an option that applies to only one of them is not listed as a second difference.
    names = before.keys() & after.keys() if old.precision != new.precision else before.keys() | after.keys()
    if old.precision != new.precision or old.graph_hash != new.graph_hash or bool(old.feeds()) != bool(new.feeds()):
        names -= {"trtcache"}  # The versions depend on these too, so they may differ without an upgrade.
    for name in (name for name in before | after if name in names and before.get(name) != after.get(name)):
        was, now = map(_kept_nodes, (old, new)) if name == "keep_float" else (before.get(name), after.get(name))
        found.append(Difference(what=name, was=was, now=now))
    if not found and old.key_parts.get("names") != new.key_parts.get("names"):
        found.append(Difference(what="names", was=old.key_parts.get("names"), now=new.key_parts.get("names")))
    return found or [Difference(what="key_parts", was=old.key_parts, now=new.key_parts)]


def explain_miss(spec: BuildSpec, others: Iterable[BuildSpec]) -> Miss:
    """Compare the spec with the nearest of `others`: stored specs of the same or a similar model, newest first."""
    compared = [(other, differences(other, spec)) for other in others if other.key != spec.key]
    if not compared:
        return Miss(nearest=None, changed=["graph"], summary="The cache has no engine of this model or a similar one.")
    nearest, found = min(compared, key=lambda pair: _distance(spec, *pair))
    return Miss(
        nearest=nearest.key,
        changed=[it.what for it in found],
        differences=found,
        summary=f"It differs from {nearest.key[:12]} in {listed(it.describe() for it in found)}.",
    )


def _distance(spec: BuildSpec, other: BuildSpec, found: list[Difference]) -> float:
    """Weigh the differences. A change of precision also counts each option that applies to only one precision."""
    unshared = dict(_facts(spec)).keys() ^ dict(_facts(other)).keys() if spec.precision != other.precision else ()
    return len(unshared) + sum({"graph": 100, "weights": 1.5, "trtcache": 0.5}.get(it.what, 1) for it in found)


def _kept_nodes(spec: BuildSpec) -> list[str]:
    places = spec.key_parts.get("lowering", {}).get("keep_float", [])
    return (spec.lowering and spec.lowering.keep_float) or [f"node number {place}" for place in places]


def _facts(spec: BuildSpec) -> Iterator[tuple[str, Any]]:
    parts, target = spec.key_parts, spec.engine_target
    yield "precision", spec.precision
    for name in type(target).model_fields:
        if name not in _GPU_MEMBERS:
            yield f"target.{name}", getattr(target, name)
    yield "target.gpu", target.gpu and f"{target.gpu}, {target.sm_count} SMs"
    yield "profiles", parts["options"].get("profiles", [])
    for name, value in spec.builder.model_dump().items():
        yield f"builder.{name}", value
    yield "plugins", parts.get("plugins", {})
    yield "embed_plugins", spec.embeds_plugins
    yield "fold_constants", spec.folds
    yield "partition", spec.min_part_nodes is not None
    yield "partition_min_nodes", spec.min_part_nodes or DEFAULT_MIN_NODES
    yield from _precision_facts(spec)
    for name, value in parts["options"].items():  # options that are in the key exactly as the caller wrote them
        if name not in _RESOLVED_OPTIONS:
            yield from ((f"{name}.{it}", value[it]) for it in value) if isinstance(value, dict) else [(name, value)]


def _precision_facts(spec: BuildSpec) -> Iterator[tuple[str, Any]]:
    parts = spec.key_parts
    if lowering := spec.lowering:
        yield "remainder", lowering.remainder
        yield "keep_float", parts["lowering"].get("keep_float", [])
        yield "trtcache", [parts["lowering"]["version"], parts.get("calibration", {}).get("version", 1)]
        if lowering.widens_bf16:
            yield "converts_bf16", True
        yield "reference_model", parts["lowering"].get("reference_model")
        if PRECISIONS[lowering.precision].is_quantized:
            yield "quantization.smoothing", parts["lowering"].get("smoothing", True)
        if "block_size" in parts["lowering"]:
            yield "quantization.block_size", lowering.block_size
    if table := parts.get("calibration"):
        yield "calibration.method", table["method"]
        yield "calibration.percentile", table.get("percentile")
        yield "calibration_table", table.get("scales")
    feeds: list[DataSpec] = spec.feeds()
    for feed in feeds:
        yield feed.role, feed.data
    if feeds:
        limits: AccuracyOptions = lowering.limits if lowering else spec.limits
        yield from ((f"accuracy.{name}", value) for name, value in limits.model_dump().items())
        members = feeds[0].model_dump(mode="json")
        yield from ((f"calibration.{name}", members[name]) for name in _DATA_MEMBERS)
