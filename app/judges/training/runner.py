"""Submits trainings, and supervises them in the worker.

Each runs in a child process, since GEPA's thread cannot be stopped.
"""

import asyncio
import logging
from contextlib import aclosing, suppress
from typing import Any

from app.base.concurrency import run_in_background
from app.base.errors import InvalidRequest, Problem
from app.base.processes import ChildProcess, ChildProcessExited
from app.config import Config
from app.datasets.queries import count_examples_by_split
from app.db.pool import TRANSIENT_DATABASE_ERRORS, retry_on_outage
from app.integrations.models.prices import require_price
from app.jobs.queries import JobSubmitter
from app.jobs.runner import PROGRESS_INTERVAL_SECONDS, RunningJob
from app.jobs.schemas import Job
from app.judges.costs import require_known_cost
from app.judges.examples import get_compatible_dataset
from app.judges.judge import Judge
from app.judges.queries import lock_and_load_judge, store_version
from app.judges.training import queries
from app.judges.training.queries import TRAININGS, TrainingSetup
from app.judges.training.samples import require_every_split
from app.judges.training.schemas import TrainingDetails, TrainingRequest
from app.judges.training.trainer import TrainingFailure, TrainingResult
from app.service import Service

logger = logging.getLogger(__name__)

MAX_PROCESSES = 2
"""Per worker. Each takes a few hundred megabytes."""

CHILD_MODULE = "app.judges.training"
CHILD_POOL_SIZE = 4


async def submit_training(
    service: Service, submitter: JobSubmitter, judge_ref: str, request: TrainingRequest
) -> Job:
    """Validate `request`, store a training of the judge, and return its queued job."""
    conn = submitter.conn
    judge = await lock_and_load_judge(conn, submitter.tenant, judge_ref)
    _validate_request(service.config, judge, request)
    dataset = await get_compatible_dataset(service, conn, judge, request.dataset)
    require_every_split(await count_examples_by_split(conn, dataset))
    training_id, job = await TRAININGS.submit_job(submitter, judge)
    setup = TrainingSetup(
        id=training_id,
        tenant=judge.tenant,
        judge=judge.name,
        base_version=judge.version,
        job_id=job.id,
        dataset=dataset.name,
        dataset_version=dataset.version,
        request=request,
    )
    await queries.insert_training(conn, setup)
    return job


async def run_training(job: RunningJob) -> dict[str, Any]:
    """Train the judge in a child process, store the new version, and return the report.

    A training cannot be resumed, so an attempt fails if an earlier one has already called a model.
    A failed job's result still has the spending.
    """
    training = await _get_training(job)
    if training.report is None:
        try:
            if training.spent.requests:
                raise _build_killed_error("Its worker stopped")
            slots = job.service.get_resource(_create_process_slots)
            async with slots, run_in_background(_report_progress_periodically(job)):
                result = await _train_in_child(job)
            await retry_on_outage(lambda: _store_result(job, training, result))
        except Problem as error:
            if not isinstance(error, TRANSIENT_DATABASE_ERRORS):
                error.extra["result"] = _build_job_result(await _get_training(job))
            raise
        training = await _get_training(job)
    await job.report_progress(training.spent.requests, training.spent.requests)
    return _build_job_result(training)


def _validate_request(config: Config, judge: Judge, request: TrainingRequest) -> None:
    """Raise `InvalidRequest` if the judge kind, `max_cost` or `reflection_model` is unsupported."""
    if judge.kind not in ("llm", "decision"):
        raise InvalidRequest(
            f"Only `llm` and `decision` judges can be trained, and `{judge.name}` is of the kind "
            f"`{judge.kind}`. For a chain, train its members and save it again.",
            code="not_trainable",
        )
    if request.max_cost is not None:
        require_known_cost(config, judge, field="max_cost")
    if request.reflection_model is not None:
        model = config.get_model(judge.tenant, request.reflection_model, field="reflection_model")
        if judge.kind != "llm" or model.provider == "typesafe":
            raise InvalidRequest.for_field(
                "reflection_model", "must be a language model, for an `llm` judge"
            )
        if request.max_cost is not None:
            require_price(model, field="max_cost")


def _create_process_slots(_service: Service) -> asyncio.Semaphore:
    """Create the semaphore that limits a worker to `MAX_PROCESSES` training processes."""
    return asyncio.Semaphore(MAX_PROCESSES)


async def _get_training(job: RunningJob) -> TrainingDetails:
    """Return the training that `job` runs, with its report and spending, or raise `NotFound`."""
    async with job.service.db.connection() as conn:
        setup = await queries.get_training_setup(conn, job.params)
        return await queries.get_training_details(conn, job.tenant, setup.judge, setup.id)


async def _report_progress_periodically(job: RunningJob) -> None:
    """Report the requests that the child has charged to its budget, until cancelled."""
    while True:
        with suppress(*TRANSIENT_DATABASE_ERRORS):
            training = await _get_training(job)
            await job.report_progress(training.spent.requests, training.max_calls)
        await asyncio.sleep(PROGRESS_INTERVAL_SECONDS)


async def _train_in_child(job: RunningJob) -> TrainingResult:
    """Return the result of a child process, or raise its failure. Cancelling kills the child."""
    settings = job.service.settings.model_copy(update={"pool_size": CHILD_POOL_SIZE})
    async with aclosing(await ChildProcess.start(CHILD_MODULE)) as child:
        child.send_message((settings, job.service.database_url, job.params))
        try:
            outcome: TrainingResult | TrainingFailure = await child.receive_message()
        except ChildProcessExited:
            raise _build_killed_error(f"Its process ended with status {child.exit_code}") from None
    if isinstance(outcome, TrainingResult):
        return outcome
    if outcome.stack_trace:
        logger.error("A training failed", extra={"job": job.id, "stack": outcome.stack_trace})
    raise Problem(outcome.detail, code=outcome.code)


async def _store_result(job: RunningJob, training: TrainingDetails, result: TrainingResult) -> None:
    """Store the trained version and the report, or raise `Problem` if an example was erased."""
    base_ref = f"{training.judge}@{training.base_version}"
    async with job.service.db.transaction() as conn:
        base_judge = await lock_and_load_judge(conn, job.tenant, base_ref)
        remaining_count = await queries.lock_and_count_examples(conn, training.id)
        if remaining_count < sum(result.report.examples.values()):
            raise Problem(
                "Some of the training's examples were erased while it ran, so its result is "
                "discarded. Start another.",
                code="examples_erased",
            )
        trained_judge = base_judge.build_trained_version(training.id, result.changes)
        await store_version(conn, trained_judge)
        await queries.store_report(conn, training.id, trained_judge.version, result.report)


def _build_job_result(training: TrainingDetails) -> dict[str, Any]:
    """Flatten the report, if there is one, and the training's other fields into one object."""
    fields = training.model_dump(mode="json", exclude={"job_id", "status", "created_at"})
    report = fields.pop("report") or {}
    return report | fields


def _build_killed_error(cause: str) -> Problem:
    """Build the `training_killed` error of a training that `cause` interrupted."""
    return Problem(
        f"{cause}, and a training cannot be resumed. `result.spent` says what it had cost. "
        "Start another.",
        code="training_killed",
    )
