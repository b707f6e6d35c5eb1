"""Reading and checking uploaded models. Equal requests share one reading, also across processes."""

import threading
import traceback
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from multiprocessing.connection import Connection
from pathlib import Path

from trtcache.errors import BlobMissingError, TrtcacheError, UnavailableError
from trtcache.graph.summary import ModelSummary, Selection
from trtcache.request import BuildRequest
from trtcache.store.operations.intermediates import summary_identity
from trtcache.store.operations.uploads import Upload
from trtcache.store.store import Store
from trtcache_service.build.process.fork_server import Child, describe_exit

ReadModel = tuple[ModelSummary, Selection]
_AT_ONCE = 2


class StillReadingError(Exception):
    """A request's model is being read. The caller can wait for `reading` without a thread, and then ask again."""

    def __init__(self, reading: "Future[ReadModel]") -> None:
        self.reading = reading


class ModelReader:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._threads = ThreadPoolExecutor(_AT_ONCE, thread_name_prefix="read")
        self._mutex = threading.Lock()
        self._readings: dict[str, Future[ReadModel]] = {}
        # A server reads in a child process, because parsing a large graph would hold the GIL that its hits need.
        self.uses_child = False

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def read(self, request: BuildRequest, uploads: Mapping[str, Upload], *, blocking: bool) -> ReadModel:
        """Read a model and store its summary. Unless `blocking`, this raises StillReadingError instead of waiting."""
        self._store.uploads.paths(request.digests(), uploads)
        if not self.uses_child:
            return self._read_once(request, uploads)
        identity = summary_identity(request)
        with self._mutex:
            if (reading := self._readings.get(identity)) is None:
                reading = self._threads.submit(copy_context().run, self._read_shared, identity, request, uploads)
                self._readings[identity] = reading
        if not blocking:
            raise StillReadingError(reading)
        try:
            return reading.result()
        except (BlobMissingError, FileNotFoundError):  # The reading may have used the files of another request.
            return self._read_once(request, uploads)

    def _read_shared(self, identity: str, request: BuildRequest, uploads: Mapping[str, Upload]) -> ReadModel:
        try:
            return self._read_once(request, uploads)
        finally:
            with self._mutex:
                del self._readings[identity]

    def _read_once(self, request: BuildRequest, uploads: Mapping[str, Upload]) -> ReadModel:
        store = self._store
        with store.summaries.one_reader(request):
            if (known := store.summaries.get(request)) and known[0].has_layers_in_branches is not None:
                return known
            digests = list(filter(None, [request.model, *request.external_data.values(), request.selectors()[0]]))
            # A damaged blob would tie its digest to the wrong graph for good.
            store.uploads.verify([digest for digest in digests if digest not in uploads])
            arguments = request, dict(store.uploads.paths(digests, uploads)), store.root
            found = _read_in_child(*arguments) if self.uses_child else _read(*arguments)
            store.summaries.put(request, *found)
            return found


def _read_in_child(*arguments: object) -> ReadModel:
    with closing(Child(_child_main, *arguments)) as child:
        try:
            found: ReadModel | Exception = child.connection.recv()
        except EOFError:
            raise UnavailableError(
                f"The process that was reading the model {describe_exit(child.exit_code())}. The kernel does that "
                "when memory runs out; retry with more free."
            ) from None
    if isinstance(found, Exception):
        raise found
    return found


def _child_main(request: BuildRequest, paths: Mapping[str, Path], root: Path, connection: Connection) -> None:
    try:
        connection.send(_read(request, paths, root))
    except (TrtcacheError, OSError) as error:
        connection.send(error)
    except Exception:
        connection.send(RuntimeError(traceback.format_exc()))


def _read(request: BuildRequest, paths: Mapping[str, Path], root: Path) -> ReadModel:
    """The imports are here, because a cache hit needs neither onnx nor NumPy."""
    if any(request.selectors()):
        from trtcache_service.build.model.load import load_model

        loaded = load_model(request, paths, root, decode=False)
        return loaded.summary, loaded.selection
    from trtcache.graph.model import Model
    from trtcache.graph.summarise import summarise

    files = {name: paths[digest] for name, digest in request.external_data.items()}
    return summarise(Model(paths[request.model]), files, lenient=request.options.partition), Selection()
