"""The application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.types import ASGIApp

import trtcache.graph.summarise  # noqa: F401  (so that the first request does not wait for onnx to load)
from trtcache_service.api.docs_page import add_docs_page
from trtcache_service.api.gateway import Gateway
from trtcache_service.api.metrics import Metrics
from trtcache_service.api.openapi import add_referenced_schemas
from trtcache_service.api.problems import add_problem_handlers
from trtcache_service.api.process import drain_on_signals, tune_process
from trtcache_service.api.replay import Replay
from trtcache_service.api.routes import aliases as alias_routes
from trtcache_service.api.routes import analyses as analysis_routes
from trtcache_service.api.routes import blobs as blob_routes
from trtcache_service.api.routes import calibrations as calibration_routes
from trtcache_service.api.routes import engines as engine_routes
from trtcache_service.api.routes import exports as export_routes
from trtcache_service.api.routes import files as file_routes
from trtcache_service.api.routes import status as status_routes
from trtcache_service.api.routes import upkeep as upkeep_routes
from trtcache_service.api.routes import web as web_routes
from trtcache_service.engines.service import EngineService
from trtcache_service.settings import Settings


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return add_referenced_schemas(super().openapi())

    def build_middleware_stack(self) -> ASGIApp:
        """Outside FastAPI's own layers, so that its answer to a crash has an id too, and a replay passes by them."""
        settings = self.state.settings
        return Gateway(Replay(super().build_middleware_stack(), settings.idle_timeout), settings, self.state.metrics)


def create_app(settings: Settings | None = None) -> FastAPI:
    """Settings default to the environment's."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with EngineService(app.state.settings) as service:
            service.store.usage.on_count = app.state.metrics.count
            service.start_serving()
            app.state.service = service
            tune_process()
            drain_on_signals(service)
            yield

    app = _App(
        title="trtcache",
        version=version("trtcache"),
        summary="Builds each TensorRT engine once and serves it to everyone who needs it.",
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.settings = settings or Settings.from_flags()
    app.state.metrics = Metrics()
    add_problem_handlers(app)
    add_docs_page(app)
    for routes in (
        engine_routes,
        file_routes,
        export_routes,
        calibration_routes,
        analysis_routes,
        alias_routes,
        blob_routes,
        status_routes,
        upkeep_routes,
        web_routes,
    ):
        app.include_router(routes.router)
    return app
