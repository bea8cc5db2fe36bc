"""Validates and submits an experiment's jobs: its first run, a retry, and further judging."""

from collections.abc import Sequence
from contextlib import suppress

import sqlalchemy as sa

from app.base.errors import InvalidRequest, NotFound
from app.base.identifiers import generate_id
from app.budgets.schemas import BudgetLimits
from app.config import EndpointConfig, ModelConfig
from app.datasets.queries import DatasetVersion, count_examples, get_dataset_version, lock_dataset
from app.db.pool import Connection
from app.db.statements import execute_statement, fetch_value
from app.experiments.candidates import get_candidate_config, pin_candidate
from app.experiments.judges import ItemJudge, load_item_judges
from app.experiments.queries import Experiment, lock_idle_experiment, require_ended_items
from app.experiments.results import build_unscored_condition
from app.experiments.schemas import (
    MAX_ITEMS,
    MAX_JUDGES,
    CandidateDetails,
    ExperimentRequest,
    JudgingRequest,
    RetryRequest,
)
from app.experiments.tables import experiments
from app.integrations.models.prices import require_price
from app.jobs.queries import JobSubmitter
from app.jobs.schemas import Job
from app.judges.costs import require_known_cost
from app.judges.evaluators import get_evaluator
from app.judges.queries import load_judge
from app.service import Service

EXPERIMENT_JOB_KIND = "experiment"


async def submit_experiment(
    service: Service, submitter: JobSubmitter, request: ExperimentRequest
) -> Job:
    """Store a new experiment with one item per example and repetition, and submit its job."""
    conn, tenant = submitter.conn, submitter.tenant
    # With the lock, an erasure that replaces the version sees this experiment and updates it.
    await lock_dataset(conn, await get_dataset_version(conn, tenant, request.dataset))
    dataset = await get_dataset_version(conn, tenant, request.dataset)
    await _validate_item_count(conn, dataset, request)
    candidate = await pin_candidate(conn, service.config, tenant, request.candidate)
    limits = request.budget or BudgetLimits()
    judges = await _load_valid_judges(service, conn, dataset, candidate, request.judges, limits)
    experiment_id = generate_id("exp")
    job = await _submit_job(submitter, experiment_id, judges)
    insertion = sa.insert(experiments).values(
        tenant=tenant,
        id=experiment_id,
        name=request.name,
        job_id=job.id,
        dataset=dataset.name,
        dataset_version=dataset.version,
        split=request.split,
        candidate=candidate,
        judges=[judge.pinned for judge in judges],
        repetitions=request.repetitions,
        concurrency=request.concurrency,
        timeout=request.timeout.total_seconds(),
        budget=limits,
        labels=request.labels,
    )
    experiment_key = await fetch_value(conn, insertion.returning(experiments.c.key))
    is_in_split = t"split = {request.split}" if request.split else t"true"
    await execute_statement(
        conn,
        t"""INSERT INTO experiment_items
                (experiment, position, example_id, repetition, workspace, thread_id)
            SELECT {experiment_key}, row_number() OVER (ORDER BY position, repetition),
                   example_id, repetition, workspace, thread_id
            FROM dataset_members AS member,
                 generate_series(1, {request.repetitions}) AS repetition,
                 LATERAL (SELECT workspace, thread_id FROM examples
                          WHERE digest = member.digest OFFSET 0) AS example
            WHERE version = {dataset.key} AND {is_in_split}""",
    )
    return job


async def submit_retry(
    service: Service, submitter: JobSubmitter, experiment_id: str, request: RetryRequest
) -> Job:
    """Submit a job for the items that failed, timed out, never ran or lack a verdict."""
    conn, tenant = submitter.conn, submitter.tenant
    experiment = await lock_idle_experiment(conn, tenant, experiment_id)
    await conn.execute(
        """UPDATE experiment_items
           SET due = true, ended = false, status = NULL, output = NULL, context = NULL,
               error = NULL, latency = NULL, input_tokens = NULL, output_tokens = NULL, cost = NULL
           WHERE experiment = $1 AND status IN ('failed', 'timed_out')""",
        experiment.key,
    )
    judge_references = []
    for reference in experiment.judge_references:
        with suppress(NotFound):  # A deleted judge is skipped, and its verdicts remain.
            judge_references.append((await load_judge(conn, tenant, reference)).ref)
    return await _resume_experiment(
        service, submitter, experiment, judge_references, request.budget
    )


async def submit_judging(
    service: Service, submitter: JobSubmitter, experiment_id: str, request: JudgingRequest
) -> Job:
    """Submit a job that scores the stored outputs with more judges, and replays nothing."""
    experiment = await lock_idle_experiment(submitter.conn, submitter.tenant, experiment_id)
    await require_ended_items(submitter.conn, experiment)
    return await _resume_experiment(service, submitter, experiment, request.judges, request.budget)


async def _resume_experiment(
    service: Service,
    submitter: JobSubmitter,
    experiment: Experiment,
    judge_references: Sequence[str],
    new_limits: BudgetLimits | None,
) -> Job:
    """Submit a job for the items that are due, and those that lack one of the judges' verdicts."""
    conn, setup = submitter.conn, experiment.setup
    dataset = await get_dataset_version(conn, experiment.tenant, experiment.dataset_reference)
    limits = new_limits or BudgetLimits(**dict(setup.budget))
    judges = await _load_valid_judges(
        service, conn, dataset, setup.candidate, judge_references, limits
    )
    new_judges = {judge.pinned.reference: judge.pinned for judge in judges}
    all_judges = {judge.reference: judge for judge in experiment.judges} | new_judges
    if len(all_judges) > MAX_JUDGES:
        raise InvalidRequest.for_field(
            "judges", f"would be more than {MAX_JUDGES} for this experiment"
        )
    job = await _submit_job(submitter, setup.id, judges)
    await conn.execute("DELETE FROM experiment_lanes WHERE experiment = $1", experiment.key)
    await conn.execute(
        """UPDATE experiments SET job_id = $2, judges = $3, budget = $4, halted = NULL
           WHERE key = $1""",
        experiment.key,
        job.id,
        list(all_judges.values()),
        limits,
    )
    await conn.execute(
        """DELETE FROM experiment_verdicts
           WHERE experiment = $1 AND judge = ANY($2) AND scores IS NULL""",
        experiment.key,
        list(new_judges),
    )
    is_unscored = build_unscored_condition(experiment, list(new_judges))
    await execute_statement(
        conn,
        t"""UPDATE experiment_items AS item SET due = true
            WHERE experiment = {experiment.key} AND {is_unscored}""",
    )
    return job


async def _submit_job(
    submitter: JobSubmitter, experiment_id: str, judges: Sequence[ItemJudge]
) -> Job:
    """Submit the job that runs an experiment's due items and scores them with `judges`."""
    params = {"experiment": experiment_id, "judges": [judge.pinned.reference for judge in judges]}
    return await submitter.submit_job(
        EXPERIMENT_JOB_KIND, params, resource=f"/experiments/{experiment_id}"
    )


async def _validate_item_count(
    conn: Connection, dataset: DatasetVersion, request: ExperimentRequest
) -> None:
    """Raise `InvalidRequest` unless examples times repetitions is from 1 to `MAX_ITEMS`."""
    item_count = await count_examples(conn, dataset, request.split) * request.repetitions
    if not item_count:
        field = "split" if request.split else "dataset"
        raise InvalidRequest.for_field(field, f"has no examples in `{dataset.reference}`")
    if item_count > MAX_ITEMS:
        raise InvalidRequest.for_field(
            "repetitions",
            f"makes {item_count:,} items, and the limit is {MAX_ITEMS:,}. Lower it, or set `split`",
        )


async def _load_valid_judges(
    service: Service,
    conn: Connection,
    dataset: DatasetVersion,
    candidate: CandidateDetails,
    references: Sequence[str],
    limits: BudgetLimits,
) -> list[ItemJudge]:
    """Load the judges. Reject one that would fail every item, and an unenforceable `max_cost`."""
    config = service.config
    candidate_config = get_candidate_config(config, dataset.tenant, candidate)
    judges = await load_item_judges(
        conn, dataset, references, is_replayed=candidate_config is not None
    )
    for item_judge in judges:
        if item_judge.is_free:  # Compiles its CEL, whose variables may be the dataset's columns.
            await get_evaluator(service, item_judge.judge, item_judge.input.model)
        if limits.max_cost is not None:
            require_known_cost(config, item_judge.judge)
    if limits.max_cost is None:
        return judges
    if isinstance(candidate_config, ModelConfig):
        require_price(candidate_config)
    if isinstance(candidate_config, EndpointConfig) and all(judge.is_free for judge in judges):
        raise InvalidRequest.for_field(
            "budget.max_cost",
            "would limit nothing: the application pays for a remote candidate, and these judges "
            "cost nothing. Limit the number of evaluations instead",
        )
    return judges
