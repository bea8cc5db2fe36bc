"""Erases what measurements and trainings copied from examples."""

from functools import partial

import sqlalchemy as sa

from app.datasets.erasure import RunPolicy, select_runs_on_version
from app.datasets.queries import DatasetVersion
from app.datasets.tables import dataset_versions
from app.db.lifecycles import Condition, Lifecycle, TablePolicy
from app.db.pool import Connection
from app.db.statements import build_any_condition, execute_statement, fetch_rows
from app.jobs.erasure import (
    JobPolicy,
    JsonObject,
    redact_job_errors,
    redact_job_result,
    restart_jobs,
)
from app.jobs.tables import jobs
from app.judges.tables import (
    judge_versions,
    judges,
    measurement_items,
    measurements,
    training_examples,
    trainings,
)
from app.log.erasure import ErasureScope


async def list_versions_trained_on(conn: Connection, scope: ErasureScope) -> list[str]:
    """Return each judge `name@version` whose instructions may quote an example in `scope`.

    Those are the versions that GEPA trained on one, and the versions trained from them. Call this
    before the training examples are deleted.
    """
    in_scope = scope.build_condition(training_examples)
    # Wait for a training that is storing its version now, so that it is reported too.
    await fetch_rows(
        conn,
        t"""SELECT count(*)
            FROM (SELECT FROM {training_examples} WHERE {in_scope} FOR UPDATE) locked""",
    )
    rows = await fetch_rows(
        conn,
        t"""WITH RECURSIVE trained AS (
                SELECT tenant, judge, version FROM {trainings}
                WHERE report ->> 'optimizer' = 'gepa' AND (report ->> 'changed')::bool AND id IN (
                    SELECT training FROM {training_examples} WHERE {in_scope} AND split = 'train')
                UNION
                SELECT later.tenant, later.judge, later.version FROM trainings later JOIN trained
                ON (later.tenant, later.judge, later.base_version)
                   = (trained.tenant, trained.judge, trained.version)
            )
            SELECT name || '@' || version AS reference FROM {judge_versions}
            WHERE (tenant, name, version) IN (TABLE trained) ORDER BY name, created_at""",
    )
    return [row["reference"] for row in rows]


async def delete_measurement_items(conn: Connection, scope: ErasureScope) -> None:
    """Delete the measurement items in `scope`, and the errors that may quote them."""
    rows = await fetch_rows(
        conn,
        t"""WITH deleted AS (
                DELETE FROM {measurement_items} WHERE {scope.build_condition(measurement_items)}
                RETURNING measurement, example_id, status
            )
            SELECT measurement,
                   array_agg(example_id) FILTER (WHERE status <> 'judged') AS failed_ids
            FROM deleted GROUP BY measurement ORDER BY measurement""",
    )
    for row in rows:
        if row["failed_ids"]:
            await _remove_report_errors(conn, row["measurement"], row["failed_ids"])
    measurement_ids = [row["measurement"] for row in rows]
    if not measurement_ids:
        return
    await _redact_measurement_failures(
        conn, build_any_condition(measurements.c.id, measurement_ids)
    )


async def _remove_report_errors(
    conn: Connection, measurement_id: str, example_ids: list[str]
) -> None:
    """Remove examples' errors from a report and from its job's result. Nothing else quotes them."""
    row = await conn.fetchrow(
        "SELECT job_id, report FROM measurements WHERE id = $1 FOR NO KEY UPDATE", measurement_id
    )
    if row is None:
        return

    def remove_errors(report: JsonObject) -> JsonObject:
        for example_id in example_ids:
            report["errors"].pop(example_id, None)
        return report

    if row["report"]:
        await conn.execute(
            "UPDATE measurements SET report = $2 WHERE id = $1",
            measurement_id,
            remove_errors(row["report"]),
        )
    await redact_job_result(conn, row["job_id"], remove_errors)


def _build_run_jobs_condition(runs: sa.Table, *conditions: Condition) -> Condition:
    """Build the condition that a job belongs to a row of `runs` that meets `conditions`."""
    return jobs.c.id.in_(sa.select(runs.c.job_id).where(*conditions))


async def _redact_measurement_failures(conn: Connection, condition: Condition) -> None:
    """Redact the matching measurements' job errors, and restart running jobs with a report."""
    # A running job whose report is stored is about to copy the unredacted one to its result.
    await restart_jobs(
        conn, _build_run_jobs_condition(measurements, condition, measurements.c.report.is_not(None))
    )
    await redact_job_errors(conn, _build_run_jobs_condition(measurements, condition))


async def _redact_training_failures(conn: Connection, condition: Condition) -> None:
    """Redact the job errors of the trainings that meet `condition`."""
    await redact_job_errors(conn, _build_run_jobs_condition(trainings, condition))


async def _move_unfinished_runs(
    runs: sa.Table, conn: Connection, version: DatasetVersion, successor: str
) -> None:
    """Point the `runs` on a dataset `version` that have no report yet at its `successor`."""
    await execute_statement(
        conn,
        sa.update(runs)
        .where(select_runs_on_version(runs, version), runs.c.report.is_(None))
        .values(dataset_version=successor),
    )


async def _move_measurements(conn: Connection, version: DatasetVersion, successor: str) -> None:
    """Point unfinished measurements at `successor`, restarting them if `version` was deleted."""
    # A running measurement reads by the version's key, which is gone if the successor existed.
    on_version = select_runs_on_version(measurements, version)
    is_key_deleted = ~sa.exists().where(dataset_versions.c.key == version.key)
    await restart_jobs(
        conn,
        _build_run_jobs_condition(measurements, on_version, measurements.c.report.is_(None))
        & is_key_deleted,
    )
    await _move_unfinished_runs(measurements, conn, version, successor)


MEASUREMENT_POLICY = RunPolicy(
    measurements.c.id,
    measurement_items.c.measurement,
    _redact_measurement_failures,
    _move_measurements,
)
TRAINING_POLICY = RunPolicy(
    trainings.c.id,
    training_examples.c.training,
    _redact_training_failures,
    partial(_move_unfinished_runs, trainings),
)
TABLE_POLICIES = [
    MEASUREMENT_POLICY.item_policy,
    TRAINING_POLICY.item_policy,
    TablePolicy(judges, Lifecycle.TENANT),
    TablePolicy(judge_versions, Lifecycle.TENANT),
    TablePolicy(measurements, Lifecycle.TENANT),
    TablePolicy(trainings, Lifecycle.TENANT),
]
JOB_POLICIES = [
    JobPolicy("measurement", quotes="examples"),
    JobPolicy("training", quotes="examples"),
]
