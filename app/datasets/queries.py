"""Reads and deletes dataset versions and their examples.

A dataset is the set of versions that share a name. A published version's examples never change.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, Self, get_args

import sqlalchemy as sa
from pydantic_core import from_json

from app.base.errors import Gone, NotFound
from app.catalog.feedback_types import FeedbackType
from app.datasets.records import Record, Split
from app.datasets.schemas import DatasetDetails, ExampleDetails, SplitCounts
from app.datasets.tables import dataset_members, dataset_versions
from app.db.locks import Lock, acquire_lock
from app.db.pagination import Page, PageRequest, decode_cursor, encode_cursor, fetch_page
from app.db.pool import Connection, Row
from app.db.statements import fetch_row, fetch_rows
from app.inputs.definitions import Input
from app.inputs.schemas import InputDetails
from app.service import Service

EXAMPLE_PAGE_SIZE = 500
MAX_PAGE_BYTES = 4 * 1024 * 1024
"""A page of examples, whether read or written, ends with the record that passes this size."""

_EXAMPLE_COLUMNS = (
    t"position, example_id AS id, split, workspace, thread_id, record::text AS record_json"
)


@dataclass(frozen=True)
class DatasetVersion:
    """One version of a dataset, with the feedback type and the input that last produced it."""

    key: int
    tenant: str
    name: str
    version: str
    """evalr's hash of the examples. It is empty until the version is published."""
    feedback_type: FeedbackType | None
    input: Input
    recipe: dict[str, Any] | None
    published_count: int
    """How many examples `version` covers. An erasure leaves fewer until it names a successor."""
    created_at: datetime

    @classmethod
    def from_row(cls, row: Row) -> Self:
        """Convert a row of `dataset_versions`."""
        return cls(
            key=row["key"],
            tenant=row["tenant"],
            name=row["name"],
            version=row["version"] or "",
            feedback_type=row["feedback_type"] and FeedbackType(**row["feedback_type"]),
            input=Input(**row["input"]),
            recipe=row["recipe"],
            published_count=row["published"],
            created_at=row["created_at"],
        )

    @property
    def is_published(self) -> bool:
        """Whether the version has its hash, and so is visible through the API."""
        return bool(self.version)

    @property
    def reference(self) -> str:
        """The `name@version` that pins this version."""
        return f"{self.name}@{self.version}"


@dataclass(frozen=True)
class StoredExample:
    """One example of a dataset version."""

    position: int
    """Its index in the order of the log or of the file, from 1. Omitted examples leave gaps."""
    id: str
    split: Split
    workspace: int | None
    thread_id: str | None
    record_json: str

    @cached_property
    def record(self) -> Record:
        """The parsed `record_json`."""
        return from_json(self.record_json)

    @property
    def details(self) -> ExampleDetails:
        """The example as the API returns it."""
        return ExampleDetails(**self.record, split=self.split)


async def get_dataset_version(
    conn: Connection, tenant: str, reference: str, version: str | None = None
) -> DatasetVersion:
    """Return the version that `reference` names: `name@version`, or `name` for the latest.

    The latest is the one that a job produced last. `version` overrides the one in `reference`.

    Raises:
        NotFound: There is no such dataset or version.
        Gone: An erasure replaced the version with a successor.
    """
    name, _, pinned_version = reference.partition("@")
    version = version or pinned_version
    query = _select_published_versions(tenant, name)
    if version:
        query = query.where(dataset_versions.c.version == version)
    row = await fetch_row(conn, query.order_by(dataset_versions.c.made_at.desc()).limit(1))
    if row:
        return DatasetVersion.from_row(row)
    if not version:
        raise NotFound(f"There is no dataset `{name}`. GET /datasets lists them.")
    await get_dataset_version(conn, tenant, name)  # Raises if the whole dataset is missing.
    successor = await conn.fetchval(
        "SELECT successor FROM erased_versions WHERE tenant = $1 AND name = $2 AND version = $3",
        tenant,
        name,
        version,
    )
    if successor:
        raise Gone(
            f"`{name}@{version}` lost examples to an erasure. "
            f"Its successor is `{name}@{successor}`.",
            code="erased",
            successor=successor,
        )
    raise NotFound(
        f"The dataset `{name}` has no version `{version}`. "
        f"GET /datasets/{name}/versions lists them."
    )


async def fetch_version_details(conn: Connection, version: DatasetVersion) -> DatasetDetails:
    """Return a version as the API shows it, with the current size of each split."""
    split_counts = await count_examples_by_split(conn, version)
    return DatasetDetails(
        name=version.name,
        version=version.version,
        feedback_type=version.feedback_type.name if version.feedback_type else None,
        input=InputDetails.from_input(version.input),
        examples=sum(split_counts.values()),
        splits=SplitCounts.model_validate(split_counts),
        recipe=version.recipe,
        created_at=version.created_at,
    )


async def list_latest_versions(
    conn: Connection, tenant: str, request: PageRequest
) -> Page[DatasetDetails]:
    """Return a page with the latest version of each of a tenant's datasets, in order of name."""
    page = await fetch_page(
        conn,
        t"""SELECT DISTINCT ON (name) * FROM dataset_versions
            WHERE tenant = {tenant} AND version IS NOT NULL ORDER BY name, made_at DESC""",
        request,
        order_by=[sa.column("name", sa.Text)],
        build_item=DatasetVersion.from_row,
    )
    return await _fetch_page_details(conn, page)


async def list_versions(
    conn: Connection, tenant: str, name: str, request: PageRequest
) -> Page[DatasetDetails]:
    """Return a page of a dataset's published versions, newest first, or raise `NotFound`."""
    latest = await get_dataset_version(conn, tenant, name)
    page = await fetch_page(
        conn,
        _select_published_versions(tenant, latest.name),
        request,
        order_by=[dataset_versions.c.key],
        build_item=DatasetVersion.from_row,
        descending=True,
    )
    return await _fetch_page_details(conn, page)


async def lock_dataset(conn: Connection, version: DatasetVersion) -> None:
    """Acquire the lock of the dataset that `version` belongs to, until the transaction ends.

    Its versions share rows of `examples`, so only one transaction at a time may add or delete any.
    """
    await acquire_lock(conn, Lock.DATASET, version.tenant, version.name)


async def delete_dataset(conn: Connection, tenant: str, name: str) -> None:
    """Delete every published version of a dataset. A job that is producing another continues."""
    latest = await get_dataset_version(conn, tenant, name)
    for row in await fetch_rows(conn, _select_published_versions(tenant, latest.name)):
        await delete_version(conn, DatasetVersion.from_row(row))
    await conn.execute("DELETE FROM erased_versions WHERE tenant = $1 AND name = $2", tenant, name)


async def delete_version(conn: Connection, version: DatasetVersion) -> None:
    """Delete a version, and those of its examples that no other version contains."""
    await lock_dataset(conn, version)
    await conn.execute(
        """DELETE FROM examples WHERE digest = ANY(ARRAY(
               SELECT digest FROM dataset_members member WHERE version = $1 AND NOT EXISTS (
                   SELECT FROM dataset_members WHERE digest = member.digest AND version <> $1
                   OFFSET 0
               )
           ))""",
        version.key,
    )
    await conn.execute("DELETE FROM dataset_versions WHERE key = $1", version.key)


async def count_examples_by_split(conn: Connection, version: DatasetVersion) -> dict[Split, int]:
    """Return how many examples each split of a version has, including the empty splits."""
    rows = await conn.fetch(
        "SELECT split, count(*) FROM dataset_members WHERE version = $1 GROUP BY split", version.key
    )
    return dict.fromkeys(get_args(Split), 0) | {row["split"]: row["count"] for row in rows}


async def count_examples(
    conn: Connection, version: DatasetVersion, split: Split | None = None
) -> int:
    """Return how many examples a version has, in all splits or in `split`."""
    split_counts = await count_examples_by_split(conn, version)
    return split_counts[split] if split else sum(split_counts.values())


async def get_example(conn: Connection, version: DatasetVersion, example_id: str) -> StoredExample:
    """Return one example of a version, or raise `NotFound`."""
    row = await fetch_row(
        conn,
        t"""SELECT {_EXAMPLE_COLUMNS} FROM dataset_members JOIN examples USING (digest)
            WHERE version = {version.key} AND example_id = {example_id}""",
    )
    if row is None:
        raise NotFound(f"`{version.reference}` has no example `{example_id}`.")
    return StoredExample(**row)


async def list_examples(
    conn: Connection, version: DatasetVersion, split: Split | None, request: PageRequest
) -> Page[ExampleDetails]:
    """Return a page of a version's examples, in order of position.

    `MAX_PAGE_BYTES` may end a page before its limit, so a second query checks for a next page.
    """
    position = dataset_members.c.position
    after = decode_cursor(request.cursor, int) if request.cursor else 0
    examples = await _fetch_examples(conn, version, split, position, after, request.limit)
    next_cursor = None
    if examples and await _fetch_examples(conn, version, split, position, examples[-1].position, 1):
        next_cursor = encode_cursor(examples[-1].position)
    return Page(items=[example.details for example in examples], next_cursor=next_cursor)


async def iterate_example_pages(
    service: Service, version: DatasetVersion, split: Split | None = None
) -> AsyncIterator[list[StoredExample]]:
    """Yield a version's examples in pages, in order of position, holding no connection in between.

    Raises:
        NotFound: The version was deleted meanwhile, so the pages so far are incomplete.
    """
    after = 0
    while True:
        async with service.db.connection() as conn:
            page = await _fetch_examples(conn, version, split, dataset_members.c.position, after)
            if not page:
                query = "SELECT EXISTS (SELECT FROM dataset_versions WHERE key = $1)"
                if await conn.fetchval(query, version.key):
                    return
                raise NotFound(f"`{version.reference}` was deleted while it was being read.")
        yield page
        after = page[-1].position


async def fetch_examples_after_id(
    conn: Connection, version: DatasetVersion, example_id: str
) -> list[StoredExample]:
    """Return the page of examples whose ids follow `example_id` in code point order, if any."""
    return await _fetch_examples(conn, version, None, dataset_members.c.example_id, example_id)


async def _fetch_examples(
    conn: Connection,
    version: DatasetVersion,
    split: Split | None,
    sort_column: sa.Column[Any],
    after: int | str,
    limit: int = EXAMPLE_PAGE_SIZE,
) -> list[StoredExample]:
    """Return the page of examples whose `sort_column` follows `after`.

    `MAX_PAGE_BYTES` may end a page before `limit`, so only an empty page marks the end.
    """
    split_condition = t"split = {split}" if split else t"true"
    rows = await fetch_rows(
        conn,
        t"""SELECT {_EXAMPLE_COLUMNS} FROM (
                SELECT *, {sort_column} AS sort_key,
                       sum(size) OVER (ORDER BY {sort_column}) - size AS preceding_bytes
                FROM dataset_members
                WHERE version = {version.key} AND {split_condition} AND {sort_column} > {after}
                ORDER BY {sort_column} LIMIT {limit}
            ) page, LATERAL (SELECT * FROM examples WHERE digest = page.digest OFFSET 0) example
            WHERE preceding_bytes < {MAX_PAGE_BYTES} ORDER BY sort_key""",
    )
    return [StoredExample(**row) for row in rows]


def _select_published_versions(tenant: str, name: str) -> sa.Select[*tuple[Any, ...]]:
    """Build the query of the published versions of a tenant's dataset `name`."""
    return sa.select(dataset_versions).where(
        dataset_versions.c.tenant == tenant,
        dataset_versions.c.name == name,
        dataset_versions.c.version.is_not(None),
    )


async def _fetch_page_details(conn: Connection, page: Page[DatasetVersion]) -> Page[DatasetDetails]:
    """Return `page` with each version as the API shows it, including its split sizes."""
    items = [await fetch_version_details(conn, version) for version in page.items]
    return Page(items=items, next_cursor=page.next_cursor)
