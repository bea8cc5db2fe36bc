"""An experiment's job, which enqueues the slots and waits until every item has ended."""

import time
from typing import Any

from app.base.errors import Problem
from app.db.pool import TRANSIENT_DATABASE_ERRORS, Connection
from app.experiments.candidates import fetch_current_candidate
from app.experiments.claims import create_slots
from app.experiments.outcomes import build_item_error
from app.experiments.queries import VERSIONS_MIXED_CODE, Experiment, get_experiment, halt_experiment
from app.experiments.results import get_experiment_details
from app.experiments.schemas import ItemError
from app.experiments.slots import SLOT_ENDED_TOPIC, SLOT_TASK_NAME, SlotPayload
from app.jobs.queue import enqueue_items
from app.jobs.runner import PROGRESS_INTERVAL_SECONDS, RunningJob
from app.service import Service

_RESULT_FIELDS = {"id", "total", "counts", "unscored", "scores"}
_MAX_PROGRESS_INTERVAL_SECONDS = 5


async def run_experiment(job: RunningJob) -> dict[str, Any]:
    """Run an experiment's due items, and return a summary of its results.

    Raises:
        Problem: The experiment was halted by anything but its budget.
    """
    service = job.service
    async with service.db.connection() as conn:
        experiment = await get_experiment(conn, job.tenant, job.params["experiment"])
        [(item_count, has_pending_turns, has_replays)] = await conn.fetch(
            """SELECT count(*), bool_or(status IS NULL), count(context) > 0
               FROM experiment_items WHERE experiment = $1""",
            experiment.key,
        )
    is_pinned = has_pending_turns and await _pin_current_candidate(
        service, experiment, has_replays=has_replays
    )
    await _wait_for_items(job, experiment, item_count)
    # An earlier attempt may have replayed turns even if this one could not.
    if is_pinned or (has_pending_turns and job.attempt > 1):
        await _detect_mixed_versions(service, job.tenant, experiment.setup.id)
    async with service.db.transaction() as conn:
        halt_error = await _end_remaining_items(conn, experiment)
        details = await get_experiment_details(conn, experiment)
    result = details.model_dump(mode="json", include=_RESULT_FIELDS)
    await job.report_progress(item_count, item_count)
    if halt_error and halt_error.code != "over_budget":
        raise Problem(halt_error.detail, code=halt_error.code, result=result)
    return result


async def _pin_current_candidate(
    service: Service, experiment: Experiment, *, has_replays: bool
) -> bool:
    """Store the candidate's current version and return `True`, or else halt the experiment.

    Once the experiment `has_replays`, a different version halts it too.
    """
    try:
        current = await fetch_current_candidate(service, experiment, must_match_pinned=has_replays)
    except TRANSIENT_DATABASE_ERRORS:
        raise
    except Problem as problem:
        async with service.db.connection() as conn:
            await halt_experiment(conn, experiment, build_item_error(problem))
        return False
    async with service.db.connection() as conn:
        await conn.execute(
            "UPDATE experiments SET candidate = $2 WHERE key = $1", experiment.key, current
        )
    return True


async def _detect_mixed_versions(service: Service, tenant: str, experiment_id: str) -> None:
    """Fail the experiment permanently if its candidate's version is no longer the pinned one.

    After a deployment during the job, it is unknown which version ran which turn.
    """
    async with service.db.connection() as conn:
        experiment = await get_experiment(conn, tenant, experiment_id)
    try:
        await fetch_current_candidate(service, experiment, must_match_pinned=True)
    except TRANSIENT_DATABASE_ERRORS:
        raise
    except Problem as problem:
        if problem.code == "version_changed":
            error = ItemError(code=VERSIONS_MIXED_CODE, detail=problem.detail)
            async with service.db.connection() as conn:
                await conn.execute(
                    "UPDATE experiments SET halted = $2 WHERE key = $1", experiment.key, error
                )


async def _wait_for_items(job: RunningJob, experiment: Experiment, item_count: int) -> None:
    """Report progress until no item is due, or the experiment is halted and its slots have ended.

    Slots are enqueued whenever items are due and there is no slot.
    """
    with job.service.notifier.subscribe(SLOT_ENDED_TOPIC, experiment.key) as subscription:
        while True:
            start_time = time.monotonic()
            async with job.service.db.transaction() as conn:
                [(due_count, has_slots, is_halted)] = await conn.fetch(
                    """SELECT (SELECT count(*) FROM experiment_items WHERE experiment = $1 AND due),
                              EXISTS (SELECT FROM experiment_lanes WHERE experiment = $1),
                              (SELECT halted IS NOT NULL FROM experiments WHERE key = $1)""",
                    experiment.key,
                )
                if not due_count or (is_halted and not has_slots):
                    return
                if not has_slots:
                    slot_count = min(experiment.setup.concurrency, due_count)
                    await _enqueue_slots(conn, job, experiment, slot_count)
            await job.report_progress(item_count - due_count, item_count)
            # Counting is slow in a large experiment, so it gets about a twentieth of the time.
            delay = min(20 * (time.monotonic() - start_time), _MAX_PROGRESS_INTERVAL_SECONDS)
            await subscription.wait_for_keys(max(delay, PROGRESS_INTERVAL_SECONDS))


async def _enqueue_slots(
    conn: Connection, job: RunningJob, experiment: Experiment, slot_count: int
) -> None:
    """Create `slot_count` slots for the experiment, and enqueue one task for each."""
    await create_slots(conn, experiment, slot_count)
    payloads = [
        SlotPayload(
            tenant=job.tenant,
            job=job.id,
            experiment=experiment.setup.id,
            judges=job.params["judges"],
            lane=slot_number,
        )
        for slot_number in range(1, slot_count + 1)
    ]
    await enqueue_items(conn, SLOT_TASK_NAME, payloads)


async def _end_remaining_items(conn: Connection, experiment: Experiment) -> ItemError | None:
    """End the items that a halt left due, and return its error. Those that never ran fail."""
    halted = await conn.fetchval("SELECT halted FROM experiments WHERE key = $1", experiment.key)
    await conn.execute(
        """UPDATE experiment_items
           SET due = false, ended = true, status = coalesce(status, 'failed'),
               error = CASE WHEN status IS NULL THEN $2 ELSE error END
           WHERE experiment = $1 AND due""",
        experiment.key,
        halted,
    )
    return ItemError(**halted) if halted else None
