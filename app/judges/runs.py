"""Runs: the measurements and trainings of a judge. Each has a row, a job and a budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import sqlalchemy as sa
from pydantic import BaseModel

from app.base.errors import NotFound
from app.base.identifiers import generate_id
from app.budgets.queries import delete_budget
from app.db.pagination import Page, PageRequest, fetch_page
from app.db.pool import Connection
from app.db.statements import execute_statement, fetch_row
from app.jobs.queries import JobSubmitter, cancel_job
from app.jobs.schemas import Job, JobStatus
from app.jobs.tables import jobs
from app.judges.judge import Judge
from app.judges.queries import parse_judge_filter


class Run(Protocol):
    """The fields that the summaries of a measurement and a training share."""

    id: str
    job_id: str
    status: JobStatus


@dataclass(frozen=True)
class RunTable:
    """The queries of one kind of run.

    A `judge_ref` is a name, for the runs of all its versions, or `name@version`.
    """

    kind: str
    """The kind of its jobs, and the prefix of its ids."""
    table: sa.Table
    """Its name is also the collection's name in URLs."""
    version_columns: Sequence[sa.Column[str]]
    """The judge versions that a run belongs to."""
    summary_columns: Sequence[sa.ColumnElement[Any]]
    """The columns of a summary, in addition to those that both kinds have."""

    async def submit_job(self, submitter: JobSubmitter, judge: Judge) -> tuple[str, Job]:
        """Submit the job of a new run, and return the run's id and the job.

        The caller inserts the run's row in the same transaction.
        """
        run_id = generate_id(self.kind)
        resource = f"/judges/{judge.name}/{self.table.name}/{run_id}"
        return run_id, await submitter.submit_job(self.kind, run_id, resource=resource)

    async def list_runs[T: BaseModel](
        self, conn: Connection, tenant: str, judge_ref: str, page: PageRequest, model: type[T]
    ) -> Page[T]:
        """Return a page of a judge's runs, newest first, as instances of `model`."""
        return await fetch_page(
            conn,
            await self._build_query(conn, tenant, judge_ref),
            page,
            order_by=[self.table.c.id],
            build_item=lambda row: model(**row),
            descending=True,
        )

    async def get_run[T: BaseModel](
        self, conn: Connection, tenant: str, judge_ref: str, run_id: str, model: type[T]
    ) -> T:
        """Return a run as an instance of `model`, or raise `NotFound`.

        Its report is read only if `model` has that field.
        """
        query = await self._build_query(conn, tenant, judge_ref)
        if "report" in model.model_fields:
            query = query.add_columns(self.table.c.report)
        row = await fetch_row(conn, query.where(self.table.c.id == run_id))
        if row is None:
            raise NotFound(
                f"There is no {self.kind} `{run_id}`. "
                f"GET /judges/{judge_ref}/{self.table.name} lists them."
            )
        return model(**row)

    async def delete_run(self, conn: Connection, tenant: str, run: Run) -> None:
        """Delete a run and its budget, and cancel its job if that has not ended."""
        if run.status in ("queued", "running"):
            await cancel_job(conn, tenant, run.job_id)
        await execute_statement(conn, sa.delete(self.table).where(self.table.c.id == run.id))
        await delete_budget(conn, tenant, run.id)

    async def _build_query(
        self, conn: Connection, tenant: str, judge_ref: str
    ) -> sa.Select[*tuple[Any, ...]]:
        """Build the query of a judge's runs, with their job status, or raise `NotFound`."""
        name, version = await parse_judge_filter(conn, tenant, judge_ref)
        runs = self.table
        status = sa.func.coalesce(
            sa.select(jobs.c.status).where(jobs.c.id == runs.c.job_id).scalar_subquery(),
            # The job may have been deleted.
            sa.case((runs.c.report.is_(None), "failed"), else_="succeeded"),
        )
        query = sa.select(
            *runs.c["id", "judge", "dataset", "dataset_version", "job_id", "created_at"],
            *self.version_columns,
            *self.summary_columns,
            status.label("status"),
        ).where(runs.c.tenant == tenant, runs.c.judge == name)
        if version:
            query = query.where(sa.or_(*(column == version for column in self.version_columns)))
        return query
