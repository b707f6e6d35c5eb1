"""This machine as the only builder."""

from collections.abc import Iterable
from pathlib import Path

from trtcache.errors import TrtcacheError
from trtcache.keys.specs import PluginDigests
from trtcache.options import Options
from trtcache.store.job import Job
from trtcache.target import AvailableTarget, choose
from trtcache_service.build.host.targets import Host
from trtcache_service.build.plugins.catalogue import Catalogue, PluginItem
from trtcache_service.settings import Settings


class LocalBuilders:
    def __init__(self, settings: Settings) -> None:
        self._host = Host(settings.backend, settings.gpus)
        self.catalogue = Catalogue(settings.plugin_dir)

    def targets(self) -> list[AvailableTarget]:
        return self._host.targets()

    def targets_for(self, options: Options) -> list[AvailableTarget]:
        return self.targets()

    def plugins_for(self, options: Options) -> PluginDigests:
        return self.catalogue.resolve(options.plugins)

    def plugins(self) -> list[PluginItem]:
        return self.catalogue.items(self.targets()[0].own())

    def workers(self) -> dict[str, int]:
        return {}

    def version(self) -> object:
        return self._host.known_targets()

    def watched_paths(self, plugins: Iterable[str]) -> list[Path]:
        return [*self._host.watched_paths(), *self.catalogue.paths(plugins)]

    def check_for(self, job: Job) -> None:
        """This machine resolved the job's spec itself, so it can run the job."""

    def can_run(self, job: Job) -> bool:
        """Whether this machine has the target and the plugins of a job that another process has accepted."""
        options = job.request.options
        try:
            if (target := job.required_target) is not None:
                choice = choose(self.targets(), options.target)
                if target not in (choice.target, *(source.own() for source in choice.sources)):
                    return False
            return not job.spec.plugins or self.plugins_for(options).engine == job.spec.plugins
        except TrtcacheError:
            return False

    def forget(self) -> None:
        """Look at TensorRT and the GPUs again before the next request."""
        self._host.forget()
