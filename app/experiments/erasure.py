"""The erasure policy of experiments and their items."""

import sqlalchemy as sa

from app.datasets.erasure import RunPolicy, select_runs_on_version
from app.datasets.queries import DatasetVersion
from app.db.lifecycles import Condition, Lifecycle, TablePolicy
from app.db.pool import Connection
from app.db.statements import execute_statement
from app.experiments.tables import (
    experiment_items,
    experiment_lanes,
    experiment_verdicts,
    experiments,
)
from app.jobs.erasure import JobPolicy, redact_errors, redact_job_errors
from app.jobs.tables import jobs


async def _redact_failures(conn: Connection, condition: Condition) -> None:
    """Redact the halt errors and the job errors of the experiments that meet `condition`."""
    await redact_errors(conn, experiments.c.halted, condition)
    # Each retry is a separate job, so they are found by their resource.
    resources = sa.select(experiments.c.tenant, sa.func.concat("/experiments/", experiments.c.id))
    await redact_job_errors(
        conn, sa.tuple_(jobs.c.tenant, jobs.c.resource).in_(resources.where(condition))
    )


async def _move_to_successor(conn: Connection, version: DatasetVersion, successor: str) -> None:
    """Point every experiment on a dataset `version`, even a finished one, at its `successor`."""
    on_version = select_runs_on_version(experiments, version)
    await execute_statement(
        conn, sa.update(experiments).where(on_version).values(dataset_version=successor)
    )


EXPERIMENT_POLICY = RunPolicy(
    experiments.c.key, experiment_items.c.experiment, _redact_failures, _move_to_successor
)
TABLE_POLICIES = [
    EXPERIMENT_POLICY.item_policy,
    TablePolicy(experiment_verdicts, Lifecycle.CASCADED),
    TablePolicy(experiments, Lifecycle.TENANT),
    TablePolicy(experiment_lanes, Lifecycle.TENANT),
]
JOB_POLICIES = [
    JobPolicy("experiment", quotes="examples"),
    JobPolicy("experiment publication", quotes="nothing"),
]
