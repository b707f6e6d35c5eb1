"""Which engine each kind of node gets from two sets of engines."""

from collections.abc import Iterator, Sequence

from pydantic import BaseModel, Field

from trtcache.aliases import AliasedEngine, Node, choose_engine
from trtcache.capabilities import BACKENDS, is_new_enough, numbers
from trtcache.errors import TargetUnavailableError

_OTHER_GPU = "any other GPU"  # No engine is built for a GPU of this name.
_AMPERE_PLUS = ("8.0", "8.6", "8.9", "9.0", "10.0", "12.0")


class NodeChange(BaseModel):
    """Nodes that get the same engine as each other, both before the move and after it."""

    member: str | None
    backend: str
    version: str
    platform: str
    gpu: str | None = Field(description="Null for the GPUs that no engine names.")
    compute_capability: list[str]
    before: AliasedEngine | None = Field(description="Null if these nodes get no engine.")
    after: AliasedEngine | None


def node_changes(member: str, old: Sequence[AliasedEngine], new: Sequence[AliasedEngine]) -> list[NodeChange]:
    nodes = {node.model_dump_json(): node for engine in (*old, *new) for node in _nodes_of(engine)}
    changes: dict[tuple[object, ...], NodeChange] = {}
    for node in sorted(nodes.values(), key=lambda it: numbers(it.compute_capability or "0")):
        before, after = _chosen(old, node), _chosen(new, node)
        kind = node.model_dump(include={"backend", "version", "platform", "gpu"})
        kind["gpu"] = None if node.gpu == _OTHER_GPU else node.gpu
        change = changes.setdefault(
            (*kind.values(), before and before.key, after and after.key),
            NodeChange(**kind, member=member or None, compute_capability=[], before=before, after=after),
        )
        if node.compute_capability and node.compute_capability not in change.compute_capability:
            change.compute_capability.append(node.compute_capability)
    return sorted(changes.values(), key=lambda it: (it.backend, numbers(it.version), it.platform))


def _nodes_of(engine: AliasedEngine) -> Iterator[Node]:
    target, traits = engine.target, BACKENDS[engine.target.backend]
    defaults = engine.default_capabilities if traits.has_default_gpus else _AMPERE_PLUS
    fields = target.model_dump(include={"backend", "version", "platform", "sm_count", "cuda"})
    gpu = target.gpu or (_OTHER_GPU if traits.needs_gpu else None)
    for capability in target.compute_capability or defaults:
        if is_new_enough(capability, engine.min_compute_capability):
            yield Node(**fields, gpu=gpu, compute_capability=capability)


def _chosen(engines: Sequence[AliasedEngine], node: Node) -> AliasedEngine | None:
    try:
        return choose_engine("the alias", engines, node)
    except TargetUnavailableError:
        return None
