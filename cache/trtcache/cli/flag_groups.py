"""Declaring a group of flags once, as a dataclass that several commands take."""

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache, wraps
from inspect import Parameter, Signature, signature
from typing import Any


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show each dataclass parameter to Typer as one flag per field, and call the command with an instance."""

    @wraps(command)
    def run(**given: Any) -> None:
        _call(command, given)

    flags = _flags(command)
    run.__signature__ = Signature(flags)  # type: ignore[attr-defined]
    run.__annotations__ = {it.name: it.annotation for it in flags}
    return run


@cache
def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    return [it.replace(kind=it.KEYWORD_ONLY) for it in signature(function).parameters.values()]


def _flags(function: Callable[..., Any]) -> list[Parameter]:
    return [flag for it in _parameters(function) for flag in (_flags(it.annotation) if _is_group(it) else [it])]


def _call(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    parameters = _parameters(function)
    return function(**{it.name: _call(it.annotation, given) if _is_group(it) else given[it.name] for it in parameters})


def _is_group(parameter: Parameter) -> bool:
    return is_dataclass(parameter.annotation)
