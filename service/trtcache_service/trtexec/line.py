"""A trtexec command line, and the options that it is being turned into."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from trtcache.errors import InvalidOptionsError, listed
from trtcache_service.trtexec.flags import Flag, find_flag, ignored_if_harmless, is_default

_Chosen = TypeVar("_Chosen")

_NEVER_EMPTY = ("--onnx", "--saveEngine", "--exportLayerInfo")
_ITEM = re.compile(r"'[^']*'[^,]*|[^,]+")


class Line:
    def __init__(self, arguments: Sequence[str]) -> None:
        """Parse the arguments. One error names all the flags that are refused for every model."""
        self.given: list[tuple[str, str]] = []  # the honoured flags and their values, in order
        self.options: dict[str, Any] = {}  # by their paths, such as "builder.tf32"
        self.origins: dict[str, str] = {}  # the flag that each option came from
        others: list[Flag] = []
        # A script with CRLF leaves a return on the last word of each line, and an unset variable an empty word.
        pending = [word for word in (it.strip("\r") for it in reversed(arguments)) if word.strip()]
        while pending:
            name, equals, value = pending.pop().partition("=")
            flag = find_flag(name.strip())
            if flag.takes_value and not equals and pending and not pending[-1].startswith("--"):
                value = pending.pop()
            elif flag.handling == "honoured" and flag.takes_value != bool(equals):
                fault = f"needs a value, as in {flag.name}=..." if flag.takes_value else "takes no value"
                raise InvalidOptionsError(f"{flag.name} {fault}. Write it so, or leave it out.")
            if flag.takes_value and not value:
                if flag.name in _NEVER_EMPTY:
                    raise InvalidOptionsError(f"{flag.name} is empty. Give it a file's path.")
                if equals:  # As in trtexec, an empty value means that the flag is not set.
                    continue
            if flag.handling == "honoured":
                self.given.append((flag.name, value))
            elif not is_default(flag, value):
                others.append(flag)
        not_honoured: dict[str, dict[str, list[str]]] = {"ignored": {}, "refused": {}}
        for flag in (ignored_if_harmless(it, dict(self.given)) for it in others):
            not_honoured[flag.handling].setdefault(flag.reason, []).append(flag.name)
        if refused := _by_reason(not_honoured["refused"], "cannot be honoured"):
            raise InvalidOptionsError(
                " ".join(refused), flags=[it for names in not_honoured["refused"].values() for it in names]
            )
        self.notes = _by_reason(not_honoured["ignored"], "ignored")

    def values(self, *names: str) -> list[str]:
        return list(dict.fromkeys(value for name, value in self.given if name in names))

    def first_of(self, *names: str) -> str | None:
        return next((name for name, _ in self.given if name in names), None)

    def value(self, name: str) -> str | None:
        if len(values := self.values(name)) > 1:
            raise InvalidOptionsError(f"{name} is given as both {values[0]!r} and {values[1]!r}. Keep one.")
        return next(iter(values), None)

    def path(self, name: str) -> Path | None:
        return None if (text := self.value(name)) is None else home_path(text)

    def number(self, name: str) -> int | None:
        return None if (text := self.value(name)) is None else whole_number(name, text)

    def choice(self, name: str, choices: Mapping[str, _Chosen]) -> _Chosen | None:
        if (text := self.value(name)) is None:
            return None
        for word, chosen in choices.items():
            if word.lower() == text.strip().lower():
                return chosen
        raise InvalidOptionsError(f"{name} is {text!r:.100}. Give one of {listed(choices)}.")

    def set(self, option: str, value: object, flag: str) -> None:
        self.options[option], self.origins[option] = value, flag


def _by_reason(flags: dict[str, list[str]], handling: str) -> list[str]:
    return [f"{listed(dict.fromkeys(names))} {handling}: {reason}." for reason, names in flags.items()]


def refusal(flag: str, reason: str) -> InvalidOptionsError:
    return InvalidOptionsError(f"{flag} cannot be honoured: {reason}.", flags=[flag.partition("=")[0]])


def home_path(text: str) -> Path:
    """Expand a leading `~/`, which a shell does not expand after `=`."""
    return Path.home() / text[2:] if text.startswith("~/") else Path(text)


def whole_number(flag: str, text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,18}", text.strip()):
        raise InvalidOptionsError(f"{flag} is {text!r:.100}. Give a whole number.")
    return int(text)


def named_values(flag: str, text: str, example: str) -> dict[str, str]:
    """Parse a list such as `a:1,'b:0':2`. A name ends at its last colon, because the shell often removes its quotes."""
    found: dict[str, str] = {}
    for item in _ITEM.findall(text):
        name, _, value = (part.strip() for part in item.rpartition(":"))
        name = name[1:-1] if len(name) > 1 and name[0] == name[-1] == "'" else name
        if not name or not value:
            raise InvalidOptionsError(f"{flag} has {item!r:.200}, which is not NAME:VALUE. Write it as {example}.")
        if found.setdefault(name, value) != value:
            raise InvalidOptionsError(f"{flag} gives {name!r:.200} two values. Keep one.")
    return found


def as_glob(pattern: str) -> str:
    """Escape a trtexec pattern, in which only `*` is special, for fnmatch."""
    return re.sub(r"[?\[]", r"[\g<0>]", pattern)
