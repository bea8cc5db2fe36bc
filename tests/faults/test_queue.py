"""The job queue when a worker crashes, loses its lease or shuts down."""

import asyncio
import signal
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from app.auth.queries import create_key
from app.base.processes import build_child_options, supervise_process
from app.jobs.consumer import consume_queue
from app.jobs.queries import JOB_TASK_NAME, JobSubmitter, get_job
from app.jobs.queue import QueueTask, enqueue_items
from app.jobs.runner import JobKind, run_job
from app.service import open_service
from app.settings import Settings
from tests.harness.concurrency import wait_until


@pytest.fixture
async def service(disposable_postgres):
    """An in-process `Service` on a new database with the tenant `acme`."""
    async with open_service(Settings(), disposable_postgres.create_database()) as service:
        async with service.db.connection() as conn:
            await create_key(conn, "acme", ["admin"])
        yield service


async def submit_job(service, kind):
    """Submit a job of `kind`, and return its id."""
    async with service.db.transaction() as conn:
        return (await JobSubmitter(conn, "acme").submit_job(kind, {})).id


async def wait_for_job(service, job_id):
    """Wait until the job ends with any status, and return it."""

    async def read_job():
        async with service.db.connection() as conn:
            return await get_job(conn, "acme", job_id)

    return await wait_until(read_job, lambda job: job.ended_at)


@asynccontextmanager
async def run_worker(service, handler):
    """Run jobs of the kind `test` with `handler` on this event loop, until the block exits."""
    kinds, stop_requested = {"test": JobKind("test", handler)}, asyncio.Event()
    task = QueueTask(JOB_TASK_NAME, lambda service, job_id: run_job(service, kinds, job_id))
    consumer = asyncio.create_task(consume_queue(service, [task], stop_requested))
    try:
        yield
    finally:
        stop_requested.set()
        await consumer


async def test_job_that_repeatedly_crashes_its_worker_fails_without_failing_a_concurrent_job(
    service,
):
    job_ids = [await submit_job(service, "crashing"), await submit_job(service, "succeeding")]
    command = [sys.executable, "-m", "tests.faults.crashing_worker", service.database_url]
    options = build_child_options(signal.SIGKILL)
    with supervise_process(
        "The worker", lambda: subprocess.Popen(command, **options), signal.SIGKILL
    ):
        crashing_job, succeeding_job = [await wait_for_job(service, job_id) for job_id in job_ids]
    assert (crashing_job.status, crashing_job.error.code) == ("failed", "worker_died")
    assert "3 times" in crashing_job.error.detail
    assert succeeding_job.status == "succeeded"


async def test_job_reassigned_from_a_live_worker_is_not_lost(service, monkeypatch):
    monkeypatch.setattr("app.jobs.consumer.DRAIN_TIMEOUT_SECONDS", 0.5)
    job_id, attempts = await submit_job(service, "test"), asyncio.Queue()

    async def block_forever(job):
        attempts.put_nowait(job.attempt)
        await asyncio.Event().wait()

    async def return_result(_job):
        return {"done": True}

    async with run_worker(service, block_forever):
        assert await attempts.get() == 1
        # Simulate another worker that claims the job and then crashes.
        async with service.db.connection() as conn:
            await conn.execute("UPDATE pgqueuer SET queue_manager_id = gen_random_uuid()")
            await conn.execute("UPDATE jobs SET starts = 2")
            await wait_until(lambda: conn.fetchval("SELECT interruptions FROM jobs"))
    async with service.db.connection() as conn:
        assert await conn.fetchval("UPDATE pgqueuer SET heartbeat = 'epoch' RETURNING true")
    async with run_worker(service, return_result):
        assert (await wait_for_job(service, job_id)).result == {"done": True}


async def test_worker_does_not_delete_an_item_that_was_reassigned(service):
    stop_requested = asyncio.Event()

    async def reassign_item(service, _payload):
        async with service.db.connection() as conn:
            await conn.execute("UPDATE pgqueuer SET queue_manager_id = gen_random_uuid()")
        stop_requested.set()

    async with service.db.connection() as conn:
        await enqueue_items(conn, "test", [None])
        await consume_queue(service, [QueueTask("test", reassign_item)], stop_requested)
        assert await conn.fetchval("SELECT count(*) FROM pgqueuer") == 1


async def test_worker_shuts_down_while_the_database_is_unresponsive(
    service, disposable_postgres, monkeypatch
):
    monkeypatch.setattr("app.jobs.consumer.DRAIN_TIMEOUT_SECONDS", 0.1)
    job_id = await submit_job(service, "test")
    job_started, job_released = asyncio.Event(), asyncio.Event()

    async def wait_for_release(_job):
        job_started.set()
        await job_released.wait()

    # `exit_stack` closes last, so Postgres stays suspended until the worker has shut down.
    async with (
        AsyncExitStack() as exit_stack,
        asyncio.timeout(90),
        run_worker(service, wait_for_release),
    ):
        await job_started.wait()
        exit_stack.enter_context(disposable_postgres.suspend_processes())
    job_released.set()
    async with run_worker(service, wait_for_release):
        assert (await wait_for_job(service, job_id)).status == "succeeded"
