"""The job that syncs a dataset version to its tenant's Langfuse, through evalr's dataset store."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

from evalr.core import Dataset, Example
from pydantic import BaseModel

from app.base.errors import Problem
from app.datasets.queries import StoredExample, get_dataset_version, iterate_example_pages
from app.datasets.records import Split, get_verdict_type
from app.datasets.schemas import LangfuseSyncRequest
from app.db.pool import Connection
from app.integrations.langfuse.clients import get_dataset_executor, get_sdk_client, require_project
from app.integrations.langfuse.errors import (
    LANGFUSE_RETRY_POLICY,
    LangfuseError,
    translate_sdk_errors,
)
from app.jobs.runner import RunningJob
from app.service import Service

if TYPE_CHECKING:
    from app.integrations.langfuse.sdk import SdkClient

PROGRESS_INTERVAL_SECONDS = 0.5


class SyncPlan(BaseModel):
    """The stored parameters of a sync job."""

    reference: str
    split: Split | None
    name: str
    """The dataset's name in Langfuse."""


class _ObservableDataset(Dataset[Any, Any]):
    """A dataset whose iterator records progress and can be cancelled.

    evalr's store has no hook for either, but it reads an example only after saving the last one.
    """

    saved_count = 0
    is_cancelled = False

    def __iter__(self) -> Iterator[Example[Any, Any]]:
        for count, example in enumerate(self.examples, 1):
            if self.is_cancelled:
                raise CancelledError
            yield example
            self.saved_count = max(self.saved_count, count)


async def plan_sync(
    service: Service, conn: Connection, tenant: str, name: str, request: LangfuseSyncRequest | None
) -> SyncPlan:
    """Validate a request to sync the dataset `name`, and return the job's parameters."""
    request = request or LangfuseSyncRequest.model_validate({})
    version = await get_dataset_version(conn, tenant, name, request.version)
    require_project(service, tenant)
    if version.feedback_type:
        version.feedback_type.require_judgeable()
    default_name = f"{version.name}-{request.split}" if request.split else version.name
    return SyncPlan(
        reference=version.reference, split=request.split, name=request.name or default_name
    )


async def sync_dataset(job: RunningJob) -> dict[str, Any]:
    """Make the Langfuse dataset equal to the planned version, and return the job's result.

    Only items that differ are written, so a retry or a later sync resumes after a failure.
    """
    plan = SyncPlan(**job.params)
    client = await get_sdk_client(job.service, job.tenant)
    version, dataset = await _load_dataset(job, plan)
    try:
        revision = await _save_dataset_with_retries(job, client, dataset)
    except LangfuseError as error:
        raise Problem(
            f"{error} {dataset.saved_count} of {len(dataset)} examples were saved; "
            "another sync resumes from there.",
            code="langfuse_failed",
        ) from None
    return {"name": plan.name, "version": version, "examples": len(dataset), "revision": revision}


async def _load_dataset(job: RunningJob, plan: SyncPlan) -> tuple[str, _ObservableDataset]:
    """Return the planned version's hash, and its examples as an evalr dataset."""
    async with job.service.db.connection() as conn:
        version = await get_dataset_version(conn, job.tenant, plan.reference)
    input_type = version.input.model
    verdict_type = get_verdict_type(version.feedback_type)
    example_type = Example[input_type, verdict_type]

    def parse_page(page: list[StoredExample]) -> list[Example[Any, Any]]:
        return [example_type.model_validate(example.record) for example in page]

    examples: list[Example[Any, Any]] = []
    async for page in iterate_example_pages(job.service, version, plan.split):
        examples += await asyncio.to_thread(parse_page, page)
    return version.version, _ObservableDataset(
        plan.name,
        examples,
        input_type=input_type,
        verdict_type=verdict_type,
        description=f"{version.reference}, from evalr-server",
    )


async def _save_dataset_with_retries(
    job: RunningJob, client: SdkClient, dataset: _ObservableDataset
) -> str:
    """Save `dataset` under `LANGFUSE_RETRY_POLICY`, and return its revision.

    A large dataset can exceed a rate limit many times, so the policy restarts if its attempts saved
    any example.
    """
    while True:
        previous_saved_count = dataset.saved_count
        try:
            return await LANGFUSE_RETRY_POLICY.call(
                lambda: _save_dataset_with_progress(job, client, dataset)
            )
        except LangfuseError as error:
            if not error.is_transient or dataset.saved_count == previous_saved_count:
                raise
            await asyncio.sleep(LANGFUSE_RETRY_POLICY.get_retry_after(error))


async def _save_dataset_with_progress(
    job: RunningJob, client: SdkClient, dataset: _ObservableDataset
) -> str:
    """Save `dataset` in a thread while reporting the job's progress, and return its revision."""
    executor = get_dataset_executor(job.service)
    future = asyncio.get_running_loop().run_in_executor(executor, _save_dataset, client, dataset)
    try:
        while not future.done():
            await asyncio.wait([future], timeout=PROGRESS_INTERVAL_SECONDS)
            await job.report_progress(dataset.saved_count, len(dataset))
    finally:
        dataset.is_cancelled = future.cancel()
    return future.result()


def _save_dataset(client: SdkClient, dataset: _ObservableDataset) -> str:
    """Save `dataset` to Langfuse and return its revision, or raise `LangfuseError`. It blocks."""
    from evalr.langfuse import LangfuseDatasetStore

    # On the worker's event loop, the store would occupy a thread of the default executor.
    with translate_sdk_errors():
        return asyncio.run(LangfuseDatasetStore(client).save(dataset))
