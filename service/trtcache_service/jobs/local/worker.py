"""The worker process: it runs one job's pipeline and sends back the outcome."""

import faulthandler
import os
import shutil
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from trtcache.errors import BuildFailedError, OutOfMemoryError, TrtcacheError
from trtcache.record import Failure
from trtcache.store.durable import disk_error
from trtcache.store.jobs import Job
from trtcache.store.store import Store
from trtcache_service.build.outcome import Fallback, Result
from trtcache_service.build.process.log import BuildLog
from trtcache_service.settings import Settings


def main(settings: Settings, job: Job, folder: Path, crash: Failure | None, results: Connection) -> None:
    """With `crash`, an earlier worker of this job has crashed, and this one is to find out on what."""
    os.setpgid(0, 0)  # Ctrl-C is for the parent. Not a new session, whose share of the CPU would ignore niceness.
    store = Store(settings.cache_dir, settings.index_dir)
    key = job.spec.key
    if crash:
        progress = store.jobs.latest_progress(key)
        if progress is None or progress.step not in ("parse", "build"):  # It was not TensorRT, on this model.
            results.send(crash)
            return
        _empty(folder)
    with (
        suppress(FileNotFoundError),  # the job was removed while this process started
        store.jobs.log_path(key).open("ab", buffering=0) as log,
        store.jobs.events_path(key).open("ab", buffering=0) as events,
    ):
        # TensorRT and ONNX Runtime also write straight to these.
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
    # Heavy, and the server imports this module too.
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
