"""Reading, checking and keeping the files of a request."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from trtcache.errors import BlobMissingError, InvalidCalibrationError, TooLargeError
from trtcache.graph.summary import ModelSummary, Selection
from trtcache.keys.specs import SCALES_SUPPLIED, BuildSpec
from trtcache.options import CalibrationOptions
from trtcache.request import BuildRequest
from trtcache.store.blobs import Upload
from trtcache.store.store import Store
from trtcache_service.jobs.interface import Runner
from trtcache_service.jobs.publish import drop_uploads


class Intake:
    """Libraries are imported late here: a hit needs neither onnx nor NumPy."""

    def __init__(self, store: Store, request: BuildRequest, uploads: Mapping[str, Upload]) -> None:
        """`uploads` holds, by digest, the files that came with the request; the rest must be in the store."""
        self._store = store
        self._request = request
        self._uploads = uploads
        remembered = store.summaries.get(request)
        self._is_remembered = remembered is not None
        with self._naming_evicted_blobs():
            self.summary, self.selection = remembered or self._read_model()

    @contextmanager
    def _naming_evicted_blobs(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            self._paths()
            raise

    def read_in_full(self) -> None:
        """For a miss. What an older trtcache remembered of the model lacks members that a new plan needs."""
        if self.summary.number_types is None:
            with self._naming_evicted_blobs():
                self.summary, self.selection = self._read_model()
            self._is_remembered = False

    def check_for(self, spec: BuildSpec) -> None:
        """Refuse now what the job would certainly fail on."""
        paths = self._paths()
        opened = []
        for feed in spec.feeds():
            from trtcache_service.build.model.feeds import open_feed

            try:
                with self._naming_evicted_blobs():
                    opened.append(open_feed(paths[feed.data], feed, self._request, self.summary))
                    _ = opened[-1].samples  # reads every header
            except (InvalidCalibrationError, TooLargeError):
                self._verify(feed.data)  # the fault may be the disk's
                raise
        # Either data set may be arrays, as long as the recipe is for the other.
        has_recipe = bool(self._request.options.calibration.preprocess)
        calibrates = any(feed.role == "calibration_data" for feed in spec.feeds())
        if has_recipe and calibrates and not any(dataset.has_images for dataset in opened):
            raise InvalidCalibrationError(
                "calibration.preprocess applies to images, but the data holds none; arrays are fed as they are. "
                "Leave the recipe out, or give the images."
            )

    def keep_for_later(self) -> None:
        """After a hit, so that a request by digest for other options need not upload again."""
        for digest, upload in self._uploads.items():
            if digest in self._request.digests():
                with suppress(OSError):  # the hit stands without it
                    self._store.blobs.keep(upload)
        self._remember()

    @contextmanager
    def kept_for_job(self, key: str, runner: Runner | None) -> Iterator[dict[str, int]]:
        """Yields the stamps of the new blobs, with the locks under which nothing is evicted before the job exists.

        With no `runner`, the length of its queue is not checked.
        """
        store, digests = self._store, self._request.digests()
        uploads = {digest: self._uploads[digest] for digest in digests if self._is_uploaded(digest)}
        for upload in uploads.values():
            store.blobs.prepare(upload)
        self._remember()
        with store.locks.space():
            if runner:
                runner.check_queue(key)
            self._paths()
            stamps: dict[str, int] = {}
            try:
                for digest in digests:
                    if digest not in uploads:
                        store.blobs.touch(digest)
                    elif (stamp := store.blobs.keep(uploads[digest])) is not None:
                        stamps[digest] = stamp
                with store.locks.changing(key):
                    yield stamps
            except OSError:
                drop_uploads(store, stamps)
                raise

    def _remember(self) -> None:
        if not self._is_remembered:
            self._store.summaries.put(self._request, self.summary, self.selection)
            self._is_remembered = True

    def unused(self, spec: BuildSpec) -> list[str]:
        """A warning for each thing that was sent and has no effect."""
        request = self._request
        notes = [
            f"The external data {name!r} was not used: no live weight of the model lies in it."
            for name in sorted(request.external_data.keys() - self.summary.external_files.values())
        ]
        used: set[str] = {feed.role for feed in spec.feeds()}
        if spec.calibration and spec.calibration.method == SCALES_SUPPLIED:
            used.add("calibration_table")
        parts = ("calibration_data", "validation_data", "calibration_table")
        unused = [part for part in parts if getattr(request, part) and part not in used]
        if request.options.keep_float and not spec.lowering:
            unused.append("keep_float")
        if request.options.remainder != "fp32" and request.options.precision != "int8":
            unused.append("remainder")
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

    def _read_model(self) -> tuple[ModelSummary, Selection]:
        request, paths = self._request, self._paths()
        table, patterns = request.selectors()
        # A damaged blob would tie its digest to the wrong graph for good.
        self._verify(request.model, *request.external_data.values(), *([table] if table else []))
        if table or patterns:
            from trtcache_service.build.model.load import load_model

            loaded = load_model(request, paths, self._store.layout.root, decode=False)
            return loaded.summary, loaded.selection

        from trtcache.graph.model import Model
        from trtcache.graph.summarise import summarise

        files = {name: paths[digest] for name, digest in request.external_data.items()}
        return summarise(Model(paths[request.model]), files, lenient=request.options.partition), Selection()

    def _paths(self) -> Mapping[str, Path]:
        digests = self._request.digests()
        try:
            return self._store.blobs.paths(
                digests, {it: self._uploads[it].path for it in filter(self._is_uploaded, digests)}
            )
        except BlobMissingError:
            for digest in digests:  # so that the room for the missing ones is not made at their cost
                self._store.blobs.touch(digest, hold=True)
            raise

    def _is_uploaded(self, digest: str) -> bool:
        return digest in self._uploads and self._uploads[digest].path.exists()  # or it has been moved in

    def _verify(self, *digests: str) -> None:
        self._store.blobs.verify([digest for digest in digests if digest not in self._uploads])
