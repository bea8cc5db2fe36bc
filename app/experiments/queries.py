"""Reads, locks, halts and deletes experiments."""

from dataclasses import dataclass

import sqlalchemy as sa

from app.base.errors import Conflict, NotFound
from app.budgets.queries import Budget, delete_budget
from app.db.locks import Lock, acquire_lock
from app.db.pagination import Page, PageRequest, fetch_page
from app.db.pool import Connection
from app.experiments.judges import PinnedJudge
from app.experiments.schemas import ExperimentSetup, ItemError
from app.experiments.tables import experiments
from app.jobs.queries import cancel_job
from app.jobs.tables import jobs

VERSIONS_MIXED_CODE = "versions_mixed"

# The job can be deleted. The status is then derived from the items and from `halted`.
_STATUS_SQL = f"""coalesce(
    (SELECT status FROM {jobs.name} WHERE id = experiments.job_id),
    (SELECT 'cancelled' FROM experiment_items WHERE experiment = experiments.key AND due LIMIT 1),
    CASE WHEN halted ->> 'code' <> 'over_budget' THEN 'failed' ELSE 'succeeded' END)"""


@dataclass(frozen=True)
class Experiment:
    """A stored experiment, without its items."""

    key: int
    tenant: str
    setup: ExperimentSetup
    judges: list[PinnedJudge]
    halt_error: ItemError | None
    """Why its latest job starts no more items."""

    @property
    def budget(self) -> Budget:
        """The budget that its judges and a `model` candidate are charged to."""
        limits = self.setup.budget
        scope = f"experiment:{self.setup.id}"
        return Budget(self.tenant, scope, limits.max_evaluations, limits.max_cost)

    @property
    def dataset_reference(self) -> str:
        """Its dataset, as `name@version`."""
        return f"{self.setup.dataset}@{self.setup.dataset_version}"

    @property
    def judge_references(self) -> list[str]:
        """Its judges, each as `name@version`."""
        return [judge.reference for judge in self.judges]

    @property
    def is_replayed(self) -> bool:
        """Whether an agent runs, which is so for every candidate but `recorded`."""
        return self.setup.candidate.kind != "recorded"

    @property
    def is_running(self) -> bool:
        """Whether its latest job is queued or running."""
        return self.setup.status in ("queued", "running")


async def get_experiment(conn: Connection, tenant: str, experiment_id: str) -> Experiment:
    """Return a tenant's experiment, or raise `NotFound`."""
    row = await conn.fetchrow(
        f"SELECT *, {_STATUS_SQL} AS status FROM experiments WHERE tenant = $1 AND id = $2",
        tenant,
        experiment_id,
    )
    if row is None:
        raise NotFound(f"There is no experiment `{experiment_id}`. GET /experiments lists them.")
    return Experiment(
        key=row["key"],
        tenant=tenant,
        setup=ExperimentSetup(**row),
        judges=[PinnedJudge(**judge) for judge in row["judges"]],
        halt_error=row["halted"] and ItemError(**row["halted"]),
    )


async def list_experiments(
    conn: Connection, tenant: str, page: PageRequest, *, name: str | None, dataset: str | None
) -> Page[ExperimentSetup]:
    """Return a page of a tenant's experiments, newest first, optionally filtered.

    `dataset` is a `name` or a `name@version`.
    """
    columns = experiments.c
    status = sa.literal_column(_STATUS_SQL).label("status")
    query = sa.select(experiments, status).where(columns.tenant == tenant)
    if name is not None:
        query = query.where(columns.name == name)
    if dataset is not None:
        dataset_reference = columns.dataset + "@" + columns.dataset_version
        query = query.where((columns.dataset == dataset) | (dataset_reference == dataset))
    return await fetch_page(
        conn,
        query,
        page,
        order_by=[columns.id],
        build_item=lambda row: ExperimentSetup(**row),
        descending=True,
    )


async def lock_idle_experiment(conn: Connection, tenant: str, experiment_id: str) -> Experiment:
    """Lock an experiment until the transaction ends, so that one new job can be submitted for it.

    Raises:
        Conflict: It is still running, or its results mix two versions of the candidate.
    """
    await acquire_lock(conn, Lock.EXPERIMENT, tenant, experiment_id)
    experiment = await get_experiment(conn, tenant, experiment_id)
    if experiment.is_running:
        raise Conflict(
            f"The experiment is still running. Wait for its job `{experiment.setup.job_id}`, or "
            "cancel it.",
            code="experiment_running",
        )
    if experiment.halt_error and experiment.halt_error.code == VERSIONS_MIXED_CODE:
        raise Conflict(
            "The candidate's version changed while the experiment ran, so its results are those "
            "of two agents. Start a new experiment.",
            code=VERSIONS_MIXED_CODE,
        )
    return experiment


async def require_ended_items(conn: Connection, experiment: Experiment) -> None:
    """Raise `Conflict` if any of the experiment's items has not ended."""
    query = "SELECT true FROM experiment_items WHERE experiment = $1 AND due AND NOT ended LIMIT 1"
    if await conn.fetchval(query, experiment.key):
        raise Conflict(
            "Some of the experiment's items never ran. To finish them, "
            f"POST /experiments/{experiment.setup.id}/retries.",
            code="experiment_unfinished",
        )


async def halt_experiment(conn: Connection, experiment: Experiment, error: ItemError) -> None:
    """Stop the experiment's job from starting more items, because all would fail with `error`.

    The first error is retained. The call has no effect once a later job has been submitted.
    """
    await conn.execute(
        "UPDATE experiments SET halted = $3 WHERE key = $1 AND job_id = $2 AND halted IS NULL",
        experiment.key,
        experiment.setup.job_id,
        error,
    )


async def delete_experiment(conn: Connection, tenant: str, experiment_id: str) -> None:
    """Delete an experiment with its items and its budget, cancelling its job if it is running."""
    await acquire_lock(conn, Lock.EXPERIMENT, tenant, experiment_id)
    experiment = await get_experiment(conn, tenant, experiment_id)
    if experiment.is_running:
        await cancel_job(conn, tenant, experiment.setup.job_id)
    await conn.execute("DELETE FROM experiments WHERE key = $1", experiment.key)
    await delete_budget(conn, tenant, experiment.budget.scope)
