"""How listings are sorted and filtered. The index stores a tag for each filter that an entry passes."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

from trtcache.capabilities import BACKENDS, DEFAULT_CAPABILITIES, is_new_enough, loads_on_platform
from trtcache.errors import InvalidOptionsError
from trtcache.keys.specs import BuildSpec
from trtcache.options import parse_capability, parse_platform
from trtcache.precisions import engine_precision, min_compute_capability
from trtcache.record import Status
from trtcache.target import gpu_model

WORDS = "words:"  # A search looks for parts of words in the tags with this prefix.
NAME = "name:"  # A model's name has a tag of its own, by which a search also finds the model's parts.
DIGESTS = "digests:"
PART = "part:"
PARTITIONED = "partitioned"
CURRENT = "version:2"  # An entry that an older trtcache has indexed lacks this tag, and some others.
# An entry has this tag once its precision and target tags take its number types into account.
PRECISION_CHECKED = "typed"
_NAME_LABEL = "model"  # The web page of trtcache 0.1 kept the model's file name in this label.
_MAX_WORDS = 32
# An engine that loads on every GPU from some compute capability on has one tag, for the first of these that it loads
# on.
_FIRST_CAPABILITIES = ("8.0", "8.6", "8.9", "9.0", "10.0", "12.0")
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


def model_name(source_name: str | None, labels: Mapping[str, str]) -> str | None:
    return source_name or labels.get(_NAME_LABEL)


def tags_of(
    spec: BuildSpec, labels: dict[str, str], number_types: tuple[str, ...] | None, name: str | None
) -> set[str]:
    """One tag for each filter that an engine passes. `name` is the name of its source."""
    target, precision = spec.engine_target, engine_precision(spec.precision, number_types or ())
    name = model_name(name, labels)
    pairs = [value if label == _NAME_LABEL else f"{label}={value}" for label, value in labels.items()]
    words = filter(None, [name, precision, target.backend, target.gpu, *pairs])
    return {
        CURRENT,
        *similarity_tags(spec),
        *_target_tags(spec, number_types or ()),
        f"precision:{precision}",
        *([] if number_types is None else [PRECISION_CHECKED]),
        *(f"label:{label}".casefold() for label in labels),
        *(f"label:{label}={value}".casefold() for label, value in labels.items()),
        *(f"{WORDS}{word}".casefold() for word in words),
        *([f"{NAME}{name}".casefold()] if name else []),
        f"{DIGESTS}{spec.key} {spec.graph_hash}",
    }


def _target_tags(spec: BuildSpec, number_types: tuple[str, ...]) -> Iterator[str]:
    """The tags of everywhere that an engine loads, which may be more than its target names."""
    target = spec.engine_target
    fields = [target.backend, target.version, target.platform, target.gpu and gpu_model(target.gpu)]
    if not spec.embeds_plugins:
        platforms = (f"{system}-{target.platform.partition('-')[2]}" for system in ("linux", "windows"))
        fields += [it for it in platforms if loads_on_platform(target.backend, target.platform, it)]
    lowest, capabilities = min_compute_capability(target.backend, number_types), target.compute_capability
    if not capabilities and BACKENDS[target.backend].has_default_gpus:
        capabilities = list(DEFAULT_CAPABILITIES)
        yield f"from:{DEFAULT_CAPABILITIES[-1]}"
    elif target.hardware_compatibility == "ampere_plus":
        yield from [f"from:{it}" for it in _FIRST_CAPABILITIES if is_new_enough(it, lowest)][:1]
    fields += [it for it in capabilities if is_new_enough(it, lowest)]
    yield from (f"target:{value}" for value in fields if value)


def part_tag(key: str) -> str:
    """The tag of every partitioned model that has this engine as a part."""
    return f"{PART}{key}"


def similarity_tags(spec: BuildSpec) -> list[str]:
    """Tags that find the same model, the same model with other weights, and models with the same inputs."""
    digests = {"graph_hash": spec.graph_hash, "structure": spec.structure, "interface": spec.interface}
    return [f"{name}:{digest}" for name, digest in digests.items() if digest]


@dataclass(frozen=True)
class AnyOf:
    """A condition that an engine meets if any one member matches."""

    tags: Collection[str] = ()
    keys: Collection[str] = ()
    word: str = ""  # It may be any part of a tag for words, or the start of the key.

    @property
    def is_in_digests(self) -> bool:
        """Whether the word is long enough to be looked for anywhere in the digests, without matching by chance."""
        return re.fullmatch(r"[0-9a-f]{6,64}", self.word) is not None

    def passes(self, key: str, tags: set[str]) -> bool:
        searched = (WORDS, DIGESTS) if self.is_in_digests else (WORDS,)
        texts = (tag.partition(":")[2] for tag in tags if tag.startswith(searched))
        has_word = bool(self.word) and (key.startswith(self.word) or any(self.word in text for text in texts))
        return has_word or key in self.keys or not tags.isdisjoint(self.tags)


@dataclass(frozen=True)
class Query:
    """What the index is asked for: the entries that have all the tags and meet all the conditions."""

    tags: set[str] = field(default_factory=set)
    conditions: Sequence[AnyOf] = ()
    without: Collection[str] = ()  # These keys are left out.


@dataclass(frozen=True)
class Filter:
    status: Status | None = None
    graph_hash: str | None = None
    precision: str | None = None
    target: list[str] = field(default_factory=list)  # Each is a backend, version, platform, GPU or capability.
    labels: list[str] = field(default_factory=list)  # Each is "name" or "name=value".
    sha256: str | None = None
    search: str | None = None  # Each of its words must match.
    pinned: bool | None = None

    def words(self) -> list[str]:
        words = list(dict.fromkeys((self.search or "").replace("\0", " ").casefold().split()))
        if len(words) > _MAX_WORDS:
            raise InvalidOptionsError(f"The search has {len(words)} words, and the limit is {_MAX_WORDS}. Use fewer.")
        return words

    def tags(self) -> set[str]:
        tags = {f"label:{label}".casefold() for label in self.labels}
        if self.graph_hash is not None:
            tags.add(f"graph_hash:{self.graph_hash.lower()}")
        if self.sha256 is not None:
            tags.add(f"digest:{self.sha256.lower().removeprefix('sha256:')}")
        if self.precision is not None:
            tags.add(f"precision:{self.precision}")
        return tags


def target_condition(text: str) -> AnyOf:
    """The condition that an engine loads with this backend, version, platform, GPU or compute capability."""
    text = text.strip().lower()
    tags = {f"target:{text}", f"target:{parse_platform(text)}", f"target:{gpu_model(text)}"}
    with suppress(ValueError):
        capability = parse_capability(text)
        tags |= {f"target:{capability}", *(f"from:{it}" for it in _FIRST_CAPABILITIES if is_new_enough(capability, it))}
    return AnyOf(tags=sorted(tags))


def word_condition(word: str, keys: Collection[str]) -> AnyOf:
    """The condition for one word of a search. `keys` match it for a reason that the index does not know."""
    # A bare number such as 152 is more likely a part of a name than a compute capability.
    tags = [f"label:{word}"] if "=" in word else [] if word.isdigit() else target_condition(word).tags
    return AnyOf(tags=tags, keys=keys, word=word)
