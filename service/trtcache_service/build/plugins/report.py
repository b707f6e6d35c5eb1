"""Produces the detailed report on one plugin file that `trtcache plugin check` prints."""

import os
from pathlib import Path

from pydantic import Field

from trtcache.errors import PluginError
from trtcache_service.build.plugins.catalogue import PluginItem, item_of
from trtcache_service.build.plugins.elf import read_library
from trtcache_service.build.plugins.files import PluginDirectory
from trtcache_service.build.plugins.installed import Release
from trtcache_service.build.plugins.linking import newest_versions
from trtcache_service.build.plugins.probe import probe


class PluginReport(PluginItem):
    tried_with: str
    linked_to: list[str] = Field([], description="The TensorRT that it was linked to.")
    versions: list[str] = Field([], description="The highest symbol versions that it needs, such as GLIBC_2.34.")
    libraries: dict[str, str | None] = Field({}, description="Its dependencies, with their paths if all are found.")


def explain(path: Path, backend: str) -> PluginReport:
    """Loads a plugin file in a child process, and reports its operators, dependencies and problems."""
    if not os.path.isfile(path):  # noqa: PTH113  # never raises
        raise PluginError(f"There is no file {str(path)!r}. Give the path of a .so or .py file.")
    directory = PluginDirectory(path.absolute().parent)
    if path.name not in directory.names():
        raise PluginError(f"A plugin's name ends in .so or .py, and starts with no dot. Rename {path.name!r}.")
    files = directory.with_dependencies([path.name])
    probed = probe(backend, directory.folder, files)
    report = PluginReport(**dict(item_of(files, probed)), tried_with=str(probed.release))
    if files[-1].fault is None and files[-1].style != "python":
        library = read_library(path)
        report.linked_to = sorted(set(map(str, filter(None, map(Release.of_library, library.needed)))))
        report.versions = list(
            newest_versions(each for group in library.needed_versions.values() for each in group).values()
        )
        report.libraries = {**dict.fromkeys(library.needed), **probed.dependencies.get(path.name, {})}
    return report
