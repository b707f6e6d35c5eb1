"""`trtcache worker`."""

from typing import Annotated

from typer import Option

from trtcache.errors import InvalidOptionsError
from trtcache_service.cli import common
from trtcache_service.cli.commands.serve import WorkerTimeout


def worker(
    temporal: Annotated[str | None, Option(help="The farm's Temporal: host:port.")] = None,
    bucket: Annotated[str | None, Option(help="The bucket that nodes share: s3://name/prefix.")] = None,
    build: Annotated[bool, Option(envvar="TRTCACHE_BUILD", help="Take builds for this machine's targets.")] = True,
    calibrate: Annotated[bool, Option(envvar="TRTCACHE_CALIBRATE", help="Take calibrations, on the CPU.")] = True,
    compute_capability: Annotated[
        str, Option(envvar="TRTCACHE_COMPUTE_CAPABILITY", help="For TensorRT-RTX, those to build for: 8.9,12.0.")
    ] = "",
    host: Annotated[str, Option(envvar="TRTCACHE_HOST", help="For /healthz, /readyz and /metrics.")] = "127.0.0.1",
    port: Annotated[int, Option(envvar="TRTCACHE_PORT", min=0, max=65535)] = 8001,
    cache_dir: common.CacheDir = None,
    index_dir: common.IndexDir = None,
    backend: common.Backend = None,
    gpus: Annotated[str | None, Option(help="For classic TensorRT, the GPUs to build on: 0,1. Default: all.")] = None,
    max_size: common.MaxSize = None,
    max_builds: Annotated[int | None, Option(help="Builds at once, and as many calibrations. Default: 2.")] = None,
    build_timeout: common.BuildTimeout = None,
    build_memory: common.BuildMemory = None,
    drain_timeout: Annotated[float | None, Option(help="Seconds to finish after SIGTERM. Default: 25.")] = None,
    worker_timeout: WorkerTimeout = None,
    plugin_dir: common.PluginDir = None,
) -> None:
    """Build for a farm: announce this machine's targets to Temporal, and take their jobs."""
    import logging.config
    import signal

    import uvicorn

    from trtcache_service import logs
    from trtcache_service.settings import Settings

    with common.reported_failures():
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
        )
        if settings.temporal is None:
            raise InvalidOptionsError("A worker takes its jobs from Temporal. Set --temporal or TRTCACHE_TEMPORAL.")
        if not (build or calibrate):
            raise InvalidOptionsError("With --no-build and --no-calibrate there is nothing to do. Leave one out.")
        capabilities = _capabilities(compute_capability)
        settings.check_farm()

        from trtcache_service.api.worker_app import create_worker_app
        from trtcache_service.engines.farm_worker import WorkerService

        logging.config.dictConfig(logs.CONFIGURATION)
        logging.captureWarnings(True)
        with WorkerService(settings, capabilities, builds=build, calibrates=calibrate) as running:
            if build:
                running.offer()  # a machine that cannot build says so now
            config = uvicorn.Config(
                create_worker_app(running), host, port, ws="none", log_config=None, access_log=False
            )
            server = uvicorn.Server(config)

            def end(number: int, _: object) -> None:
                """uvicorn passes its signal on to this. As with `serve`, Ctrl-C gives builds no time."""
                if number == signal.SIGTERM:
                    running.grace = settings.drain_timeout
                else:
                    running.station.break_off()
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
