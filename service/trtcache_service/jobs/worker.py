"""The worker process: it runs one job's pipeline and sends back the outcome."""

import faulthandler
import os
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
from trtcache_service.build.journal import Journal
from trtcache_service.build.outcome import Result
from trtcache_service.settings import Settings


def main(settings: Settings, job: Job, folder: Path, results: Connection) -> None:
    os.setpgid(0, 0)  # Ctrl-C is for the parent. Not a new session, whose share of the CPU would ignore niceness.
    store = Store(settings.cache_dir, settings.index_dir)
    key = job.plan.key
    with (
        suppress(FileNotFoundError),  # the job was removed while this process started
        store.jobs.log_path(key).open("ab", buffering=0) as log,
        store.jobs.events_path(key).open("ab", buffering=0) as events,
    ):
        # TensorRT and ONNX Runtime also write straight to these.
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        faulthandler.enable(2)
        results.send(_run(store, settings, job, folder, Journal(log, events, job.request.options.debug.log_level)))


def _run(store: Store, settings: Settings, job: Job, folder: Path, journal: Journal) -> Result:
    # Heavy, and the server imports this module too.
    from trtcache_service.build.pipeline import run_job
    from trtcache_service.build.workbench import Workbench

    started = time.monotonic()
    try:
        return run_job(Workbench(store, settings, job, folder, journal), started)
    except TrtcacheError as error:
        return Failure.of(error)
    except OSError as error:
        return Failure.of(disk_error(error))
    except MemoryError:
        return Failure.of(
            OutOfMemoryError("The build ran out of memory. Retry with more free, or fewer builds at once.")
        )
    except Exception as error:
        journal.write("error", traceback.format_exc())
        return Failure.of(BuildFailedError(f"The build stopped on {error!r:.500}. The build log has the traceback."))
