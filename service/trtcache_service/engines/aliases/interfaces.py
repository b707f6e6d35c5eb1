"""The inputs and outputs of engines, and how they differ between two engines or two revisions of an alias."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from trtcache.aliases import AliasedEngine, Revision
from trtcache.capabilities import numbers
from trtcache.errors import TrtcacheError, listed
from trtcache.store.manifests import EngineManifest
from trtcache.support.text import format_shape
from trtcache_service.engines.aliases.node_changes import node_changes
from trtcache_service.engines.files import Files

# For "input 'x'" or "output 'y'", this has a description of the tensor's type, shape and ranges.
Interface = dict[str, str]
_NUMPY_TYPES = {"Float": "float32", "Half": "float16"}  # The others differ from NumPy's names only in letter case.


def interface_of(files: Files, key: str) -> Interface | None:
    """Returns None if the entry is gone, or has no info."""
    with suppress(TrtcacheError, KeyError):
        manifest = files.manifest(key)
        if manifest.parts:
            return _of_parts(manifest)
        return dict(map(_of_tensor, files.layers(manifest)["I/O Tensors"])) or None
    return None


def interface_changes(old: Interface, new: Interface) -> list[str]:
    changes = [f"the {tensor} is gone" for tensor in old if tensor not in new]
    changes += [f"the {tensor} is new" for tensor in new if tensor not in old]
    return changes + [f"the {it} was {old[it]}, and is {new[it]}" for it in old if new.get(it, old[it]) != old[it]]


def counterpart(engine: AliasedEngine, present: Sequence[AliasedEngine]) -> AliasedEngine:
    """The present engine that `engine` replaces. For a new target, it is the engine with the most similar target."""

    def likeness(other: AliasedEngine) -> tuple[object, ...]:
        hardware = [it.target.model_dump(exclude={"version"}) for it in (engine, other)]
        is_same_backend = other.target.backend == engine.target.backend
        return other.slot == engine.slot, hardware[0] == hardware[1], is_same_backend, numbers(other.target.version)

    return max(present, key=likeness)


def replacements(old: Revision, new: Revision) -> Iterator[tuple[str, AliasedEngine, AliasedEngine]]:
    """Yield the member, the present engine and the new engine, for each engine that is new to its member."""
    for member, engines in new.by_member.items():
        present = old.by_member.get(member, [])
        for engine in engines:
            if present and all(engine.key != it.key for it in present):
                yield member, counterpart(engine, present), engine


def dropped_targets(old: Revision, new: Revision) -> Iterator[str]:
    """A sentence for each target whose nodes no longer all get an engine."""
    for member in filter(new.by_member.__contains__, old.by_member):
        changes = node_changes(member, old.by_member[member], new.by_member[member])
        unserved = {it.before.key for it in changes if it.before and not it.after}
        for engine in old.by_member[member]:
            if engine.key in unserved:
                yield f"There is no longer an engine of {member or 'the alias'} for {engine.describe()}."


def revision_changes(files: Files, old: Revision, new: Revision, *, report_unknown: bool = False) -> list[str]:
    """A sentence for each change that a program which loads the alias's engines would notice.

    With `report_unknown`, an engine whose inputs and outputs cannot be read counts as a change.
    """
    changes = []
    if old.by_member and new.by_member and old.members.keys() != new.members.keys():
        changes.append(f"The members were {listed(old.members) or 'none'}, and are {listed(new.members) or 'none'}.")
    for member, was, now in replacements(old, new):
        before, after = interface_of(files, was.key), interface_of(files, now.key)
        if before and after and (found := interface_changes(before, after)):
            changes.append(
                f"The inputs or outputs of {member or 'the engine'} change from {was.key[:12]} to {now.key[:12]}: "
                f"{listed(found, '; ')}."
            )
        elif report_unknown and not (before and after):
            changes.append(
                f"The inputs and outputs of {(now if before else was).key[:12]} cannot be read from its info."
            )
    return changes


def _of_tensor(tensor: dict[str, Any]) -> tuple[str, str]:
    profiles = tensor.get("ProfileInfo", []) if tensor["IOMode"] == "Input" else []
    ranges = [(it["MinShape"], it["MaxShape"]) for it in profiles if "MinShape" in it]
    dtype = _NUMPY_TYPES.get(tensor["DataType"], tensor["DataType"].lower())
    formats = [it.get("Format", "linear") for it in tensor.get("ProfileInfo", [])]
    layouts = "".join(f" in {it}" for it in dict.fromkeys(formats) if "linear" not in it.lower())
    return f"{tensor['IOMode'].lower()} {tensor['Name']!r}", _describe(dtype, tensor["Dimensions"], ranges) + layouts


def _of_parts(manifest: EngineManifest) -> Interface:
    found, profiles = {}, manifest.spec.profiles
    for role, tensors in zip(("input", "output"), manifest.model_tensors, strict=True):
        for tensor in tensors:
            ranges = [(it[tensor.name].min, it[tensor.name].max) for it in profiles if tensor.name in it]
            dims = [size if isinstance(size, int) else -1 for size in tensor.shape or []]
            found[f"{role} {tensor.name!r}"] = _describe(tensor.dtype, dims, ranges)
    return found


def _describe(dtype: str, dims: list[int], ranges: list[tuple[list[int], list[int]]]) -> str:
    limits = [f"{format_shape(low)} to {format_shape(high)}" for low, high in ranges if not low == high == dims]
    return f"{dtype} {format_shape(dims)}" + (f" ({', '.join(limits)})" if limits else "")
