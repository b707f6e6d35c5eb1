"""The state that the steps of a job share: its model, TensorRT, plugins, folders and log."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from trtcache.errors import InvalidOptionsError, TargetUnavailableError, TrtcacheError, UnavailableError
from trtcache.keys.specs import BuildSpec, DataSpec
from trtcache.record import Progress
from trtcache.request import BuildRequest
from trtcache.store.job import Job
from trtcache.store.store import Store
from trtcache.target import AvailableTarget, choose
from trtcache_calibration.cast.widening import widen_bf16
from trtcache_calibration.data.datasets import Dataset
from trtcache_calibration.graph import runtime
from trtcache_calibration.graph.fold import fold_constants
from trtcache_service.build.host.survey import survey
from trtcache_service.build.host.targets import available_targets
from trtcache_service.build.model.feeds import open_feed
from trtcache_service.build.model.load import load_job
from trtcache_service.build.plugins.loading import LoadedPlugins, load_plugins
from trtcache_service.build.process.log import BuildLog
from trtcache_service.build.tensorrt.backend import Backend
from trtcache_service.build.tensorrt.trial_process import TrialSetup
from trtcache_service.build.tensorrt.trials import Trials
from trtcache_service.settings import Settings


class BuildContext:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        job: Job,
        folder: Path,
        log: BuildLog,
        set_fallback: Callable[[TrtcacheError | None], None],
    ) -> None:
        """`set_fallback` sets the error that the job fails with if this process is stopped."""
        self.set_fallback = set_fallback
        self.store, self.job, self.folder, self.log = store, job, folder, log
        self._settings = settings
        self.scratch = folder / "scratch"  # the rest of `folder` is published
        self.scratch.mkdir()
        log.report(Progress(step="load"))
        self.loaded = load_job(store, job)
        self.plugins = LoadedPlugins()
        if job.spec.plugins:
            self.plugins = load_plugins(self.backend.trt, settings.plugin_dir, job.spec.plugins, self.scratch)
            runtime.operator_libraries[:] = self.plugins.operator_libraries()

    @cached_property
    def targets(self) -> list[AvailableTarget]:
        return available_targets(survey(self._settings.backend, self._settings.gpus))

    @cached_property
    def backend(self) -> Backend:
        choice = choose(self.targets, self.job.request.options.target, self.job.spec.number_types or ())
        return Backend(choice, self.store, self.log)

    @cached_property
    def trials(self) -> Trials:
        """The first use waits for a GPU, because classic TensorRT parses only with one."""
        gpu = self.backend.device.gpu if self.backend.device else None
        setup = TrialSetup(self.backend.choice.target, self.store.root, gpu, self.plugins)
        return Trials(setup, self._settings.build_memory)

    @contextmanager
    def using_trials(self) -> Iterator[Trials]:
        """The trial process ends with the block, so that its memory is free for what follows."""
        earlier = self.trials.builds
        with closing(self.trials):
            yield self.trials
        if builds := self.trials.builds - earlier:
            self.log.write("info", f"Made {builds} trial build{'s' if builds > 1 else ''}.")

    def confirm_key(self, resolve_again: Callable[[], BuildSpec]) -> None:
        """Check that the key, computed again from this process's model, TensorRT, GPU and plugins, is the job's key."""
        accepted = self.job.spec
        try:
            actual = resolve_again()
        except (TargetUnavailableError, InvalidOptionsError) as error:
            raise UnavailableError(f"The job was accepted for another TensorRT or GPU. {error.detail}") from None
        if actual.key != accepted.key:
            raise UnavailableError(
                f"The job was accepted for the target ({accepted.target}), but gets another key from the worker, "
                f"which has ({actual.target}). TensorRT, the GPU or trtcache has changed since; send the request again."
            )

    def fold(self) -> None:
        """Make the changes to the model that come before partitioning and calibration."""
        if (lowering := self.job.spec.lowering) and lowering.widens_bf16:
            model = widen_bf16(self.loaded.model, self.store.root, self.new_scratch("widened"))
            self.loaded = replace(self.loaded, model=model)
        if self.job.spec.folds:
            self.log.report(Progress(step="fold"))
            model = fold_constants(self.loaded.model, self.store.root, self.new_scratch("folded"))
            self.loaded = replace(self.loaded, model=model)

    def dataset(self, feed: DataSpec) -> Dataset:
        self.store.uploads.verify([feed.data])
        return open_feed(self.store.uploads.path(feed.data), feed, self.loaded.request, self.loaded.summary)

    def for_graph(self, request: BuildRequest, spec: BuildSpec, name: str) -> "BuildContext":
        """A context in which another request's model is converted. The plugins of this job are loaded already."""
        job = self.job.model_copy(update={"request": request, "spec": spec.model_copy(update={"plugins": {}})})
        return BuildContext(self.store, self._settings, job, self.new_scratch(name), self.log, self.set_fallback)

    def new_scratch(self, name: str) -> Path:
        (path := self.scratch / name).mkdir(exist_ok=True)
        return path
