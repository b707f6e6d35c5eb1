"""The small HTTP application of a farm worker, with its health checks and metrics."""

from fastapi import FastAPI, Response

from trtcache.errors import UnavailableError
from trtcache_service.api.metrics import MEDIA_TYPE, Metrics
from trtcache_service.api.problems import add_problem_handlers
from trtcache_service.api.routes.status import Health
from trtcache_service.engines.worker_service import WorkerService


def create_worker_app(worker: WorkerService) -> FastAPI:
    app, metrics = FastAPI(openapi_url=None), Metrics()
    worker.store.usage.on_count = metrics.count
    add_problem_handlers(app)

    @app.get("/healthz")
    async def get_health() -> Health:
        return Health()

    @app.get("/readyz")
    async def get_readiness() -> Health:
        if fault := worker.farm_worker.fault:
            raise UnavailableError(fault)
        return Health()

    @app.get("/metrics")
    def get_metrics() -> Response:
        return Response(metrics.render(worker.store.stats(), {}), media_type=MEDIA_TYPE)

    return app
