"""Lists, hashes and classifies the files in a plugin directory without loading them."""

import difflib
import hashlib
import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Literal

from trtcache.errors import PluginError, listed
from trtcache.support.file_state import FileState, state_of
from trtcache_service.build.plugins.elf import Library, parse_library

# How a plugin registers with TensorRT: "dynamic" exports getCreators, "static" uses REGISTER_TENSORRT_PLUGIN, and
# "python" registers when it is imported.
Style = Literal["dynamic", "static", "python"]

_NAME = re.compile(r"[^./\0][^/\0]*\.(py|so(\.\d+)*)", re.IGNORECASE)
_ENTRY_POINTS = ("getCreators", "getPluginCreators")
_SETTING = "--plugin-dir or TRTCACHE_PLUGIN_DIR"
# The digest of a file that changed this recently is not cached. Timestamps are coarse, so the file could change again
# without getting a new one.
SETTLE_SECONDS = 2.0


@dataclass(frozen=True)
class PluginFile:
    """A file in the plugin directory, with its SHA-256 digest and what its ELF metadata says about it."""

    name: str
    digest: str
    style: Style | None = None
    for_onnxruntime: bool = False
    needed: tuple[str, ...] = ()
    search_path: tuple[str, ...] = ()
    fault: str | None = None  # why the file is not a valid library for this machine


def describe(file: BufferedReader, name: str) -> PluginFile:
    """Hashes and classifies an open plugin file. An invalid library gets a `fault` and does not raise."""
    digest = hashlib.file_digest(file, "sha256").hexdigest()
    if name.lower().endswith(".py"):
        return PluginFile(name, digest, "python")
    try:
        library = parse_library(file, name)
    except PluginError as error:
        return PluginFile(name, digest, fault=error.detail)
    for_onnxruntime = "RegisterCustomOps" in library.exports
    return PluginFile(name, digest, _style(library), for_onnxruntime, library.needed, library.rpath + library.runpath)


def _style(library: Library) -> Style | None:
    if not library.exports.isdisjoint(_ENTRY_POINTS):
        return "dynamic"
    return "static" if "getPluginRegistry" in library.imports else None


class PluginDirectory:
    """Reads the files of a plugin directory, and caches each digest until its file changes. It is thread-safe."""

    def __init__(self, folder: Path | None) -> None:
        # The path must be absolute, because dlopen searches its library path for a bare file name.
        self._folder = folder and folder.absolute()
        self._known: dict[str, tuple[FileState, PluginFile]] = {}

    @property
    def folder(self) -> Path:
        if self._folder is None:
            raise PluginError(f"Plugins are asked for, but there is no plugin directory. Set {_SETTING}.")
        return self._folder

    def names(self) -> list[str]:
        try:
            with os.scandir(self.folder) as entries:
                names = [entry.name for entry in entries if _NAME.fullmatch(entry.name) and entry.name.isprintable()]
        except OSError as error:
            raise PluginError(
                f"The plugin directory {str(self.folder)!r} cannot be read: {error.strerror}. Check {_SETTING}."
            ) from error
        return sorted(name for name in names if os.path.isfile(self.folder / name))  # noqa: PTH113  # never raises

    def with_dependencies(self, wanted: Iterable[str]) -> list[PluginFile]:
        """Returns the wanted files and the libraries in this directory that they depend on, dependencies first."""
        names = self.names()
        present, seen, files = set(names), set(), []

        def visit(name: str) -> None:
            if name not in seen:
                seen.add(name)
                file = self._file(name)
                for dependency in filter(present.__contains__, file.needed):
                    visit(dependency)
                files.append(file)

        for name in sorted(set(wanted)):
            if name not in present:  # Only listed names are accepted, which rules out path traversal.
                raise _missing(name, names)
            visit(name)
        return files

    def _file(self, name: str) -> PluginFile:
        try:
            with (self.folder / name).open("rb") as file:
                status = os.fstat(file.fileno())
                state = state_of(status)
                known = self._known.get(name)
                if known and known[0] == state:
                    return known[1]
                settled = abs(time.time() - status.st_ctime) >= SETTLE_SECONDS
                described = describe(file, name)
        except OSError as error:
            raise PluginError(f"The plugin {name!r} cannot be read: {error.strerror}. Check the file.") from error
        if settled:
            self._known[name] = state, described
        return described


def _missing(name: str, names: list[str]) -> PluginError:
    folded = {each.lower(): each for each in names}
    nearest = difflib.get_close_matches(name[-255:].rpartition("/")[2].lower(), folded, n=1, cutoff=0.5)
    hint = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
    return PluginError(
        f"The plugin directory has no {name[:255]!r}.{hint} It has {listed(names) or 'no .so or .py files'}. Give the "
        "name of an installed plugin, with no folder, or have the file installed there."
    )
