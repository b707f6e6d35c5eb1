"""Checking the files of a request, and keeping them for its job."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from trtcache.capabilities import title
from trtcache.errors import BlobMissingError, InvalidCalibrationError, TooLargeError, UnavailableError
from trtcache.keys.specs import SCALES_SUPPLIED, BuildSpec
from trtcache.options import BuilderOptions, CalibrationOptions, QuantizationOptions
from trtcache.precisions import PRECISIONS
from trtcache.request import OPTIONAL_PARTS, BuildRequest
from trtcache.store.job import Job
from trtcache.store.manifests import EngineManifest, StoredSource
from trtcache.store.operations.uploads import Upload
from trtcache.store.store import Store
from trtcache_service.engines.model_reader import ModelReader
from trtcache_service.jobs.interface import Runner


class RequestFiles:
    """The files of one request, with the summary of its model."""

    def __init__(
        self,
        store: Store,
        reader: ModelReader,
        request: BuildRequest,
        uploads: Mapping[str, Upload],
        *,
        blocking: bool = True,
    ) -> None:
        """`uploads` has the files that came with the request, by digest. The others must be in the store."""
        self._store = store
        self._request = request
        self.names: dict[str, str] = {}  # These are the names of the files, by request field.
        self._all_uploads = uploads
        self._read = partial(reader.read, request, self._uploads, blocking=blocking)
        with self._naming_evicted_blobs():
            self.summary, self.selection = store.summaries.get(request) or self._read()
        if request.options.precision != "fp32":  # The key of such a request depends on the summary's newest members.
            with suppress(BlobMissingError):  # Without its model, the request can still hit the older engine.
                self.read_in_full()

    def read_in_full(self) -> None:
        """Read the model again if an older trtcache made its summary, which then lacks what a new spec needs."""
        if self.summary.has_layers_in_branches is None:
            with self._naming_evicted_blobs():
                self.summary, self.selection = self._read()

    def check_for(self, spec: BuildSpec) -> None:
        """Refuse missing files and unusable data now, since the job would certainly fail on them."""
        paths = self._paths()
        opened = []
        for feed in spec.feeds():
            from trtcache_service.build.model.feeds import open_feed  # This loads NumPy.

            try:
                with self._naming_evicted_blobs():
                    opened.append(open_feed(paths[feed.data], feed, self._request, self.summary))
                    _ = opened[-1].samples  # Counting the samples reads every header.
            except (InvalidCalibrationError, TooLargeError):
                if feed.data not in self._uploads:  # The stored blob may have been damaged.
                    self._store.uploads.verify([feed.data])
                raise
        # One of the two data sets may hold arrays, as long as the other holds images for the recipe.
        has_recipe = bool(self._request.options.calibration.preprocess)
        calibrates = any(feed.role == "calibration_data" for feed in spec.feeds())
        if has_recipe and calibrates and not any(dataset.has_images for dataset in opened):
            raise InvalidCalibrationError(
                "calibration.preprocess applies to images, but the data holds none; arrays are fed as they are. "
                "Leave the recipe out, or give the images."
            )

    def keep_after_hit(self) -> None:
        """Keep the uploads of a hit, so that a later request with other options can name them by digest."""
        for upload in self._uploads.values():
            with suppress(OSError):  # The hit is valid without them.
                self._store.uploads.keep_after_hit(upload)

    def record_as_source(self, entry: EngineManifest, spec: BuildSpec) -> EngineManifest:
        """Let a hit's entry take this request's files, if it lacks its source. The hit is valid either way."""
        sources = self._store.sources
        if entry.source:
            is_needed = entry.source.wanted or not sources.is_kept(entry.source)
        else:  # A first source is used with the entry's own table and statistics, which name tensors.
            is_needed = entry.spec.lowering is None or entry.spec.tensor_names == self.summary.tensor_names
        if is_needed:
            with suppress(OSError, UnavailableError):
                return sources.record_from_hit(entry, StoredSource.of(self._request, self.names), spec)
        return entry

    @contextmanager
    def accepting(self, job: Job, runner: Runner | None) -> Iterator[Job]:
        """Store the files, and yield the job for the block to enqueue. Without `runner`, the queue has no limit."""
        check_queue = partial(runner.check_queue, job.key) if runner else lambda: None
        with self._store.uploads.accepting_job(
            job.key, self._request.digests(), self._uploads, check_queue
        ) as new_blobs:
            yield job.model_copy(update={"new_blobs": new_blobs, "file_names": self.names})

    def unused(self, spec: BuildSpec) -> list[str]:
        """A warning for each thing that was sent and has no effect."""
        request = self._request
        notes = [
            f"The external data {name!r} was not used: no live weight of the model lies in it."
            for name in sorted(request.external_data.keys() - self.summary.external_files.values())
            if not request.reference_model
        ]
        used: set[str] = {feed.role for feed in spec.feeds()}
        if spec.calibration and spec.calibration.method == SCALES_SUPPLIED:
            used.add("calibration_table")
        if request.reference_model and spec.target:
            used.add("reference_model")
            if not (spec.lowering and spec.lowering.has_reference):
                notes.append("reference_model was not used: there is no validation_data to compare the models on.")
        unused = [part for part in OPTIONAL_PARTS if getattr(request, part) and part not in used]
        if request.options.keep_float and not spec.lowering:
            unused.append("keep_float")
        row = PRECISIONS[request.options.precision]
        if request.options.remainder == "fp16" and not row.is_quantized:
            unused.append("remainder")
        if request.options.quantization.block_size != QuantizationOptions().block_size and not row.is_weights_only:
            unused.append("quantization.block_size")
        notes += _lacking_settings(request.options.builder, spec) if spec.target else []
        if request.options.embed_plugins and not spec.plugins:
            notes.append("embed_plugins was not used: no plugins are named.")
        calibration = request.options.calibration
        if calibration.method != "percentile" and calibration.percentile != CalibrationOptions().percentile:
            notes.append(f"calibration.percentile was not used: the method is {calibration.method}, not percentile.")
        if self.summary.has_int8_qdq:
            reason = "the model has its own Q/DQ scales"
        else:
            reason = f"precision {spec.precision} has no need of it" if spec.target else "this table has no need of it"
        return notes + [f"{name} was not used: {reason}." for name in unused]

    @property
    def _uploads(self) -> dict[str, Upload]:
        """The uploads that the request uses, and that have not been moved into the store yet."""
        digests = set(self._request.digests()) if self._all_uploads else set()
        return {digest: it for digest, it in self._all_uploads.items() if digest in digests and it.path.exists()}

    def _paths(self) -> Mapping[str, Path]:
        return self._store.uploads.paths(self._request.digests(), self._uploads)

    @contextmanager
    def _naming_evicted_blobs(self) -> Iterator[None]:
        """Turn the loss of a blob that was evicted during the block into the error that asks for it again."""
        try:
            yield
        except FileNotFoundError:
            self._paths()
            raise


def _lacking_settings(asked: BuilderOptions, spec: BuildSpec) -> list[str]:
    """A warning for each setting that was left out because this TensorRT does not have it."""
    tuning = (name for name, it in asked.settings() if it.is_tuning)
    lacking = [f"builder.{name}" for name in tuning if getattr(asked, name) != getattr(spec.builder, name)]
    if sources := sorted(set(asked.tactic_sources.split(",")) - {"", *spec.builder.tactic_sources.split(",")}):
        lacking.append(f"builder.tactic_sources {','.join(sources)}")
    tensorrt = title(spec.engine_target.backend, spec.engine_target.version)
    return [f"{name} was not used: {tensorrt} has no such setting." for name in lacking]
