"""The names and limits of the image in an archive.

It is an ordinary image, because container runtimes mount no other kind as a volume. Each entry is one layer. The alias
is in the labels of the image's config, so that a layer stays the same from one revision to the next.
"""

import re
from collections.abc import Mapping

from trtcache.aliases import Revision
from trtcache.store.manifests import EngineManifest
from trtcache.store.names import BUILD_LOG, engine_name, info_name, part_name

INDEX_TYPE = "application/vnd.oci.image.index.v1+json"
MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
CONFIG_TYPE = "application/vnd.oci.image.config.v1+json"
LAYER_TYPE = "application/vnd.oci.image.layer.v1.tar"

FORMAT = "1"
FORMAT_LABEL = "trtcache.format"
ALIAS_LABEL = "trtcache.alias"
REVISION_LABEL = "trtcache.alias.revision"
ATTESTATION_LABEL = "trtcache.alias.attestation"

# A layer has these files beside those that the entry's manifest lists.
ATTESTATION = "attestation.json"
LABELS = "labels.json"
TABLE = "calibration.cache"

MAX_ENTRIES = 1024
MAX_JSON_BYTES = 16 << 20
_PART_FILE = re.compile(r"part-[0-9]{1,6}\.[a-z0-9_]{1,40}(\.[a-z0-9_]{1,40}){0,3}")


def entry_folder(key: str) -> str:
    return f"engines/{key}"


def is_entry_file(key: str, name: str) -> bool:
    """Whether an entry can have a file of this name. Only such a name is ever made part of a path."""
    return name in (engine_name(key), info_name(key), BUILD_LOG) or _PART_FILE.fullmatch(name) is not None


def missing_engine(revision: Revision, manifests: Mapping[str, EngineManifest]) -> str | None:
    """The key of an engine that the revision names, and that the entries lack or have with other bytes."""

    def digest(key: str, name: str) -> str | None:
        return found.sha256 if key in manifests and (found := manifests[key].files.get(name)) else None

    for engine in (it for own in revision.by_member.values() for it in own):
        if engine.key not in manifests or manifests[engine.key].spec.target != engine.target:
            return engine.key
        if [it.key for it in engine.parts] != [it.part.key for it in manifests[engine.key].parts]:
            return engine.key
        if not engine.parts and (engine.sha256 is None or digest(engine.key, engine_name(engine.key)) != engine.sha256):
            return engine.key
        for part in engine.parts:
            place = (part.key, engine_name(part.key)) if part.key else (engine.key, part_name(part.index, "onnx"))
            if digest(*place) != part.sha256:
                return place[0]
            if not part.key and digest(engine.key, part_name(part.index, "onnx.data")) != part.data_sha256:
                return engine.key
    return None
