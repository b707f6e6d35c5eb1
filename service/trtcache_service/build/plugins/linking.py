"""Checks that a library's dependencies, symbol versions and TensorRT release are available to this process."""

import functools
import os
import platform
import re
import subprocess
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from trtcache.errors import PluginError, listed
from trtcache_service.build.plugins.dynamic_loader import loaded_path
from trtcache_service.build.plugins.elf import Library, program_rpath, read_library
from trtcache_service.build.plugins.installed import Release

_TOKEN = re.compile(r"\$(?:(ORIGIN|LIB|PLATFORM)\b|\{(ORIGIN|LIB|PLATFORM)\})")
_CACHE_LINE = re.compile(r"^\s+(\S+) \(.*\) => (.+)$", re.MULTILINE)
_LIB_FOLDERS = (f"lib/{platform.machine()}-linux-gnu", "lib64", "lib")
_VERSION = re.compile(r"([A-Za-z_]+)_(\d+(?:\.\d+)*)")
_Found = tuple[Path, Library]


def check_links(path: Path, release: Release) -> dict[str, str]:
    """Returns the path of every direct and indirect dependency of a library, or raises if one is unusable.

    TensorRT must already be imported, so that its libraries are found among the loaded ones.
    """
    found: dict[str, _Found | None] = {}
    faults: list[str] = []
    queue: deque[tuple[Path, Library, list[Path]]] = deque([(path, read_library(path), [])])
    while queue:
        user, library, inherited = queue.popleft()
        who = repr(path.name) if user == path else f"{user.name!r}, which {path.name!r} needs,"
        _check_release(who, library, release)
        rpath = _expand(library.rpath, user.parent) + inherited
        for name in library.needed:
            if name not in found:
                loaded = loaded_path(name)
                found[name] = hit = _first_usable([loaded] if loaded else _candidates(name, user, library, rpath))
                if hit and not loaded:
                    queue.append((*hit, rpath))
        if missing := [name for name in library.needed if found[name] is None]:
            faults.append(
                f"{who} needs {listed(missing)}, which the loader cannot find. Install that, or add its folder to the "
                "service's LD_LIBRARY_PATH, or put it beside the plugin and link with -Wl,-rpath,'$ORIGIN'."
            )
        for name, versions in library.needed_versions.items():
            if (hit := found.get(name)) and (fault := _version_fault(who, name, versions, hit[1])):
                faults.append(fault)
    if faults:
        raise PluginError(listed(faults, " "))
    return {name: str(hit[0]) for name, hit in found.items() if hit}


def newest_versions(versions: Iterable[str]) -> dict[str, str]:
    """Returns the highest symbol version of each family, such as GLIBC. An unnumbered version is its own family."""
    numbered = []
    for version in versions:
        match = _VERSION.fullmatch(version)
        numbered.append((match[1], tuple(map(int, match[2].split("."))), version) if match else (version, (), version))
    return {family: version for family, _, version in sorted(numbered)}


def _check_release(who: str, library: Library, release: Release) -> None:
    for name in library.needed:
        if (linked := Release.of_library(name)) and not release.accepts(linked):
            raise PluginError(
                f"{who} was linked to {linked} ({name}), and the builder is {release}. Compile it again for "
                f"{release}, as with `trtcache plugin build`."
            )


def _version_fault(who: str, name: str, versions: list[str], dependency: Library) -> str | None:
    lacking = newest_versions(set(versions) - dependency.defined_versions)
    # The loader accepts a dependency that defines no symbol versions at all.
    if not lacking or not dependency.defined_versions:
        return None
    present = newest_versions(dependency.defined_versions)
    limits = [present[family] for family in lacking if family in present]
    return (
        f"{who} needs {listed(lacking.values())} from {name}, and this machine's "
        f"{f'goes up to {listed(limits)}' if limits else 'lacks that'}. Compile it on this machine, or an older system."
    )


def _candidates(name: str, user: Path, library: Library, rpath: list[Path]) -> Iterator[Path]:
    """Yields the paths where the dynamic loader would look for the dependency `name`, in the order of ld.so(8)."""
    if "/" in name:
        yield from _expand([name], user.parent)
        return
    from_environment = re.split("[:;]", value) if (value := os.environ.get("LD_LIBRARY_PATH")) else []
    program = Path("/proc/self/exe").resolve()
    folders = [] if library.runpath else rpath + _expand(program_rpath(), program.parent)
    folders += _expand(from_environment, program.parent) + _expand(library.runpath, user.parent)
    yield from (folder / name for folder in folders)
    yield from _loader_cache().get(name, [])
    yield from (Path(root, folder, name) for folder in _LIB_FOLDERS for root in ("/", "/usr"))


def _first_usable(paths: Iterable[Path]) -> _Found | None:
    """Returns the first readable library in `paths`, or None.

    Like the dynamic loader, it skips a library for another architecture and fails on a damaged one.
    """
    for path in paths:
        if os.access(path, os.R_OK):
            try:
                return path, read_library(path)
            except PluginError as error:
                if not error.extra.get("architecture"):
                    raise PluginError(f"The dependency {error.detail}") from error
    return None


def _expand(folders: Iterable[str], origin: Path) -> list[Path]:
    """Substitutes $ORIGIN, $LIB and $PLATFORM in library search paths."""

    def filled(folder: str, lib: str) -> Path:
        values = {"ORIGIN": str(origin), "LIB": lib, "PLATFORM": platform.machine()}
        return Path(_TOKEN.sub(lambda match: values[match[1] or match[2]], folder))

    return list(dict.fromkeys(filled(folder, lib) for folder in folders for lib in _LIB_FOLDERS))


@functools.cache
def _loader_cache() -> dict[str, list[Path]]:
    try:
        listing = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, check=False).stdout
    except OSError:
        return {}
    paths: dict[str, list[Path]] = {}
    for name, path in _CACHE_LINE.findall(os.fsdecode(listing)):
        paths.setdefault(name, []).append(Path(path))
    return paths
