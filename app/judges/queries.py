"""Stores, reads, selects and deletes the versions of judges. A stored version never changes.

A `ref` is `name@version`, or a name alone, which means the name's selected version.
"""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import asdict
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from app.base.errors import Conflict, NotFound
from app.budgets.queries import delete_budget
from app.catalog.feedback_types import FeedbackType
from app.db.locks import Lock, acquire_lock
from app.db.pagination import Page, PageRequest, fetch_page
from app.db.pool import Connection, Row
from app.db.statements import execute_statement, fetch_rows, fetch_value
from app.inputs.definitions import Input
from app.jobs.queries import cancel_job
from app.jobs.tables import jobs
from app.judges.definitions import Definition
from app.judges.judge import Judge
from app.judges.schemas import JudgeDetails, JudgePins
from app.judges.tables import judge_versions, judges, measurements, trainings

type RuleFinder = Callable[[Connection, str, str, str | None], Awaitable[str | None]]
"""Given a tenant, a judge's name and optionally a version, returns a rule that uses the judge."""

_DEFINITION_ADAPTER = TypeAdapter[Definition](Definition)
_IS_SELECTED = judge_versions.c.version == judges.c.selected


async def load_judge(conn: Connection, tenant: str, ref: str) -> Judge:
    """Return the version that `ref` means, with a chain's members, or raise `NotFound`."""
    return await _build_judge_with_members(conn, await _fetch_version_row(conn, tenant, ref))


async def lock_and_load_judge(conn: Connection, tenant: str, ref: str) -> Judge:
    """Return the version that `ref` means, and block its deletion until the transaction ends."""
    await acquire_lock(conn, Lock.JUDGES, tenant)
    return await load_judge(conn, tenant, ref)


async def parse_judge_filter(conn: Connection, tenant: str, ref: str) -> tuple[str, str | None]:
    """Split `ref` into a name and a version, which is `None` if `ref` means all versions.

    Raises:
        NotFound: There is no such judge or version.
    """
    row = await _fetch_version_row(conn, tenant, ref)
    return row["name"], row["version"] if "@" in ref else None


async def load_versions(conn: Connection, tenant: str, ref: str) -> list[Judge]:
    """Return all versions of a name, newest first, or only the one of `name@version`."""
    name, version = await parse_judge_filter(conn, tenant, ref)
    query = _build_versions_query(tenant).where(judge_versions.c.name == name)
    if version:
        query = query.where(judge_versions.c.version == version)
    rows = await fetch_rows(conn, query.order_by(judge_versions.c.created_at.desc()))
    return [await _build_judge_with_members(conn, row) for row in rows]


async def get_judge_details(conn: Connection, tenant: str, ref: str) -> JudgeDetails:
    """Return the version that `ref` means as the API shows it, or raise `NotFound`."""
    return _build_details(await _fetch_version_row(conn, tenant, ref))


async def list_judges(conn: Connection, tenant: str, page: PageRequest) -> Page[JudgeDetails]:
    """Return a page of the selected versions of a tenant's judges, ordered by name."""
    query = _build_versions_query(tenant).where(_IS_SELECTED)
    return await fetch_page(
        conn, query, page, order_by=[judge_versions.c.name], build_item=_build_details
    )


async def list_versions(
    conn: Connection, tenant: str, name: str, page: PageRequest
) -> Page[JudgeDetails]:
    """Return a page of a judge's versions, newest first, or raise `NotFound`."""
    name, _ = await parse_judge_filter(conn, tenant, name)
    return await fetch_page(
        conn,
        _build_versions_query(tenant).where(judge_versions.c.name == name),
        page,
        order_by=[judge_versions.c.created_at, judge_versions.c.version],
        build_item=_build_details,
        descending=True,
    )


async def store_version(conn: Connection, judge: Judge) -> None:
    """Insert a version unless it exists. It becomes selected only if it is the judge's first.

    Raises:
        NotFound: A member of the chain has been deleted since it was loaded.
    """
    await acquire_lock(conn, Lock.JUDGES, judge.tenant)
    for member in judge.members:
        await _fetch_version_row(conn, judge.tenant, member.ref)
    await conn.execute(
        "INSERT INTO judges (tenant, name, selected) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
        judge.tenant,
        judge.name,
        judge.version,
    )
    await conn.execute(
        """INSERT INTO judge_versions
               (tenant, name, version, definition, feedback_type, input, pins, members)
           VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING""",
        judge.tenant,
        judge.name,
        judge.version,
        judge.definition,
        asdict(judge.feedback_type),
        judge.input and judge.input.definition,
        judge.pins,
        [member.ref for member in judge.members],
    )


async def select_version(conn: Connection, tenant: str, name: str, version: str) -> JudgeDetails:
    """Make `version` the one that `name` alone means, and return it, or raise `NotFound`."""
    await acquire_lock(conn, Lock.JUDGES, tenant)
    details = await get_judge_details(conn, tenant, f"{name}@{version}")
    await conn.execute(
        "UPDATE judges SET selected = $3 WHERE tenant = $1 AND name = $2", tenant, name, version
    )
    return details.model_copy(update={"selected": True})


async def delete_judge(conn: Connection, tenant: str, ref: str, find_rule: RuleFinder) -> None:
    """Delete all versions of a name, or only `name@version`, and cancel their running jobs.

    Their measurements are deleted too. Their verdicts remain.

    Raises:
        Conflict: The version is the selected one, or a chain or a rule uses the judge.
    """
    await acquire_lock(conn, Lock.JUDGES, tenant)
    name, version = await parse_judge_filter(conn, tenant, ref)
    if version and (await get_judge_details(conn, tenant, ref)).selected:
        raise Conflict(
            f"`{ref}` is selected. Select another version first, or delete `{name}` as a whole.",
            code="in_use",
        )
    if chain_ref := await _find_chain_using_judge(conn, tenant, name, version):
        raise Conflict(f"The chain `{chain_ref}` uses `{ref}`. Delete that first.", code="in_use")
    if rule_name := await find_rule(conn, tenant, name, version):
        raise Conflict(f"The rule `{rule_name}` uses `{ref}`. Delete that first.", code="in_use")

    measurement_ids = await _cancel_runs(conn, measurements.c.version, tenant, name, version)
    training_ids = await _cancel_runs(conn, trainings.c.base_version, tenant, name, version)
    # A training outlives its base version, and so keeps the budget that records its cost.
    for run_id in measurement_ids if version else measurement_ids + training_ids:
        await delete_budget(conn, tenant, run_id)

    table = judge_versions if version else judges
    statement = sa.delete(table).where(table.c.tenant == tenant, table.c.name == name)
    if version:
        statement = statement.where(table.c.version == version)
    await execute_statement(conn, statement)


async def _find_chain_using_judge(
    conn: Connection, tenant: str, name: str, version: str | None
) -> str | None:
    """Return the ref of a chain that has the version, or any version of `name`, as a member."""
    if version:
        is_match = t"member = {f'{name}@{version}'}"
    else:  # The versions of `name` are all deleted together, so they may use each other.
        is_match = t"split_part(member, '@', 1) = {name} AND name <> {name}"
    return await fetch_value(
        conn,
        t"""SELECT name || '@' || version FROM {judge_versions}, unnest(members) AS member
            WHERE tenant = {tenant} AND {is_match} LIMIT 1""",
    )


async def _cancel_runs(
    conn: Connection, version_column: sa.Column[str], tenant: str, name: str, version: str | None
) -> list[str]:
    """Cancel the unfinished jobs of a judge's runs in the table of `version_column`.

    Returns the ids of all the judge's runs there, including the finished ones.
    """
    runs = version_column.table
    query = (
        sa.select(runs.c.id, runs.c.job_id, jobs.c.status)
        .outerjoin_from(runs, jobs, jobs.c.id == runs.c.job_id)
        .where(runs.c.tenant == tenant, runs.c.judge == name)
    )
    if version:
        query = query.where(version_column == version)
    rows = await fetch_rows(conn, query)
    for row in rows:
        if row["status"] in ("queued", "running"):
            await cancel_job(conn, tenant, row["job_id"])
    return [row["id"] for row in rows]


def _build_versions_query(tenant: str) -> sa.Select[*tuple[Any, ...]]:
    """Build the query of all of a tenant's judge versions, each with `is_selected`."""
    return (
        sa.select(judge_versions, _IS_SELECTED.label("is_selected"))
        .join_from(judges, judge_versions)
        .where(judges.c.tenant == tenant)
    )


async def _fetch_version_row(conn: Connection, tenant: str, ref: str) -> Row:
    """Return the row of `name@version`, or of a name's selected version, or raise `NotFound`."""
    name, separator, version = ref.partition("@")
    row = await conn.fetchrow(
        """SELECT judge_versions.*, version = selected AS is_selected
           FROM judges JOIN judge_versions USING (tenant, name)
           WHERE tenant = $1 AND name = $2 AND version = coalesce($3, selected)""",
        tenant,
        name,
        version if separator else None,
    )
    if row is None:
        list_path = f"/judges/{name}/versions" if separator else "/judges"
        raise NotFound(f"There is no judge `{ref}`. GET {list_path} lists them.")
    return row


async def _build_judge_with_members(conn: Connection, row: Row) -> Judge:
    """Convert a row of `judge_versions` to a `Judge`, loading a chain's members recursively."""
    return _build_judge(row, [await load_judge(conn, row["tenant"], ref) for ref in row["members"]])


def _build_details(row: Row) -> JudgeDetails:
    """Convert a row of `judge_versions`, with `is_selected`, to the API's `JudgeDetails`."""
    return _build_judge(row).build_details(is_selected=row["is_selected"])


def _build_judge(row: Row, members: Iterable[Judge] = ()) -> Judge:
    """Convert a row of `judge_versions` to a `Judge`, with `members` if it is a chain."""
    return Judge(
        tenant=row["tenant"],
        name=row["name"],
        definition=_DEFINITION_ADAPTER.validate_python(row["definition"]),
        feedback_type=FeedbackType(**row["feedback_type"]),
        input=row["input"] and Input(**row["input"]),
        pins=JudgePins(**row["pins"]),
        members=tuple(members),
        stored_version=row["version"],
        created_at=row["created_at"],
    )
