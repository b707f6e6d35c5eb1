"""Matching the plugin paths of a trtexec line to files in a plugin directory, from which alone builds load."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from trtcache.client.files import file_sha256
from trtcache.errors import PluginError, listed
from trtcache_service.build.plugins.files import PluginDirectory
from trtcache_service.trtexec.line import Line, home_path, refusal

_EMBED = "--setPluginsToSerialize"
_FLAGS = ("--staticPlugins", "--dynamicPlugins", "--plugins", _EMBED)


@contextmanager
def local_plugin_dir(line: Line, configured: Callable[[], Path | None]) -> Iterator[Path | None]:
    """Yield a plugin directory that has the line's files, or None if the configured directory is enough.

    This is only for the local cache, whose user may load any file. The directory holds links to the named files, and
    to the files beside them, which they may depend on.
    """
    paths = [path for text in line.values(*_FLAGS) if (path := home_path(text).absolute()).is_file()]
    folder = configured() if paths else None
    installed = [folder / name for name in PluginDirectory(folder).names()] if folder else []
    if set(map(file_sha256, paths)) <= set(map(file_sha256, installed)):
        yield None
        return
    beside = [path.with_name(name) for path in paths for name in PluginDirectory(path.parent).names()]
    with tempfile.TemporaryDirectory(prefix="trtcache-plugins-") as links:
        for name, path in {path.name: path for path in reversed([*paths, *beside, *installed])}.items():
            Path(links, name).symlink_to(path.absolute())
        yield Path(links)


def set_plugins(line: Line, installed: Callable[[], Mapping[str, str | None]], place: str) -> None:
    """Set the plugin options. `installed` returns each plugin's SHA-256 by name, and `place` names their folder."""
    if (first := line.first_of(*_FLAGS)) is None:
        return
    digests = installed()
    names = {(flag, text): _match(line, flag, text, digests, place) for flag, text in line.given if flag in _FLAGS}
    line.set("plugins", sorted(set(names.values())), first)
    if embedded := {name for (flag, _), name in names.items() if flag == _EMBED}:
        if others := set(names.values()) - embedded:
            raise refusal(_EMBED, f"an engine embeds all of its plugins or none. Name {listed(sorted(others))} too")
        line.set("embed_plugins", True, _EMBED)


def _match(line: Line, flag: str, text: str, digests: Mapping[str, str | None], place: str) -> str:
    path = home_path(text)
    if not path.is_file():
        if "/" not in text and text in digests:  # trtexec would leave such a name to the loader's search, too
            line.notes.append(f"{flag} names {text!r}, which is no file here, so the one in {place} is used.")
            return text
        raise PluginError(f"{flag} names {text!r}, which is no file. Give its path, or a bare name from {place}.")
    digest = file_sha256(path)
    # Another file name matches too, because libscale.so is often a link to libscale.so.1.
    if name := next((it for it in (path.name, *sorted(digests)) if digests.get(it) == digest), None):
        return name
    fault = (
        f"the {path.name} in {place} has other bytes (SHA-256 {digests[path.name]}, not {digest})"
        if path.name in digests
        else f"{place} has {f'only {listed(sorted(digests))}' if digests else 'no plugins'}"
    )
    raise PluginError(f"{flag} names {text!r}, but {fault}. Plugins are loaded from there alone: install this file.")
