"""`trtcache serve`."""

import os
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Option

from trtcache.cli.output import reported_failures
from trtcache.errors import InvalidOptionsError
from trtcache_service.cli.flags import common

_LAST_ANSWERS_SECONDS = 2  # After the drain, waiting clients must still be told that their job continues elsewhere.


def serve(
    host: Annotated[str, Option(envvar="TRTCACHE_HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(envvar="TRTCACHE_PORT", min=0, max=65535, help="The port to listen on.")] = 8000,
    workers: Annotated[int, Option(envvar="TRTCACHE_WORKERS", min=1, help="Number of server processes.")] = 1,
    cache_dir: common.CacheDir = None,
    index_dir: common.IndexDir = None,
    backend: common.Backend = None,
    gpus: common.GpuNumbers = None,
    max_size: common.MaxSize = None,
    keep_revisions: Annotated[
        int | None, Option(help="How many earlier revisions of an alias keep their engines. Default: 3.")
    ] = None,
    max_upload: Annotated[str | None, Option(help="Size limit of a request body. Default: 64GB.")] = None,
    max_builds: Annotated[int | None, Option(help="Builds that each process runs at once. Default: 2.")] = None,
    max_total_builds: Annotated[
        int | None,
        Option(help="Builds that all --workers together run at once. Default: no limit beyond --max-builds."),
    ] = None,
    max_queue: Annotated[int | None, Option(help="Limit on queued and running jobs. Default: 256.")] = None,
    build_timeout: common.BuildTimeout = None,
    build_memory: common.BuildMemory = None,
    idle_timeout: Annotated[float | None, Option(help="Seconds that an upload may stall. Default: 60.")] = None,
    drain_timeout: common.DrainTimeout = None,
    plugin_dir: common.PluginDir = None,
    tokens_file: common.TokensFile = None,
    signing_key: common.SigningKey = None,
    verify_key: Annotated[
        Path | None, Option(help="A PEM file of other trusted public keys: earlier ones, workers' and other sites'.")
    ] = None,
    allow_anonymous: Annotated[
        bool, Option("--allow-anonymous", help="Let other machines connect although no tokens are set up.")
    ] = False,
    allowed_hosts: Annotated[
        str | None, Option(help="Without tokens, extra host names that clients may use, separated by commas.")
    ] = None,
    bucket: common.Bucket = None,
    signed_urls: Annotated[
        bool, Option("--signed-urls", help="Redirect downloads to signed URLs of the bucket.")
    ] = False,
    temporal: Annotated[
        str | None, Option(help="Send builds to a farm of workers, through the Temporal server at this host:port.")
    ] = None,
    worker_timeout: common.WorkerTimeout = None,
    queue_patience: Annotated[
        float | None, Option(help="Seconds that a job waits when no worker is left for its target. Default: 120.")
    ] = None,
) -> None:
    """Run the HTTP service."""
    import logging.config

    import uvicorn

    from trtcache.store.outage import retry_while_down
    from trtcache.store.store import Store
    from trtcache.support.temporary import temporary_folder
    from trtcache_service import logs
    from trtcache_service.engines.signing.signer import read_keys
    from trtcache_service.settings import Settings
    from trtcache_service.tokens import read_grants

    # Checking here gives one error message, rather than a traceback from each server process.
    with reported_failures():
        settings = Settings.from_flags(
            cache_dir=cache_dir,
            index_dir=index_dir,
            backend=backend,
            gpus=gpus,
            max_size=max_size,
            keep_revisions=keep_revisions,
            max_upload=max_upload,
            max_builds=max_builds,
            max_total_builds=max_total_builds,
            max_queue=max_queue,
            build_timeout=build_timeout,
            build_memory=build_memory,
            idle_timeout=idle_timeout,
            drain_timeout=drain_timeout,
            plugin_dir=plugin_dir,
            tokens_file=tokens_file,
            signing_key=signing_key,
            verify_key=verify_key,
            allow_anonymous=allow_anonymous or None,
            allowed_hosts=allowed_hosts,
            bucket=bucket,
            signed_urls=signed_urls or None,
            temporal=temporal,
            worker_timeout=worker_timeout,
            queue_patience=queue_patience,
        )
        settings.check_farm()
        read_keys(settings)
        if settings.tokens_file:
            read_grants(settings.tokens_file)
        elif not settings.allow_anonymous:
            require_loopback(host)
        logging.config.dictConfig(logs.CONFIGURATION)
        logging.captureWarnings(True)
        store = Store(settings.cache_dir, settings.index_dir, bucket=settings.bucket)
        retry_while_down(
            store.open, lambda: settings.temporal is not None
        )  # The machines of a farm may start in any order.
        store.close()
    logging.getLogger(__name__).info("The cache directory is %s", settings.cache_dir)

    os.environ.update(settings.as_environment())  # The server processes read their settings from there.
    with ExitStack() as stack:
        os.environ.pop("PROMETHEUS_MULTIPROC_DIR", None)
        if workers > 1:
            counters = str(stack.enter_context(temporary_folder()))
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = counters
        uvicorn.run(
            "trtcache_service.api.app:create_app",
            factory=True,
            host=host,
            port=port,
            workers=workers,
            loop="uvloop",  # asyncio's own loop copies what it sends, and crashes if that file is truncated.
            ws="none",
            log_config=logs.CONFIGURATION,
            access_log=False,
            timeout_graceful_shutdown=int(settings.drain_timeout) + _LAST_ANSWERS_SECONDS,
        )


def require_loopback(host: str) -> None:
    """Refuse an address that other machines can reach."""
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
