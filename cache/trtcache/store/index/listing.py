"""How listings are sorted and filtered. The index stores a tag for each filter that an entry passes."""

import re
from dataclasses import dataclass, field
from datetime import datetime

from trtcache.errors import InvalidOptionsError
from trtcache.keys.specs import BuildSpec
from trtcache.precisions import engine_precision
from trtcache.record import Status
from trtcache.target import gpu_model

WORDS = "words:"  # A search looks in the tags with this prefix.
TYPED = "typed"  # An entry has this tag once its precision tag takes its number types into account.
Position = tuple[int, str]  # These are microseconds since 1970 and the key. Listings start at the greatest.


def position_of(created_at: datetime, key: str) -> Position:
    return round(created_at.timestamp() * 1e6), key


def format_cursor(position: Position) -> str:
    return f"{position[0]}-{position[1]}"


def parse_cursor(cursor: str) -> Position:
    match = re.fullmatch(r"([0-9]{1,18})-([0-9a-f]{64})", cursor)
    if match is None:
        raise InvalidOptionsError(f"{cursor!r:.100} is not a cursor. Pass the `next` of the page before, unchanged.")
    return int(match[1]), match[2]


def tags_of(spec: BuildSpec, labels: dict[str, str], number_types: tuple[str, ...] | None) -> set[str]:
    """One tag for each filter that an engine passes."""
    target = spec.engine_target
    gpu = target.gpu and gpu_model(target.gpu)
    fields = filter(None, (target.backend, target.version, target.platform, gpu, *target.compute_capability))
    return {
        *similarity_tags(spec),
        f"precision:{engine_precision(spec.precision, number_types or ())}",
        *([] if number_types is None else [TYPED]),
        *(f"target:{value}" for value in fields),
        *(f"label:{name}" for name in labels),
        *(f"label:{name}={value}" for name, value in labels.items()),
        *(f"{WORDS}{name}={value}".casefold() for name, value in labels.items()),
        f"{WORDS}{spec.key} {spec.graph_hash}",
    }


def part_tag(key: str) -> str:
    """The tag of every partitioned model that has this engine as a part."""
    return f"part:{key}"


def similarity_tags(spec: BuildSpec) -> list[str]:
    """Tags that find the same model, the same model with other weights, and models with the same inputs."""
    digests = {"graph_hash": spec.graph_hash, "structure": spec.structure, "interface": spec.interface}
    return [f"{name}:{digest}" for name, digest in digests.items() if digest]


@dataclass(frozen=True)
class Filter:
    status: Status | None = None
    graph_hash: str | None = None
    precision: str | None = None
    target: list[str] = field(default_factory=list)  # Each is a backend, version, platform, GPU or capability.
    labels: list[str] = field(default_factory=list)  # Each is "name" or "name=value".
    sha256: str | None = None
    search: str | None = None  # It is looked for in the key, the graph hash and the labels.

    def passes(self, tags: set[str]) -> bool:
        words = (tag.removeprefix(WORDS) for tag in tags if tag.startswith(WORDS))
        return self.tags() <= tags and any(self.search_text() in text for text in words)

    def search_text(self) -> str:
        return (self.search or "").strip().casefold()

    def tags(self) -> set[str]:
        tags = {f"target:{_target_field(value)}" for value in self.target} | {f"label:{label}" for label in self.labels}
        if self.graph_hash is not None:
            tags.add(f"graph_hash:{self.graph_hash.lower()}")
        if self.sha256 is not None:
            tags.add(f"digest:{self.sha256.lower().removeprefix('sha256:')}")
        if self.precision is not None:
            tags.add(f"precision:{self.precision}")
        return tags


def _target_field(text: str) -> str:
    is_gpu = not re.fullmatch(r"[0-9.]+|(tensorrt|linux-|windows-).*", text.lower())
    return gpu_model(text) if is_gpu else text.lower()
