"""Matching the names and globs that an option gives to a model's tensors."""

import difflib
import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from trtcache.errors import InvalidOptionsError, listed

_Value = TypeVar("_Value")

MAX_GLOBS = 256


def is_glob(text: str) -> bool:
    return any(character in text for character in "*?[")


def match_names(given: Mapping[str, object], names: Collection[str], option: str, kind: str) -> dict[str, str]:
    """Return the entry of `given` that applies to each tensor, by the tensor's name. `kind` is "input" or "output".

    An exact name wins over a glob, and among globs the one with the most literal characters wins. The order of the
    entries never matters, because it is not part of a key.
    """
    globs = sorted(given.keys() - set(names), key=lambda glob: (-_literal_length(glob), glob))
    if plain := [text for text in globs if not is_glob(text)]:
        raise _no_match(option, min(plain), names, kind)
    if len(globs) > MAX_GLOBS:
        raise InvalidOptionsError(f"{option} has {len(globs)} globs; the limit is {MAX_GLOBS}. Use wider globs.")
    chosen = {name: name for name in names if name in given}
    for glob in globs:
        matches = [name for name in names if fnmatchcase(name, glob)]
        if not matches and glob != "*":
            raise _no_match(option, glob, names, kind)
        for name in matches:
            other = chosen.setdefault(name, glob)
            if other != name and _literal_length(other) == _literal_length(glob) and given[other] != given[glob]:
                raise InvalidOptionsError(
                    f"In {option}, both {other!r:.200} and {glob!r:.200} match the {kind} {name!r:.200}, and they "
                    f"differ. Make one glob narrower, or name that {kind} exactly."
                )
    return chosen


def with_globs(by_name: Mapping[str, _Value]) -> dict[str, _Value]:
    """Shorten a mapping for a message: numbered names with one value, such as `past.0` and `past.1`, become a glob."""
    groups: dict[str, list[str]] = {}
    for name in by_name:
        groups.setdefault(name if is_glob(name) else re.sub(r"[0-9]+", "*", name, count=1), []).append(name)
    shortened: dict[str, _Value] = {}
    for glob, names in groups.items():
        value = by_name[names[0]]
        is_alike = len(names) > 2 and all(it == value for name, it in by_name.items() if fnmatchcase(name, glob))
        shortened |= {glob: value} if is_alike else {name: by_name[name] for name in names}
    return shortened


def suggestion(text: str, known: Collection[str]) -> str:
    """A sentence that offers the known name nearest to `text`, with a space before it, or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(text[:200].lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def _literal_length(glob: str) -> int:
    return len(re.sub(r"\[[^][]+]|[*?]", "", glob))


def _no_match(option: str, text: str, names: Collection[str], kind: str) -> InvalidOptionsError:
    known = listed(map(repr, with_globs(dict.fromkeys(names)))) or "none"
    return InvalidOptionsError(
        f"{option} names {text!r:.200}, which {'matches' if is_glob(text) else 'is'} no {kind} of the model. Its "
        f"{kind}s are {known}.{suggestion(text, names)}"
    )
