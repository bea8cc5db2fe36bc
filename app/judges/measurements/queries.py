"""Stores and reads measurements and their items. An item is the evaluation of one example."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic import BaseModel

from app.base.errors import NotFound
from app.datasets.records import Split
from app.db.pagination import Page, PageRequest, fetch_page
from app.db.pool import Connection
from app.db.statements import execute_statement
from app.judges.measurements.schemas import MeasurementItem, MeasurementReport
from app.judges.runs import RunTable
from app.judges.schemas import Evaluation, EvaluationStatus
from app.judges.tables import measurement_items, measurements

MEASUREMENTS = RunTable(
    "measurement",
    measurements,
    version_columns=[measurements.c.version],
    summary_columns=[
        measurements.c.split,
        sa.literal_column("(report -> 'agreement' ->> 'score')::float").label("score"),
    ],
)

# The expression of the index `measurement_items_by_agreement`. Items with no agreement sort last.
_AGREEMENT_RANK = sa.literal_column("coalesce(agreement, 2)", sa.Float).label("agreement_rank")


@dataclass(frozen=True, kw_only=True)
class MeasurementSetup:
    """The columns of a measurement that are set when it is submitted."""

    id: str
    tenant: str
    judge: str
    version: str
    job_id: str
    dataset: str
    dataset_version: str
    split: Split | None
    concurrency: int
    budget: dict[str, Any]
    """The fields of `BudgetLimits` that are set."""


@dataclass(frozen=True, kw_only=True)
class NewItem:
    """A row of `measurement_items` to insert."""

    measurement: str
    example_id: str
    workspace: int | None
    thread_id: str | None
    status: EvaluationStatus
    agreement: float | None
    expected: BaseModel
    evaluation: Evaluation


class StoredItem(NamedTuple):
    """An item's label and its `Evaluation`, both as unvalidated JSON."""

    example_id: str
    expected: dict[str, Any]
    evaluation: dict[str, Any]


async def insert_measurement(conn: Connection, setup: MeasurementSetup) -> None:
    """Insert a measurement that has no items and no report yet."""
    await execute_statement(conn, sa.insert(measurements).values(asdict(setup)))


async def get_measurement_setup(conn: Connection, measurement_id: str) -> MeasurementSetup:
    """Return a measurement's setup, or raise `NotFound`."""
    row = await conn.fetchrow(
        """SELECT id, tenant, judge, version, job_id, dataset, dataset_version, split, concurrency,
                  budget
           FROM measurements WHERE id = $1""",
        measurement_id,
    )
    if row is None:
        raise NotFound("The measurement was deleted.")
    return MeasurementSetup(**row)


async def insert_items(
    conn: Connection, measurement_id: str, dataset_key: int, items: Sequence[NewItem]
) -> None:
    """Insert `items`, skipping those that exist and those whose example has since been erased.

    Nothing is inserted if the measurement has been deleted.
    """
    await conn.execute(
        """INSERT INTO measurement_items
           SELECT item.* FROM json_populate_recordset(NULL::measurement_items, $1) item,
           LATERAL (SELECT FROM dataset_members
                    WHERE version = $2 AND example_id = item.example_id FOR KEY SHARE) member
           WHERE EXISTS (SELECT FROM measurements WHERE id = $3 FOR KEY SHARE)
           ON CONFLICT DO NOTHING""",
        items,
        dataset_key,
        measurement_id,
    )


async def find_evaluated_ids(
    conn: Connection, measurement_id: str, example_ids: list[str]
) -> set[str]:
    """Return those of `example_ids` that already have an item in the measurement."""
    rows = await conn.fetch(
        "SELECT example_id FROM measurement_items WHERE measurement = $1 AND example_id = ANY($2)",
        measurement_id,
        example_ids,
    )
    return {row["example_id"] for row in rows}


async def fetch_item_batch(
    conn: Connection, measurement_id: str, *, after_id: str, limit: int
) -> list[StoredItem]:
    """Return up to `limit` items whose `example_id` is greater than `after_id`, in that order."""
    rows = await conn.fetch(
        """SELECT example_id, expected, evaluation FROM measurement_items
           WHERE measurement = $1 AND example_id > $2 ORDER BY example_id LIMIT $3""",
        measurement_id,
        after_id,
        limit,
    )
    return [StoredItem(**row) for row in rows]


async def list_items(
    conn: Connection, measurement_id: str, page: PageRequest, *, status: EvaluationStatus | None
) -> Page[MeasurementItem]:
    """Return a page of a measurement's items, lowest agreement first, optionally of one status."""
    items = measurement_items
    query = sa.select(
        *items.c["example_id", "expected", "agreement", "evaluation"], _AGREEMENT_RANK
    ).where(items.c.measurement == measurement_id)
    if status is not None:
        query = query.where(items.c.status == status)
    return await fetch_page(
        conn,
        query,
        page,
        order_by=[_AGREEMENT_RANK, items.c.example_id],
        build_item=lambda row: MeasurementItem(**row, **row["evaluation"]),
    )


async def store_report(
    conn: Connection, measurement_id: str, report: MeasurementReport
) -> MeasurementReport:
    """Store `report` without the errors of items that have since been erased, and return that.

    The other errors' items are locked until the transaction ends, so an erasure sees the report.
    """
    rows = await conn.fetch(
        """SELECT example_id FROM measurement_items
           WHERE measurement = $1 AND example_id = ANY($2) FOR KEY SHARE""",
        measurement_id,
        list(report.errors),
    )
    existing_ids = {row["example_id"] for row in rows}
    errors = {
        example_id: error
        for example_id, error in report.errors.items()
        if example_id in existing_ids
    }
    report = report.model_copy(update={"errors": errors})
    await conn.execute("UPDATE measurements SET report = $2 WHERE id = $1", measurement_id, report)
    return report
