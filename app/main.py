"""The API process: the FastAPI application, with every feature's routes."""

from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from app.auth.routes import router as auth_router
from app.base.concurrency import run_in_background
from app.catalog.routes import router as catalog_router
from app.dashboard.routes import router as dashboard_router
from app.datasets.routes import router as datasets_router
from app.experiments.protocol import webhooks
from app.experiments.routes import router as experiments_router
from app.http.openapi import customize_openapi
from app.http.problems import register_exception_handlers
from app.http.request_log import RequestLogMiddleware
from app.http.routing import EscapedSlashApplication
from app.inputs.routes import router as inputs_router
from app.integrations.opentelemetry import instrument_requests
from app.jobs.dependencies import JobAlreadySubmitted, respond_with_existing_job
from app.jobs.routes import router as jobs_router
from app.judges.routes import create_router as create_judges_router
from app.log.routes import router as log_router
from app.measures.routes import router as measures_router
from app.privacy.routes import router as privacy_router
from app.reviews.routes import router as reviews_router
from app.rules.judge_references import find_rule_using_judge
from app.rules.routes import router as rules_router
from app.scores.routes import router as scores_router
from app.service import Service, open_service
from app.settings import Settings
from app.status.metrics import report_metrics
from app.status.routes import router as status_router
from app.turns.routes import router as turns_router
from app.verdicts.routes import router as verdicts_router

DESCRIPTION = """\
Send a key as `Authorization: Bearer KEY`. It determines the tenant and the permitted scopes.

Every error is an RFC 9457 body with a stable `code`. Lists take `limit` and `cursor`. Times are
RFC 3339, and a query also takes a date. Durations are written like `90m`, `7d`, `3600` or `PT1H`.
A long operation returns 202 with a job, and `GET /jobs/{id}?wait=30` waits for the job to end.
"""

ROUTERS = (
    auth_router,
    catalog_router,
    dashboard_router,
    datasets_router,
    privacy_router,
    experiments_router,
    inputs_router,
    jobs_router,
    create_judges_router(find_rule_using_judge),
    log_router,
    measures_router,
    reviews_router,
    rules_router,
    scores_router,
    status_router,
    turns_router,
    verdicts_router,
)


def create_app(settings: Settings, database_url: str) -> FastAPI:
    """Create the application, which opens its `Service` when it starts."""

    @asynccontextmanager
    async def manage_lifespan(app: FastAPI) -> AsyncGenerator[dict[str, Service]]:
        async with (
            open_service(settings, database_url) as service,
            run_in_background(report_metrics(service)),
        ):
            app.state.service = service
            yield {"service": service}

    app = EscapedSlashApplication(
        title="evalr-server",
        summary="Evaluation as an API for artifactr applications",
        description=DESCRIPTION,
        version=version("evalr-server"),
        lifespan=manage_lifespan,
        generate_unique_id_function=lambda route: route.name,
        docs_url=None,
        redoc_url=None,
        # A path that ends in a slash is missing its id, and curl prints nothing for a redirect.
        redirect_slashes=False,
        # `instrument_requests` replaces FastAPI's own telemetry, whose logs would quote requests.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    register_exception_handlers(app)
    app.add_exception_handler(JobAlreadySubmitted, respond_with_existing_job)
    app.add_middleware(RequestLogMiddleware)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["*"],
            allow_headers=["Authorization", "Idempotency-Key"],
        )
    for router in ROUTERS:
        app.include_router(router)
    app.webhooks.include_router(webhooks)
    customize_openapi(app)
    instrument_requests(app)
    return app
