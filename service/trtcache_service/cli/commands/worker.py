"""`trtcache worker`."""

from typing import Annotated

from typer import Option

from trtcache.cli.output import reported_failures
from trtcache.errors import InvalidOptionsError
from trtcache_service.cli.flags import common


def worker(
    temporal: Annotated[str | None, Option(help="The farm's Temporal server, as host:port.")] = None,
    bucket: common.Bucket = None,
    build: Annotated[
        bool, Option(envvar="TRTCACHE_BUILD", help="Run builds for this machine's TensorRT and GPUs.")
    ] = True,
    calibrate: Annotated[bool, Option(envvar="TRTCACHE_CALIBRATE", help="Run calibrations, which use the CPU.")] = True,
    compute_capability: Annotated[
        str,
        Option(
            envvar="TRTCACHE_COMPUTE_CAPABILITY",
            help="With TensorRT-RTX, the compute capabilities to build for, such as 8.9,12.0.",
        ),
    ] = "",
    host: Annotated[
        str, Option(envvar="TRTCACHE_HOST", help="The address for health checks and metrics.")
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(envvar="TRTCACHE_PORT", min=0, max=65535, help="The port for health checks and metrics.")
    ] = 8001,
    cache_dir: common.CacheDir = None,
    index_dir: common.IndexDir = None,
    backend: common.Backend = None,
    gpus: common.GpuNumbers = None,
    max_size: common.MaxSize = None,
    max_builds: Annotated[
        int | None, Option(help="Builds to run at once. As many calibrations may run beside them. Default: 2.")
    ] = None,
    build_timeout: common.BuildTimeout = None,
    build_memory: common.BuildMemory = None,
    drain_timeout: common.DrainTimeout = None,
    worker_timeout: common.WorkerTimeout = None,
    plugin_dir: common.PluginDir = None,
    signing_key: common.SigningKey = None,
) -> None:
    """Run a build worker for a farm. It takes the jobs that suit this machine's TensorRT and GPUs."""
    import logging.config
    import signal

    import uvicorn

    from trtcache_service import logs
    from trtcache_service.settings import Settings

    with reported_failures():
        settings = Settings.from_flags(
            temporal=temporal,
            bucket=bucket,
            cache_dir=cache_dir,
            index_dir=index_dir,
            backend=backend,
            gpus=gpus,
            max_size=max_size,
            max_builds=max_builds,
            build_timeout=build_timeout,
            build_memory=build_memory,
            drain_timeout=drain_timeout,
            worker_timeout=worker_timeout,
            plugin_dir=plugin_dir,
            signing_key=signing_key,
        )
        if settings.temporal is None:
            raise InvalidOptionsError("A worker takes its jobs from Temporal. Set --temporal or TRTCACHE_TEMPORAL.")
        if not (build or calibrate):
            raise InvalidOptionsError("With --no-build and --no-calibrate there is nothing to do. Leave one out.")
        capabilities = _capabilities(compute_capability)
        settings.check_farm()

        from trtcache_service.api.worker_app import create_worker_app
        from trtcache_service.engines.worker_service import WorkerService

        logging.config.dictConfig(logs.CONFIGURATION)
        logging.captureWarnings(True)
        with WorkerService(settings, capabilities, builds=build, calibrates=calibrate) as running:
            if build:
                running.offer()  # A machine that cannot build fails here, at startup.
            config = uvicorn.Config(
                create_worker_app(running), host, port, ws="none", log_config=None, access_log=False
            )
            server = uvicorn.Server(config)

            def end(number: int, _: object) -> None:
                """SIGTERM lets running builds finish, and Ctrl-C stops them at once. uvicorn forwards both."""
                if number == signal.SIGTERM:
                    running.grace = settings.drain_timeout
                else:
                    running.farm_worker.abort()
                server.should_exit = True

            signal.signal(signal.SIGTERM, end)
            signal.signal(signal.SIGINT, end)
            running.start_serving()
            server.run()


def _capabilities(text: str) -> list[str]:
    from trtcache.options import parse_capability

    try:
        return [parse_capability(word) for word in text.replace(",", " ").split()]
    except ValueError as error:
        raise InvalidOptionsError(f"--compute-capability: {error}.") from None
