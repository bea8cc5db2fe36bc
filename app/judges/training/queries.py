"""Stores, reads and deletes trainings, and the records of the examples that they used."""

from dataclasses import dataclass

import sqlalchemy as sa

from app.base.errors import Conflict, NotFound
from app.budgets.queries import Budget, get_spending
from app.db.pagination import Page, PageRequest, fetch_page
from app.db.pool import Connection
from app.db.statements import execute_statement
from app.judges.queries import lock_and_load_judge
from app.judges.runs import RunTable
from app.judges.tables import training_examples, trainings
from app.judges.training.schemas import (
    TrainingDetails,
    TrainingExample,
    TrainingReport,
    TrainingRequest,
    TrainingSummary,
)
from app.log.tables import workspaces

TRAININGS = RunTable(
    "training",
    trainings,
    version_columns=[trainings.c.base_version, trainings.c.version],
    summary_columns=[
        sa.literal_column("(request ->> 'max_calls')::int").label("max_calls"),
        sa.literal_column("(request ->> 'max_cost')::float").label("max_cost"),
    ],
)


@dataclass(frozen=True, kw_only=True)
class TrainingSetup:
    """The columns of a training that are set when it is submitted."""

    id: str
    tenant: str
    judge: str
    base_version: str
    job_id: str
    dataset: str
    dataset_version: str
    request: TrainingRequest


class _TrainingWithReport(TrainingSummary):
    report: TrainingReport | None


async def insert_training(conn: Connection, setup: TrainingSetup) -> None:
    """Insert a training that has no resulting version and no report yet."""
    await execute_statement(conn, sa.insert(trainings).values(vars(setup)))


async def get_training_setup(conn: Connection, training_id: str) -> TrainingSetup:
    """Return a training's setup, or raise `NotFound`."""
    row = await conn.fetchrow(
        """SELECT id, tenant, judge, base_version, job_id, dataset, dataset_version, request
           FROM trainings WHERE id = $1""",
        training_id,
    )
    if row is None:
        raise NotFound("The training was deleted.")
    return TrainingSetup(**dict(row, request=TrainingRequest(**row["request"])))


async def get_training_details(
    conn: Connection, tenant: str, judge_ref: str, training_id: str
) -> TrainingDetails:
    """Return a training with its report and its spending, or raise `NotFound`."""
    training = await TRAININGS.get_run(conn, tenant, judge_ref, training_id, _TrainingWithReport)
    spending = await get_spending(conn, Budget(tenant, training_id))
    return TrainingDetails(**dict(training), spent=spending)


async def store_report(
    conn: Connection, training_id: str, version: str, report: TrainingReport
) -> None:
    """Record the judge `version` that a training produced, and its `report`."""
    await conn.execute(
        "UPDATE trainings SET version = $2, report = $3 WHERE id = $1", training_id, version, report
    )


async def delete_training(conn: Connection, tenant: str, judge_ref: str, training_id: str) -> None:
    """Delete a training, and cancel its job if that has not ended.

    Raises:
        Conflict: Its version, or one that was trained from that, still depends on its record of
            examples, through which an erasure finds the versions that may quote a thread.
    """
    judge = await lock_and_load_judge(conn, tenant, judge_ref)
    training = await TRAININGS.get_run(conn, tenant, judge_ref, training_id, TrainingSummary)
    dependent_version = await conn.fetchval(
        """SELECT version FROM judge_versions WHERE tenant = $1 AND name = $2 AND version = $3
           UNION ALL
           SELECT version FROM trainings
           WHERE tenant = $1 AND judge = $2 AND base_version = $3 AND version IS NOT NULL""",
        tenant,
        judge.name,
        training.version,
    )
    if dependent_version:
        raise Conflict(
            f"The training `{training_id}` records the examples that "
            f"`{judge.name}@{dependent_version}` was trained on. Delete that version first, and "
            "then its training.",
            code="in_use",
        )
    await TRAININGS.delete_run(conn, tenant, training)


async def insert_examples(
    conn: Connection, training_id: str, dataset_key: int, example_ids: list[str]
) -> None:
    """Record the examples that a training uses, with their threads, so that erasure finds them."""
    await conn.execute(
        """INSERT INTO training_examples (training, example_id, split, workspace, thread_id)
           SELECT $1, example_id, split, workspace, thread_id
           FROM dataset_members JOIN examples USING (digest)
           WHERE version = $2 AND example_id = ANY($3) ON CONFLICT DO NOTHING""",
        training_id,
        dataset_key,
        example_ids,
    )


async def lock_and_count_examples(conn: Connection, training_id: str) -> int:
    """Count a training's recorded examples, and block their erasure until the transaction ends."""
    return await conn.fetchval(
        """SELECT count(*)
           FROM (SELECT FROM training_examples WHERE training = $1 FOR KEY SHARE) locked""",
        training_id,
    )


async def list_examples(
    conn: Connection, training_id: str, page: PageRequest
) -> Page[TrainingExample]:
    """Return a page of the examples that a training used, ordered by id."""
    examples = training_examples
    workspace_id = sa.select(workspaces.c.id).where(workspaces.c.key == examples.c.workspace)
    query = sa.select(
        *examples.c["example_id", "split", "thread_id"],
        workspace_id.scalar_subquery().label("workspace_id"),
    ).where(examples.c.training == training_id)
    return await fetch_page(
        conn,
        query,
        page,
        order_by=[examples.c.example_id],
        build_item=lambda row: TrainingExample(**row),
    )
