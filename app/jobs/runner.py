"""Runs a job to its end. Every job ends with a result or an error, even if its worker dies."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from opentelemetry import trace
from pydantic_core import to_json

from app.base.errors import Problem, Unavailable
from app.db.notifications import send_notification
from app.db.pool import TRANSIENT_DATABASE_ERRORS, retry_on_outage
from app.jobs.queries import JOB_ENDED_TOPIC, JOB_TASK_NAME
from app.jobs.queue import QueueTask
from app.jobs.schemas import JobError
from app.service import Service

logger = logging.getLogger(__name__)
tracer = trace.get_tracer(__name__)

PROGRESS_INTERVAL_SECONDS = 0.25
MAX_INTERRUPTIONS = 200
"""An outage counts once however long it lasts, so only a recurring failure reaches this."""


@dataclass
class RunningJob:
    """One attempt at a job, as its kind's `run` function sees it."""

    service: Service
    id: str
    tenant: str
    params: Any
    attempt: int
    """Starts at 1. It is also the fencing token: a later attempt invalidates this one."""
    _last_report_time: float = field(default=0.0, init=False)

    async def report_progress(self, done: int, total: int | None) -> None:
        """Store the job's progress on a separate connection. Frequent calls are throttled."""
        is_too_soon = time.monotonic() - self._last_report_time < PROGRESS_INTERVAL_SECONDS
        if done != total and is_too_soon:
            return
        self._last_report_time = time.monotonic()
        async with self.service.db.connection() as conn:
            await conn.execute(
                "UPDATE jobs SET done = $2, total = $3 WHERE id = $1", self.id, done, total
            )


@dataclass(frozen=True)
class JobKind:
    """How to run one kind of job.

    `run` returns the result, as JSON or a Pydantic model, or raises a `Problem`, which becomes the
    job's error (and its `result=` the job's result). It is cancelled when the job is, and called
    again after a crash or an outage, so it must resume from what it has stored.
    """

    name: str
    run: Callable[[RunningJob], Coroutine[Any, Any, Any]]
    max_crashes: int = 4
    """How many times its worker may die before the job is blamed and fails."""
    max_concurrency: int | None = None
    """How many of one tenant's jobs a worker runs at once. For kinds that use much memory."""


class _FailureCounts(NamedTuple):
    crashes: int
    interruptions: int


class _JobOutcome(NamedTuple):
    result: Any
    error: JobError | None


class _JobSemaphores:
    """A worker's limits on concurrent jobs. A semaphore is freed when no job uses it."""

    def __init__(self, _service: Service) -> None:
        self._semaphores = WeakValueDictionary[tuple[str, ...], asyncio.Semaphore]()

    def get_semaphore(self, limit: int | None, *key: str) -> AbstractAsyncContextManager[None]:
        """Return the semaphore of `key`, with `limit` slots, or a no-op if `limit` is `None`."""
        if limit is None:
            return nullcontext()
        return self._semaphores.setdefault(key, asyncio.Semaphore(limit))


def build_job_task(kinds: Iterable[JobKind]) -> QueueTask:
    """Build the queue task that runs jobs of these `kinds`."""
    kinds_by_name = {kind.name: kind for kind in kinds}
    return QueueTask(JOB_TASK_NAME, lambda service, job_id: run_job(service, kinds_by_name, job_id))


async def run_job(service: Service, kinds: Mapping[str, JobKind], job_id: str) -> None:
    """Run one attempt at a job. It raises unless the job has ended, so the item stays queued."""
    async with service.db.connection() as conn:
        row = await conn.fetchrow(
            """SELECT kind, tenant, interruptions, starts - interruptions AS crashes FROM jobs
               WHERE id = $1 AND ended_at IS NULL""",
            job_id,
        )
    if row is None:
        return
    kind, failures = kinds[row["kind"]], _FailureCounts(row["crashes"], row["interruptions"])
    # Jobs make their last attempts one at a time, so that none fails for another's crashes.
    is_crash_suspect = max(kind.max_crashes - 1, 1) <= failures.crashes <= kind.max_crashes
    semaphores = service.get_resource(_JobSemaphores)
    async with (
        semaphores.get_semaphore(kind.max_concurrency, kind.name, row["tenant"]),
        semaphores.get_semaphore(1 if is_crash_suspect else None, "crash suspects"),
    ):
        if job := await _begin_attempt(service, job_id):
            with tracer.start_as_current_span(
                f"job {kind.name}", record_exception=False, set_status_on_exception=False
            ):
                await _run_attempt(job, kind, failures)


async def run_until_job_ends[T](
    service: Service, job_id: str, operation: Awaitable[T], *, attempt: int | None = None
) -> T | None:
    """Await `operation`, but cancel it and return `None` once the job ends.

    With `attempt`, it is also cancelled once a later attempt has begun.
    """

    async def has_job_ended() -> bool:
        async with service.db.connection() as conn:
            current_attempt = await conn.fetchval(
                "SELECT starts FROM jobs WHERE id = $1 AND ended_at IS NULL", job_id
            )
        return current_attempt is None or attempt not in (None, current_attempt)

    async def wait_for_job_end() -> None:
        await service.notifier.poll_until(JOB_ENDED_TOPIC, job_id, has_job_ended, timeout=math.inf)

    operation_task = asyncio.ensure_future(operation)
    watcher_task = asyncio.create_task(retry_on_outage(wait_for_job_end))
    try:
        await asyncio.wait([operation_task, watcher_task], return_when=asyncio.FIRST_COMPLETED)
        return operation_task.result() if operation_task.done() else None
    except BaseExceptionGroup as group:  # Callers match on the error that a task group wraps.
        raise _get_first_error(group) from None
    finally:
        operation_task.cancel()
        watcher_task.cancel()
        await asyncio.gather(operation_task, watcher_task, return_exceptions=True)


async def _begin_attempt(service: Service, job_id: str) -> RunningJob | None:
    """Mark a job as running and count the start. Return the attempt, or `None` if it has ended."""
    async with service.db.connection() as conn:
        row = await conn.fetchrow(
            """UPDATE jobs
               SET status = 'running', starts = starts + 1, started_at = coalesce(started_at, now())
               WHERE id = $1 AND ended_at IS NULL RETURNING tenant, params, starts""",
            job_id,
        )
    return RunningJob(service, job_id, row["tenant"], row["params"], row["starts"]) if row else None


async def _run_attempt(job: RunningJob, kind: JobKind, failures: _FailureCounts) -> None:
    """Run `job` and store its outcome. On an outage or a cancellation, record it and re-raise."""
    log_fields = {"job": job.id, "kind": kind.name, "tenant": job.tenant, "start": job.attempt}
    logger.info("A job began", extra=log_fields)
    try:
        outcome = await _compute_outcome(job, kind, failures)
        if not await retry_on_outage(lambda: _store_outcome(job, outcome)):
            raise Unavailable("Another worker has taken over the job.")
    except TRANSIENT_DATABASE_ERRORS as error:
        logger.warning("A job was interrupted", extra=log_fields | {"cause": type(error).__name__})
        await retry_on_outage(lambda: _record_interruption(job))
        raise
    except asyncio.CancelledError:
        with suppress(*TRANSIENT_DATABASE_ERRORS):
            await _record_interruption(job)
        raise
    logger.info("A job ended", extra=log_fields | {"code": outcome.error and outcome.error.code})


async def _compute_outcome(job: RunningJob, kind: JobKind, failures: _FailureCounts) -> _JobOutcome:
    """Run `job`, and return its result or its error. A transient database error is raised."""
    try:
        _check_failure_limits(kind, failures)
        result = await run_until_job_ends(job.service, job.id, kind.run(job), attempt=job.attempt)
        return _JobOutcome(None if result is None else to_json(result, inf_nan_mode="null"), None)
    except TRANSIENT_DATABASE_ERRORS:
        raise
    except Problem as problem:
        error = JobError(code=problem.code, detail=problem.detail, errors=list(problem.errors))
        return _JobOutcome(problem.extra.get("result"), error)
    except Exception:
        logger.exception("A job failed", extra={"job": job.id, "kind": kind.name})
        error = JobError(code="internal", detail="The job failed. The worker's log says why.")
        return _JobOutcome(None, error)


def _check_failure_limits(kind: JobKind, failures: _FailureCounts) -> None:
    """Raise `Problem` if a job has crashed or been interrupted too often to run again."""
    if failures.crashes > kind.max_crashes:
        raise Problem(
            f"The job's worker died {failures.crashes} times while running it, perhaps for "
            "lack of memory. See the worker's log.",
            code="worker_died",
        )
    if failures.interruptions >= MAX_INTERRUPTIONS:
        raise Problem(
            f"The job was interrupted {MAX_INTERRUPTIONS} times, perhaps because the "
            "database's disk is full. See the worker's log.",
            code="interrupted",
        )


def _get_first_error(error: BaseException) -> BaseException:
    """Return the first leaf of a nested exception group, or `error` itself if it is no group."""
    return _get_first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def _record_interruption(job: RunningJob) -> None:
    """Record that an outage or a shutdown ended this attempt, so it does not count as a crash."""
    async with job.service.db.connection() as conn:
        await conn.execute(
            "UPDATE jobs SET interruptions = interruptions + 1 WHERE id = $1", job.id
        )


async def _store_outcome(job: RunningJob, outcome: _JobOutcome) -> bool:
    """End the job, unless a later attempt has begun. Return whether the job has now ended."""
    async with job.service.db.transaction() as conn:
        await conn.execute(
            """UPDATE jobs SET status = $3, result = $4, error = $5, ended_at = now()
               WHERE id = $1 AND starts = $2 AND ended_at IS NULL""",
            job.id,
            job.attempt,
            "failed" if outcome.error else "succeeded",
            outcome.result,
            outcome.error,
        )
        await send_notification(conn, JOB_ENDED_TOPIC, job.id)
        return not await conn.fetchval("SELECT ended_at IS NULL FROM jobs WHERE id = $1", job.id)
