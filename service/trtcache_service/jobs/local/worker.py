"""The worker process, which runs the pipeline for one job and sends back its result."""

import faulthandler
import os
import shutil
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from trtcache.errors import BuildFailedError, OutOfMemoryError, TrtcacheError
from trtcache.record import Failure
from trtcache.store.job import Job, Result
from trtcache.store.store import Store
from trtcache.support.durable import disk_error
from trtcache_service.build.process.log import BuildLog
from trtcache_service.settings import Settings


@dataclass(frozen=True)
class Fallback:
    """The failure to report if the worker is stopped while it looks for a failure's cause. None withdraws it."""

    failure: Failure | None


def main(settings: Settings, job: Job, folder: Path, crash: Failure | None, results: Connection) -> None:
    """Run a job. With `crash`, an earlier worker has crashed on it, and this one is to find the node at fault."""
    # Its own process group shields the worker from Ctrl-C. With setsid, Linux would ignore its niceness.
    os.setpgid(0, 0)
    store = Store(settings.cache_dir, settings.index_dir)
    key = job.key
    if crash:
        progress = store.jobs.latest_progress(key)
        if progress is None or progress.step not in ("parse", "build"):  # The crash was not in TensorRT.
            results.send(crash)
            return
        _empty(folder)
    with (
        suppress(FileNotFoundError),  # The job was removed while this process started.
        store.jobs.log_path(key).open("ab", buffering=0) as log,
        store.jobs.events_path(key).open("ab", buffering=0) as events,
    ):
        # TensorRT and ONNX Runtime also write directly to standard output and error.
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        faulthandler.enable(2)
        build_log = BuildLog(log, events, job.request.options.debug.log_level)
        results.send(_run(store, settings, job, folder, build_log, crash, results))


def _empty(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _run(
    store: Store,
    settings: Settings,
    job: Job,
    folder: Path,
    build_log: BuildLog,
    crash: Failure | None,
    results: Connection,
) -> Result:
    # These are slow to import, and the server imports this module too.
    from trtcache_service.build.pipeline import run_job
    from trtcache_service.build.steps.context import BuildContext

    def set_fallback(error: TrtcacheError | None) -> None:
        results.send(Fallback(Failure.of(error) if error else None))

    started = time.monotonic()
    try:
        context = BuildContext(store, settings, job, folder, build_log, set_fallback)
        return run_job(context, started, crash.to_error() if crash else None)
    except TrtcacheError as error:
        return Failure.of(error)
    except OSError as error:
        return Failure.of(disk_error(error))
    except MemoryError:
        return Failure.of(
            OutOfMemoryError("The build ran out of memory. Retry with more free, or fewer builds at once.")
        )
    except Exception as error:
        build_log.write("error", traceback.format_exc())
        return Failure.of(BuildFailedError(f"The build stopped on {error!r:.500}. The build log has the traceback."))
