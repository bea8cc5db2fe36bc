"""The probes, which need no key, and `/status`."""

from fastapi import APIRouter

from app.auth.authorization import Reader, create_authenticated_router
from app.http.dependencies import Transaction
from app.status.queries import get_readiness, get_service_status
from app.status.schemas import Health, Readiness, ServiceStatus

probe_router = APIRouter(tags=["status"])
status_router = create_authenticated_router("status")


@probe_router.get("/healthz")
async def check_health() -> Health:
    """Report that the process is up. It needs no key."""
    return Health()


@probe_router.get("/readyz")
async def check_readiness(conn: Transaction) -> Readiness:
    """Report whether the database is reachable and migrated, with 503 if not. It needs no key."""
    return await get_readiness(conn)


@status_router.get("/status")
async def get_status(caller: Reader, conn: Transaction) -> ServiceStatus:
    """Return the workers' heartbeats, the oldest queued job and each follower's lag."""
    return await get_service_status(conn, caller.tenant)


router = APIRouter()
router.include_router(probe_router)
router.include_router(status_router)
