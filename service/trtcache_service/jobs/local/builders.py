"""This machine as the only builder."""

from collections.abc import Iterable
from pathlib import Path

from trtcache.keys.specs import BuildSpec, PluginDigests
from trtcache.options import Options
from trtcache.request import BuildRequest
from trtcache.target import AvailableTarget
from trtcache_service.build.host.targets import Host
from trtcache_service.build.plugins.catalogue import Catalogue


class LocalBuilders:
    def __init__(self, host: Host, catalogue: Catalogue, *, has_bucket: bool) -> None:
        self._host = host
        self._catalogue = catalogue
        self._has_bucket = has_bucket

    @property
    def last_report(self) -> str | None:
        return None if self._has_bucket else self._host.last_report

    @property
    def probe_arguments(self) -> list[str]:
        return self._host.probe_arguments

    def targets(self) -> list[AvailableTarget]:
        return self._host.targets()

    def targets_for(self, options: Options) -> list[AvailableTarget]:
        return self.targets()

    def plugins_for(self, options: Options) -> PluginDigests:
        return self._catalogue.resolve(options.plugins)

    def workers(self) -> dict[str, int]:
        return {}

    def watched_paths(self, plugins: Iterable[str]) -> list[Path]:
        return [*self._host.watched_paths(), *self._catalogue.paths(plugins)]

    def check_for(self, request: BuildRequest, spec: BuildSpec) -> None:
        """What this machine has planned, it can run."""
