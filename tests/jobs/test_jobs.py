"""How a job ends, shown with job kinds that the tests define."""

import asyncio
from contextlib import suppress

import asyncpg
import pytest

from app.base.errors import InvalidRequest, Unavailable
from app.db.pool import retry_on_outage
from app.jobs.queries import JobSubmitter
from app.jobs.runner import MAX_INTERRUPTIONS, JobKind, run_job
from app.service import open_service
from app.settings import Settings
from tests.harness.api import assert_problem


@pytest.fixture(scope="module")
def server(launch_server):
    with launch_server(with_worker=False) as server:
        yield server


@pytest.fixture
async def service(server):
    async with open_service(Settings(), server.database_url) as service:
        yield service


@pytest.fixture
async def job(service, api):
    async with service.db.transaction() as conn:
        return (await JobSubmitter(conn, api.tenant).submit_job("example", {"n": 2})).model_dump()


def start_job_task(service, job, run_attempt):
    kinds = {"example": JobKind("example", run_attempt)}
    return asyncio.create_task(retry_on_outage(lambda: run_job(service, kinds, job["id"])))


async def test_job_reports_its_progress_and_result(api, other_api, service, job):
    async def run_attempt(running_job):
        await running_job.report_progress(2, 2)
        return {"doubled": running_job.params["n"] * 2}

    assert (await api.get_json("/status"))["oldest_queued_job"]["id"] == job["id"]
    ended_job, _ = await asyncio.gather(
        api.wait_for_job(job), start_job_task(service, job, run_attempt)
    )
    assert (ended_job["status"], ended_job["result"]) == ("succeeded", {"doubled": 4})
    assert ended_job["progress"] == {"done": 2, "total": 2}
    assert await api.list_items("/jobs", status="succeeded") == [ended_job]
    assert_problem(await other_api.get(f"/jobs/{job['id']}"), 404)


@pytest.mark.parametrize(
    ("error", "code"),
    [(InvalidRequest("No examples.", code="empty"), "empty"), (KeyError("x"), "internal")],
)
async def test_failed_job_reports_its_error_code(api, service, job, error, code):
    async def raise_error():
        raise error

    async def run_attempt(_running_job):
        async with asyncio.TaskGroup() as group:
            group.create_task(raise_error())

    await start_job_task(service, job, run_attempt)
    ended_job = await api.wait_for_job(job)
    assert (ended_job["status"], ended_job["error"]["code"]) == ("failed", code)


async def test_cancellation_stops_the_running_attempt(api, service, job):
    started = asyncio.Event()

    async def run_attempt(_running_job):
        started.set()
        await asyncio.Event().wait()

    job_task = start_job_task(service, job, run_attempt)
    await started.wait()
    assert_problem(await api.delete(f"/jobs/{job['id']}"), 409, "job_running")
    await api.request_json("POST", f"/jobs/{job['id']}/cancel")
    await asyncio.wait_for(job_task, 60)
    assert (await api.wait_for_job(job))["status"] == "cancelled"


async def test_max_concurrency_applies_per_tenant(api, other_api, service):
    started, finish_event = asyncio.Queue(), asyncio.Event()

    async def run_attempt(running_job):
        started.put_nowait(running_job.tenant)
        await finish_event.wait()

    kinds, job_tasks = {"heavy": JobKind("heavy", run_attempt, max_concurrency=1)}, []
    for tenant in (api.tenant, api.tenant, other_api.tenant):
        async with service.db.transaction() as conn:
            job = await JobSubmitter(conn, tenant).submit_job("heavy", {})
        job_tasks.append(asyncio.create_task(run_job(service, kinds, job.id)))
    assert {await started.get(), await started.get()} == {api.tenant, other_api.tenant}
    assert sorted(job["status"] for job in await api.list_items("/jobs")) == ["queued", "running"]
    finish_event.set()
    await asyncio.gather(*job_tasks)
    assert len(await api.list_items("/jobs", status="succeeded")) == 2


async def test_outages_do_not_count_as_crashes(api, service, job):
    async def run_attempt(running_job):
        if running_job.attempt <= 6:
            raise Unavailable("The database is unreachable.")
        return {"starts": running_job.attempt}

    await start_job_task(service, job, run_attempt)
    assert (await api.wait_for_job(job))["result"] == {"starts": 7}


async def test_job_fails_after_max_interruptions(api, service, job):
    async def run_attempt(_running_job):
        raise asyncpg.DiskFullError

    with suppress(asyncpg.DiskFullError):
        await run_job(service, {"example": JobKind("example", run_attempt)}, job["id"])
    async with service.db.connection() as conn:
        await conn.execute(
            """UPDATE jobs SET starts = starts * $2, interruptions = interruptions * $2
               WHERE id = $1""",
            job["id"],
            MAX_INTERRUPTIONS,
        )
    await start_job_task(service, job, run_attempt)
    assert (await api.wait_for_job(job))["error"]["code"] == "interrupted"


async def test_job_is_not_enqueued_if_its_transaction_rolls_back(api, service, server):
    [(item_count,)] = await server.fetch_rows("SELECT count(*) FROM pgqueuer")
    with pytest.raises(ZeroDivisionError):
        async with service.db.transaction() as conn:
            await JobSubmitter(conn, api.tenant).submit_job("example", {})
            raise ZeroDivisionError
    assert await server.fetch_rows("SELECT count(*) FROM pgqueuer") == [(item_count,)]
