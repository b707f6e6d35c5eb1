"""Taking an alias in place of a key, in the commands that only read."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from trtcache.client.checks import is_key, is_key_prefix
from trtcache.errors import InvalidOptionsError, NotFoundError, TargetUnavailableError
from trtcache_service.cli.connection import key_or_alias

if TYPE_CHECKING:
    from trtcache_service.local_cache import Cache

KeyOrAlias = Annotated[
    str,
    Argument(metavar="KEY|ALIAS", help="A key or at least its first four digits, or an alias such as detector:prod."),
]


def _choosing(what: str) -> object:
    return Option(help=f"For an alias with several engines: {what}.")


@dataclass(frozen=True)
class AliasFlags:
    """The flags that choose among the engines of an alias. Unlike `pull`, these commands detect nothing."""

    compute_capability: Annotated[str | None, _choosing("the GPU's compute capability, such as 8.9")] = None
    gpu: Annotated[str | None, _choosing("the GPU's model, such as L4")] = None
    platform: Annotated[str | None, _choosing("the platform, such as linux-x86_64")] = None
    target_backend: Annotated[str | None, _choosing("tensorrt or tensorrt-rtx")] = None
    target_version: Annotated[str | None, _choosing("the version of TensorRT")] = None
    member: Annotated[str | None, _choosing("the member, such as encoder")] = None

    def key_of(self, cache: "Cache", text: str) -> str:
        """The key that begins with the text, or else the key of the engine that the alias of this name has."""
        try:
            name = key_or_alias(cache, text)
        except InvalidOptionsError:
            raise NotFoundError(f"{text!r:.100} is not a key or an alias. `trtcache ls` shows both.") from None
        if is_key(name):
            return name
        node = {field.removeprefix("target_"): value for field, value in vars(self).items() if value is not None}
        try:
            return cache.resolve(name, **node).key
        except NotFoundError as error:
            if error.extra.get("remedy") != "list_aliases":  # The alias exists, but its engine is gone.
                raise
            lack = "No keys begin with" if is_key_prefix(name) else "There is no key or alias"
            advice = "A key needs at least its first four digits. `trtcache ls` shows the keys and the aliases."
            raise NotFoundError(f"{lack} {name}. {advice}") from None
        except TargetUnavailableError as error:
            flags = "--compute-capability, --gpu, --platform, --target-backend or --target-version"
            advice = f"Choose with {'--member' if 'members' in error.extra else flags}, or give a key."
            raise TargetUnavailableError(f"{error.detail} {advice}", **error.extra) from None
