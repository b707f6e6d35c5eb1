"""Loads a job's plugins in its build process.

They are loaded from private copies, whose digests are checked against the job's cache key.
"""

import os
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtcache.errors import PluginError, listed
from trtcache.keys.specs import PluginDigests
from trtcache_service.build.plugins.catalogue import digests_of
from trtcache_service.build.plugins.files import PluginDirectory, PluginFile
from trtcache_service.build.plugins.installed import Release, prepare_for_plugins
from trtcache_service.build.plugins.operators import Operator, operator_for
from trtcache_service.build.plugins.probe import probe
from trtcache_service.build.plugins.registering import already_registered, register, registered


@dataclass(frozen=True)
class LoadedPlugins:
    """The plugins that a build process has loaded. Their paths are valid until the job's scratch folder is removed."""

    folder: Path = Path()
    files: list[PluginFile] = field(default_factory=list)
    providers: dict[Operator, str] = field(default_factory=dict)
    digests: PluginDigests = field(default_factory=PluginDigests)
    self_registering: set[str] = field(default_factory=set)

    def operator_libraries(self) -> list[Path]:
        """Returns the libraries to pass to ONNX Runtime's register_custom_ops_library."""
        return [self.folder / file.name for file in self.files if file.for_onnxruntime]

    def paths_to_embed(self) -> list[str]:
        """Returns the libraries to embed in the engine through TensorRT's plugins_to_serialize.

        It raises for a plugin that does not export getCreators. TensorRT would embed the file but could not load it.
        """
        files = [file for file in self.files if file.name in self.providers.values()]
        if refused := [repr(file.name) for file in files if file.style != "dynamic"]:
            raise PluginError(
                f"{listed(refused)} cannot be embedded: an engine holds only libraries that export getCreators. "
                "Leave out embed_plugins, and load the plugin in the program that runs the engine."
            )
        return [str(self.folder / file.name) for file in files]

    def needed_by(self, model: ir.Model, *, embedded: bool = False) -> list[dict[str, Any]]:
        """Describes, for the engine info, the plugins that `model` uses and the libraries that they depend on."""
        used = {operator_for(node, self.providers) for node in ir.traversal.RecursiveGraphIterator(model.graph)}
        entries: list[dict[str, Any]] = []
        linked: set[str] = set()
        for file in reversed(self.files):  # Visit each file before its dependencies.
            own = [operator for operator, name in self.providers.items() if name == file.name]
            operators = [asdict(operator) for operator in own if operator in used]
            if operators or file.name in linked:
                linked.update(file.needed)
                facts = {"style": file.style, "operators": operators, "embedded": embedded and bool(own)}
                if file.style == "dynamic" and file.name in self.self_registering:
                    facts["self_registering"] = True
                entries.append({"name": file.name, "sha256": file.digest, **facts})
        return entries[::-1]


def load_plugins(trt: Any, folder: Path | None, digests: Mapping[str, str], scratch: Path) -> LoadedPlugins:
    """Copies, verifies and registers a job's plugins. Call it once per process, before parsing the model.

    `digests` maps file names to the digests that `Catalogue.resolve` gave for the engine's key.
    """
    if not digests:
        return LoadedPlugins()
    copies = PluginDirectory(_copy(PluginDirectory(folder), digests, scratch))
    files = copies.with_dependencies(digests)
    actual = {file.name: file.digest for file in files}
    if changed := [repr(name) for name, digest in actual.items() if digests.get(name) != digest]:
        raise PluginError(f"{listed(changed)} changed after the request was accepted. Send the request again.")

    providers = _probe_each(Release.of_module(trt).backend, copies, files)
    if taken := sorted(registered(trt) & providers.keys()):
        raise already_registered(providers[taken[0]], taken[0])
    prepare_for_plugins(trt)
    self_registering = set()
    for file in files:
        if register(trt, copies.folder, file)[1]:
            self_registering.add(file.name)
    if lost := sorted(providers.keys() - registered(trt)):
        raise PluginError(
            f"{providers[lost[0]]!r} provides {lost[0]} alone, but not beside the other plugins. Name fewer of them."
        )
    return LoadedPlugins(copies.folder, files, providers, digests_of(copies, list(digests)), self_registering)


def _probe_each(backend: str, copies: PluginDirectory, files: list[PluginFile]) -> dict[Operator, str]:
    """Probes each plugin in its own child process, and returns the name of the file that provides each operator.

    Separate processes are needed to detect duplicates, because TensorRT may silently ignore a second registration.
    """
    providers: dict[Operator, str] = {}
    tried: set[str] = set()
    for file in reversed(files):
        if file.name in tried:  # It was already probed as a dependency of another plugin.
            continue
        probed = probe(backend, copies.folder, copies.with_dependencies([file.name]))
        if probed.fault:
            raise PluginError(probed.fault.replace(f"{copies.folder}{os.sep}", ""))
        tried.update(probed.operators)
        for name, operators in probed.operators.items():
            for operator in operators:
                if (other := providers.setdefault(operator, name)) != name:
                    raise PluginError(f"{name!r} and {other!r} both provide {operator}. Name only one of them.")
    return providers


def _copy(source: PluginDirectory, digests: Mapping[str, str], scratch: Path) -> Path:
    """Copies the plugin files into `scratch`, and returns the folder of the copies.

    The surrounding files and folders are mirrored as symbolic links, so that an RPATH like $ORIGIN/../lib still works.
    """
    files = source.with_dependencies(digests)
    original = source.folder.resolve()
    levels = max((folder.split("/").count("..") for file in files for folder in file.search_path), default=0)
    top = [original, *original.parents][min(levels, len(original.parents))]
    mirror = scratch.absolute() / "plugins"
    for step in original.relative_to(top).parts:
        _link_entries(top, mirror, but={step})
        top, mirror = top / step, mirror / step
    _link_entries(original, mirror, but=set(digests))
    for name in digests:
        shutil.copyfile(original / name, mirror / name)
    return mirror


def _link_entries(folder: Path, mirror: Path, *, but: set[str]) -> None:
    mirror.mkdir(parents=True)
    if os.access(folder, os.R_OK):
        for entry in folder.iterdir():
            if entry.name not in but:
                (mirror / entry.name).symlink_to(entry)
