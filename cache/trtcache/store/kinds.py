"""The kinds of stored things. Eviction, pruning, verifying, statistics and the bucket all read this table."""

from dataclasses import dataclass
from enum import Flag, auto
from typing import Literal

from trtcache.store.manifests import EngineManifest, Manifest, ModelManifest, TableManifest

Kind = str  # It is a name in KINDS, and also the name of the kind's folder.

LEFTOVER_SECONDS = 7 * 86400  # This is how long leftovers and ended jobs stay.


class ProtectedBy(Flag):
    """What can keep an item from eviction. An active job always protects what it reads or makes."""

    NOTHING = 0
    REFERENCES = auto()  # A pin or an alias names the item's key.
    ENTRIES = auto()  # A stored entry was built with the item.
    PINNED_MODELS = auto()  # The item is the manifest of a pinned, partitioned model, which protects its parts.


@dataclass(frozen=True)
class KindRules:
    eviction_rank: int  # Lower ranks are evicted first. Within a rank, the least recently used item goes first.
    manifest: type[Manifest] | None = None  # With a manifest, an item is a folder. Otherwise it is one file.
    has_backup: bool = False  # The manifest is stored twice.
    # How a single file is proved intact: by its name, which is its SHA-256, or by a SHA-256 at its start.
    checksum: Literal["name", "hex prefix", "binary prefix"] | None = None
    protected_by: ProtectedBy = ProtectedBy.NOTHING
    held_rank: int | None = None  # This is the rank of an item that is held for a request that is about to come.
    # A retained item is the source of a pinned or aliased engine, or belongs to one of an alias's last revisions. It is
    # evicted, in the order of this rank, only if a write would otherwise be refused.
    retained_rank: int | None = None
    is_leftover: bool = False  # It is removed after LEFTOVER_SECONDS without use, even if there is room.
    is_shared: bool = True  # A bucket holds it for all nodes.
    is_mirrored: bool = False  # Every node has every manifest, and fetches the files when they are asked for.
    is_sharded: bool = True  # Items lie in subfolders that are named after the first two digits of their keys.


# An item comes after the items that it refers to, which is the order for verifying and for moving into a bucket.
KINDS: dict[Kind, KindRules] = {
    # Calibration tables.
    "calibration": KindRules(eviction_rank=8, manifest=TableManifest, protected_by=ProtectedBy.ENTRIES),
    # Entries: an engine with its info and log, or a partitioned model.
    "engines": KindRules(
        eviction_rank=4,
        manifest=EngineManifest,
        has_backup=True,
        protected_by=ProtectedBy.REFERENCES,
        retained_rank=3,
        is_mirrored=True,
    ),
    # The activation statistics of a model on a data set, and analyses of which nodes TensorRT supports.
    "statistics": KindRules(eviction_rank=6, checksum="hex prefix"),
    # The ONNX models that `debug.save_model` keeps.
    "models": KindRules(
        eviction_rank=3, manifest=ModelManifest, protected_by=ProtectedBy.REFERENCES, retained_rank=1, is_mirrored=True
    ),
    # Uploads: models, weights and data.
    "blobs": KindRules(eviction_rank=2, checksum="name", held_rank=5, retained_rank=2, is_leftover=True),
    # Entries that were set aside because their engine was damaged.
    "damaged": KindRules(eviction_rank=1, protected_by=ProtectedBy.PINNED_MODELS, is_leftover=True, is_shared=False),
    # TensorRT's timing caches, which hold only for one kind of GPU.
    "timing": KindRules(eviction_rank=7, checksum="binary prefix", is_shared=False, is_sharded=False),
}


def kept_seconds(kind: Kind, unused_for: float | None) -> float | None:
    """How long pruning lets an unused item of this kind stay. None means that it stays until its room is needed."""
    if not KINDS[kind].is_leftover:
        return unused_for
    return LEFTOVER_SECONDS if unused_for is None else min(unused_for, LEFTOVER_SECONDS)
