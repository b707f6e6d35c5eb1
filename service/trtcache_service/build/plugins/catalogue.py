"""The server's view of the plugin directory. Plugins are loaded only in child processes, never in the server."""

import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel, Field

from trtcache.errors import PluginError, TrtcacheError, UnavailableError, UnsupportedOperatorError, listed
from trtcache.keys.specs import PluginDigests
from trtcache.target import Target
from trtcache_service.build.plugins.files import PluginDirectory, PluginFile, Style
from trtcache_service.build.plugins.operators import Operator
from trtcache_service.build.plugins.probe import ProbeResult, no_creators, probe

# A failed probe is cached only this long, because installing a dependency can fix a plugin without changing its file.
FAULT_SECONDS = 60.0


class PluginItem(BaseModel):
    name: str = Field(description="The name to give in the option `plugins`.")
    sha256: str | None = Field(description="Null if the file cannot be read.")
    style: Style | None = Field(None, description="How it registers with TensorRT. Null if it does not.")
    onnxruntime: bool = Field(False, description="Whether it provides operators to ONNX Runtime, for calibration.")
    operators: list[Operator] = Field([], description="The operators that it provides to TensorRT.")
    needs: list[str] = Field([], description="The libraries in the plugin directory that it depends on.")
    problems: list[str] = Field([], description="Why it cannot be used.")


def digests_of(directory: PluginDirectory, names: Sequence[str]) -> PluginDigests:
    """Returns the digests of the named plugins and their dependencies, without running any plugin code.

    It raises if a file is not a valid library or has no way to register operators.
    """
    if not names:
        return PluginDigests()
    files = directory.with_dependencies(names)
    needed = {name for file in files for name in file.needed}
    for file in files:
        if file.fault:
            raise PluginError(file.fault)
        if not (file.style or file.for_onnxruntime or file.name in needed):
            raise PluginError(no_creators(file))
    for_runtime = [file.name for file in files if file.for_onnxruntime]
    return PluginDigests(_by_name(files), _by_name(directory.with_dependencies(for_runtime) if for_runtime else []))


def _by_name(files: Iterable[PluginFile]) -> dict[str, str]:
    return dict(sorted((file.name, file.digest) for file in files))


def item_of(files: Sequence[PluginFile], probed: ProbeResult) -> PluginItem:
    """Makes a plugin's catalogue entry from its probe. `files` lists its dependencies and then the plugin itself."""
    *dependencies, file = files
    return PluginItem(
        name=file.name,
        sha256=file.digest,
        style=file.style,
        onnxruntime=file.for_onnxruntime,
        operators=probed.operators.get(file.name, []),
        needs=sorted(dependency.name for dependency in dependencies),
        problems=[probed.fault] if probed.fault else [],
    )


class Catalogue:
    """Lists the plugins in a directory and resolves their names to digests. It is thread-safe; any method may block."""

    def __init__(self, folder: Path | None) -> None:
        self._has_folder = folder is not None
        self._directory = PluginDirectory(folder)
        self._probed: dict[str, tuple[object, float, PluginItem]] = {}
        self._probing = threading.Lock()

    def resolve(self, names: Sequence[str]) -> PluginDigests:
        """Returns the digests of the named plugins for cache keys.

        It starts no process and reads only changed files.
        """
        return digests_of(self._directory, names)

    def paths(self, names: Iterable[str]) -> list[Path]:
        """Returns the paths of plugin files, and of their folder, in which a library that they link to could appear.

        The names must have come from `resolve`, which validates them.
        """
        files = [self._directory.folder / name for name in names]
        return [*files, self._directory.folder] if files else []

    def items(self, target: Target) -> list[PluginItem]:
        """Lists the plugins and their operators. A new or changed file is first loaded in a child process."""
        if not self._has_folder:
            return []
        items = [self._item(name, target) for name in self._directory.names()]
        needed = {name for item in items for name in item.needs}
        # Leave out libraries that are only dependencies of a plugin, as they are not expected to provide operators.
        return [item for item in items if item.style or item.onnxruntime or item.name not in needed]

    def with_hint(self, error: TrtcacheError, named: Sequence[str], target: Target) -> TrtcacheError:
        """Adds to an `unsupported_operator` error the names of the plugins that provide the missing operators.

        Any other error is returned unchanged.
        """
        if not isinstance(error, UnsupportedOperatorError) or not error.extra.get("nodes"):
            return error
        try:
            items = self.items(target)
        except (PluginError, UnavailableError):  # The original error matters more than a failure to list plugins.
            return error
        lacking = {node["operator"] for node in error.extra["nodes"]}
        hints, providers = [], []
        for item in items:
            if offered := listed(str(operator) for operator in item.operators if operator.name in lacking):
                providers.append(item.name)
                hints.append(
                    f"The plugin {item.name!r} provides {offered}: "
                    + (
                        "give the node the text attributes plugin_version and plugin_namespace, to agree with that."
                        if item.name in named
                        else "name it in the option `plugins`, or with --plugin."
                    )
                )
        if not hints:
            return error
        return UnsupportedOperatorError(f"{error.detail} {listed(hints, ' ')}", **error.extra | {"plugins": providers})

    def _item(self, name: str, target: Target) -> PluginItem:
        try:
            files = self._directory.with_dependencies([name])
        except PluginError as error:
            return PluginItem(name=name, sha256=None, problems=[error.detail])
        state = target.backend, target.version, files
        with self._probing:
            known = self._probed.get(name)
            if known is None or known[0] != state or (known[2].problems and time.monotonic() >= known[1]):
                item = item_of(files, probe(target.backend, self._directory.folder, files))
                known = self._probed[name] = state, time.monotonic() + FAULT_SECONDS, item
            return known[2]
