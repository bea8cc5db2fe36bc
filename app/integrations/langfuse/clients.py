"""Each tenant's Langfuse project, and the service's clients for it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import httpx

from app.base.errors import Conflict
from app.config import LangfuseConfig
from app.integrations.langfuse.scores import ConfirmedScoreSink
from app.service import Service

if TYPE_CHECKING:
    from app.integrations.langfuse.sdk import SdkClient

MAX_CONCURRENT_DATASET_SAVES = 8


class _ClientRegistry:
    """One service's Langfuse clients, by tenant. Tenants share no connections or cookies."""

    def __init__(self, _service: Service) -> None:
        self.score_sinks: dict[str, ConfirmedScoreSink] = {}
        self.sdk_clients: dict[str, SdkClient] = {}
        self.sdk_clients_lock = asyncio.Lock()


def require_project(service: Service, tenant: str) -> LangfuseConfig:
    """Return the Langfuse project of `tenant`, or raise `Conflict` if it has none."""
    if tenant in service.config.langfuse:
        return service.config.langfuse[tenant]
    raise Conflict(
        "This tenant has no Langfuse project. The operator configures one under "
        f"[langfuse.{tenant}] in the EVALR_CONFIG file.",
        code="langfuse_not_configured",
    )


def get_score_sink(service: Service, tenant: str) -> ConfirmedScoreSink:
    """Return the sink that sends scores to the Langfuse project of `tenant`."""
    project = require_project(service, tenant)
    sinks = service.get_resource(_ClientRegistry).score_sinks
    if tenant not in sinks:
        http_client = httpx.AsyncClient()
        service.exit_stack.push_async_callback(http_client.aclose)
        sinks[tenant] = ConfirmedScoreSink(project, http_client)
    return sinks[tenant]


async def get_sdk_client(service: Service, tenant: str) -> SdkClient:
    """Return the SDK client of `tenant`, creating it on first use. Call its methods in a thread."""
    project = require_project(service, tenant)
    registry = service.get_resource(_ClientRegistry)
    async with registry.sdk_clients_lock:
        if tenant not in registry.sdk_clients:
            registry.sdk_clients[tenant] = await create_sdk_client(project)
        return registry.sdk_clients[tenant]


async def create_sdk_client(project: LangfuseConfig) -> SdkClient:
    """Return a new SDK client for `project`, importing the SDK outside the event loop."""

    def import_and_create_client() -> SdkClient:
        from app.integrations.langfuse.sdk import SdkClient

        return SdkClient(project)

    return await asyncio.to_thread(import_and_create_client)


def get_dataset_executor(service: Service) -> ThreadPoolExecutor:
    """Return the thread pool for dataset saves, which last too long for the default executor."""
    return service.get_resource(_create_dataset_executor)


def _create_dataset_executor(service: Service) -> ThreadPoolExecutor:
    """Create the thread pool for dataset saves, which shuts down when the service closes."""
    executor = ThreadPoolExecutor(MAX_CONCURRENT_DATASET_SAVES, "langfuse-datasets")
    service.exit_stack.callback(executor.shutdown, wait=False, cancel_futures=True)
    return executor
