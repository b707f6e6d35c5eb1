"""`trtcache serve`."""

import os
import socket
from contextlib import ExitStack
from typing import Annotated

from typer import Option

from trtcache.errors import InvalidOptionsError
from trtcache_service.cli import common

_LAST_ANSWERS_SECONDS = 2  # after the drain, for telling those who wait that their job goes on elsewhere

WorkerTimeout = Annotated[float | None, Option(help="Seconds of silence after which a worker is lost. Default: 30.")]


def serve(
    host: Annotated[str, Option(envvar="TRTCACHE_HOST")] = "127.0.0.1",
    port: Annotated[int, Option(envvar="TRTCACHE_PORT", min=0, max=65535)] = 8000,
    workers: Annotated[int, Option(envvar="TRTCACHE_WORKERS", min=1, help="Server processes.")] = 1,
    cache_dir: common.CacheDir = None,
    index_dir: common.IndexDir = None,
    backend: common.Backend = None,
    gpus: Annotated[str | None, Option(help="For classic TensorRT, the GPUs to build on: 0,1. Default: all.")] = None,
    max_size: common.MaxSize = None,
    max_upload: Annotated[str | None, Option(help="Largest request body. Default: 64GB.")] = None,
    max_builds: Annotated[int | None, Option(help="Builds at once in each process. Default: 2.")] = None,
    max_queue: Annotated[int | None, Option(help="Jobs that may wait or run. Default: 256.")] = None,
    build_timeout: common.BuildTimeout = None,
    build_memory: common.BuildMemory = None,
    idle_timeout: Annotated[float | None, Option(help="Seconds that an upload may pause. Default: 60.")] = None,
    drain_timeout: Annotated[float | None, Option(help="Seconds to finish after SIGTERM. Default: 25.")] = None,
    plugin_dir: common.PluginDir = None,
    tokens_file: common.TokensFile = None,
    allow_anonymous: Annotated[
        bool, Option("--allow-anonymous", help="With no tokens, listen beyond loopback.")
    ] = False,
    allowed_hosts: Annotated[str | None, Option(help="With no tokens, further names of this service: a,b.")] = None,
    bucket: Annotated[str | None, Option(help="The bucket that nodes share: s3://name/prefix.")] = None,
    signed_urls: Annotated[bool, Option("--signed-urls", help="Redirect downloads to the bucket.")] = False,
    temporal: Annotated[str | None, Option(help="Leave builds to the farm at this Temporal: host:port.")] = None,
    worker_timeout: WorkerTimeout = None,
    queue_patience: Annotated[
        float | None, Option(help="Seconds that a job waits for a target that has lost its workers. Default: 120.")
    ] = None,
) -> None:
    """Run the HTTP service."""
    import logging.config
    import tempfile

    import uvicorn

    from trtcache.store.opening import open_store
    from trtcache.store.outage import retry_while_down
    from trtcache_service import logs
    from trtcache_service.settings import Settings
    from trtcache_service.tokens import read_grants

    # Checked here, where a fault is one line and not a traceback from each server process.
    with common.reported_failures():
        settings = Settings.from_flags(
            cache_dir=cache_dir,
            index_dir=index_dir,
            backend=backend,
            gpus=gpus,
            max_size=max_size,
            max_upload=max_upload,
            max_builds=max_builds,
            max_queue=max_queue,
            build_timeout=build_timeout,
            build_memory=build_memory,
            idle_timeout=idle_timeout,
            drain_timeout=drain_timeout,
            plugin_dir=plugin_dir,
            tokens_file=tokens_file,
            allow_anonymous=allow_anonymous or None,
            allowed_hosts=allowed_hosts,
            bucket=bucket,
            signed_urls=signed_urls or None,
            temporal=temporal,
            worker_timeout=worker_timeout,
            queue_patience=queue_patience,
        )
        settings.check_farm()
        if settings.tokens_file:
            read_grants(settings.tokens_file)
        elif not settings.allow_anonymous:
            require_loopback(host)
        logging.config.dictConfig(logs.CONFIGURATION)
        logging.captureWarnings(True)
        store = open_store(settings.cache_dir, settings.index_dir, bucket=settings.bucket)
        retry_while_down(
            store.open, lambda: settings.temporal is not None
        )  # the machines of a farm may start in any order
        store.close()
    logging.getLogger(__name__).info("The cache directory is %s", settings.cache_dir)

    os.environ.update(settings.as_environment())  # how the server processes get them
    with ExitStack() as stack:
        os.environ.pop("PROMETHEUS_MULTIPROC_DIR", None)
        if workers > 1:
            counters = stack.enter_context(tempfile.TemporaryDirectory(prefix="trtcache-metrics-"))
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = counters
        uvicorn.run(
            "trtcache_service.api.app:create_app",
            factory=True,
            host=host,
            port=port,
            workers=workers,
            loop="uvloop",  # asyncio's own copies what it sends, and would die of a file that is cut meanwhile
            ws="none",
            log_config=logs.CONFIGURATION,
            access_log=False,
            timeout_graceful_shutdown=int(settings.drain_timeout) + _LAST_ANSWERS_SECONDS,
        )


def require_loopback(host: str) -> None:
    import ipaddress

    try:
        addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, None)] if host else ["0.0.0.0"]
    except (OSError, UnicodeError):
        raise InvalidOptionsError(
            f"--host {host!r} is not an address or a known name. Give one of this machine's."
        ) from None
    if not all(ipaddress.ip_address(address).is_loopback for address in addresses):
        raise InvalidOptionsError(
            f"With no tokens, anyone who can reach {host or '0.0.0.0'} could take and delete engines. Make a token "
            "(trtcache token create) and set --tokens-file, or say --allow-anonymous if the network is closed."
        )
