"""Comparing the options, sizes and layers of two engines."""

from collections import Counter
from typing import Any

from trtcache.errors import NotFoundError
from trtcache.explain import Diff, LayerChange
from trtcache.keys.misses import differences
from trtcache.store.manifests import EngineManifest
from trtcache_service.build.info.inspector import layer_precision
from trtcache_service.build.info.node_precisions import inferred_nodes, node_precisions
from trtcache_service.engines.files import Files

_NOT_QUANTIZED = {"repair", "small", "no scale", "subgraph", "unsupported weights"}


def diff_engines(files: Files, first: str, second: str) -> Diff:
    old, new = files.manifest(first), files.manifest(second)
    infos = _info(files, old), _info(files, new)
    # The layers are counted here, because older releases counted precisions differently.
    counts = [dict(Counter(map(layer_precision, info["Layers"]))) for info in infos]
    found = differences(old.spec, new.spec)
    assert old.engine is not None
    assert new.engine is not None
    return Diff(
        keys=(first, second),
        changed=[it.what for it in found],
        differences=found,
        sizes=(old.engine.size, new.engine.size),
        layer_counts=(len(infos[0]["Layers"]), len(infos[1]["Layers"])),
        layers_by_precision=(counts[0], counts[1]),
        layers=_changed_nodes(old, new, infos),
    )


def _changed_nodes(old: EngineManifest, new: EngineManifest, infos: tuple[Any, Any]) -> list[LayerChange]:
    before, after = map(_node_precisions, (old, new), infos)
    are_recorded = all("node_precisions" in info["trtcache"] for info in infos)
    is_same_graph = old.spec.graph_hash == new.spec.graph_hash
    # Equal graphs share their entries whatever their nodes are called, and list their nodes in the same order.
    if is_same_graph and are_recorded and old.spec.node_names != new.spec.node_names and len(before) == len(after):
        before = dict(zip(after, before.values(), strict=True))
    # A node that only one engine names is a change only between different models. Otherwise TensorRT lost its name.
    shared = [name for name in before if name in after]
    names = before | after if not shared or (are_recorded and not is_same_graph) else shared
    return [
        LayerChange(name=name, was=before.get(name), now=after.get(name))
        for name in names
        if before.get(name) != after.get(name)
    ]


def _info(files: Files, manifest: EngineManifest) -> Any:
    key = manifest.key
    if manifest.engine is None:
        raise NotFoundError(f"{key} is built in parts. Compare the engines that its record lists.")
    return files.layers(manifest)


def _node_precisions(manifest: EngineManifest, info: Any) -> dict[str, str]:
    """The precision of each ONNX node. Fused layers cannot be compared, since their names change with every build."""
    if "node_precisions" in info["trtcache"]:
        return dict(info["trtcache"]["node_precisions"])
    kept = manifest.accuracy.kept_float_reasons if manifest.accuracy else {}
    # In INT8, the record also lists the layers that were not quantized, and those may have a 16-bit type.
    is_int8 = manifest.spec.precision == "int8"
    in_fp32 = {name for name, reason in kept.items() if not (is_int8 and reason in _NOT_QUANTIZED)}
    return node_precisions(info["Layers"], inferred_nodes(info["Layers"], in_fp32))
