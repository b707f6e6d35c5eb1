"""Creating the FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.types import ASGIApp

from trtcache_service.api.docs_page import add_docs_page
from trtcache_service.api.from_memory import FromMemory
from trtcache_service.api.gateway import Gateway
from trtcache_service.api.metrics import Metrics
from trtcache_service.api.openapi import add_referenced_schemas
from trtcache_service.api.problems import add_problem_handlers
from trtcache_service.api.process import drain_on_signals, tune_process
from trtcache_service.api.routes import (
    aliases,
    analyses,
    blobs,
    calibrations,
    engines,
    exports,
    files,
    imports,
    lifecycle,
    signatures,
    status,
    upkeep,
    web,
)
from trtcache_service.api.waiting import Waiting
from trtcache_service.engines.service import EngineService
from trtcache_service.settings import Settings


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return add_referenced_schemas(super().openapi())

    def build_middleware_stack(self) -> ASGIApp:
        """The gateway is outside FastAPI's own layers, so that even FastAPI's answer to a crash has a request id."""
        app = FromMemory(super().build_middleware_stack(), lambda: self.state.service)
        return Gateway(app, self.state.settings, self.state.metrics)


def create_app(settings: Settings | None = None) -> FastAPI:
    """Create the application. By default, its settings come from the environment."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with EngineService(app.state.settings) as service:
            service.store.usage.on_count = app.state.metrics.count
            service.start_serving()
            app.state.service = service
            app.state.waiting = Waiting(service)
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
        engines,
        files,
        exports,
        calibrations,
        analyses,
        aliases,
        lifecycle,
        signatures,
        imports,
        blobs,
        status,
        upkeep,
        web,
    ):
        app.include_router(routes.router)
    return app
