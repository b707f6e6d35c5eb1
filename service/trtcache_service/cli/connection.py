"""Opening the cache that a command's flags name: a server, or a local directory.

A command that works both ways looks like this:

    @with_flag_groups
    def pin(*, key: common.Key, location: CacheLocation) -> None:
        with reported_failures(), location.open(must_exist=True) as cache:
            cache.pin(expand_key(cache, key))
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtcache.cli.server import ServerFlags
from trtcache.errors import InvalidOptionsError, NotFoundError
from trtcache_service.cli.flags import common

if TYPE_CHECKING:
    from trtcache_service.local_cache import Cache


@dataclass(frozen=True)
class CacheLocation(ServerFlags):
    """The flags that choose between a server and the local cache."""

    index_dir: common.IndexDir = None
    signing_key: common.SigningKey = None

    @property
    def name(self) -> str:
        """The server's URL without a password, or the cache directory, for use in messages."""
        return re.sub(r"[^/]*@", "", address) if (address := self.address) else str(self.directory)

    @property
    def directory(self) -> Path:
        if folder := self.cache_dir or os.environ.get("TRTCACHE_CACHE_DIR"):
            return Path(folder).expanduser().absolute()
        from platformdirs import user_cache_path

        return user_cache_path("trtcache")

    @contextmanager
    def open(self, *, must_exist: bool = False, **settings: Any) -> Iterator["Cache"]:
        """Yield a `Client` or a `LocalCache`.

        `settings` are the flags that only a local cache takes, such as `backend`, with None for a flag not given. With
        `must_exist`, a mistyped --cache-dir is an error rather than a new, empty cache.
        """
        if self.address is not None:
            self.refuse_local_settings(settings)
            with self.connect() as client:
                yield client
            return

        from trtcache_service.local_cache import LocalCache
        from trtcache_service.settings import Settings

        if must_exist and self.cache_dir and not self.cache_dir.expanduser().is_dir():
            raise NotFoundError(f"There is no cache directory {str(self.cache_dir)!r}. Check --cache-dir.")
        settings |= {"signing_key": self.signing_key, "verify_key": self.verify_key}
        with LocalCache(Settings.from_flags(cache_dir=self.cache_dir, index_dir=self.index_dir, **settings)) as cache:
            yield cache

    def refuse_local_settings(self, settings: dict[str, Any]) -> None:
        """A server would silently ignore a flag that configures the local cache."""
        for name, value in (settings | {"index_dir": self.index_dir, "signing_key": self.signing_key}).items():
            if value is not None:
                flag = f"--{name.replace('_', '-')}"
                remedy = "Leave it out" + ", or ask for one with target.backend" * (name == "backend")
                raise InvalidOptionsError(f"{flag} is for the local cache, and a server has its own. {remedy}.")


def expand_key(cache: "Cache", text: str) -> str:
    """Return the full key that begins with the digits that the user typed."""
    if not re.fullmatch(r"[0-9a-f]{4,64}", start := text.strip().lower()):
        raise NotFoundError(f"{text!r:.100} is not a key. Give at least its first four digits, as `ls` shows them.")
    keys = [start] if len(start) == 64 else [it.key for it in cache.engines(q=start) if it.key.startswith(start)]
    if len(keys) != 1:
        raise NotFoundError(f"{len(keys) or 'No'} keys begin with {start}. `trtcache ls --json` shows them whole.")
    return keys[0]


def key_or_alias(cache: "Cache", text: str) -> str:
    """Return the full key that begins with the text, or else the text as an alias's name."""
    from trtcache.aliases import alias_name

    start = text.strip().lower()
    is_hex = re.fullmatch(r"[0-9a-f]{4,64}", start)
    if is_hex and (len(start) == 64 or any(it.key.startswith(start) for it in cache.engines(q=start))):
        return expand_key(cache, start)
    return alias_name(text)
