"""Writes dataset versions.

A version is created unpublished, and is invisible while it receives its examples. Publishing names
it by the hash of those examples. If an erasure then deletes some, the rest get a successor version.
"""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from pydantic_core import to_json

from app.base.errors import Conflict
from app.catalog.feedback_types import FeedbackType
from app.datasets.queries import (
    MAX_PAGE_BYTES,
    DatasetVersion,
    StoredExample,
    count_examples,
    count_examples_by_split,
    delete_version,
    fetch_examples_after_id,
    lock_dataset,
)
from app.datasets.records import Record, Split, compute_split, get_origin_ids
from app.datasets.schemas import DatasetRequest
from app.datasets.tables import dataset_versions
from app.db.pool import Connection
from app.db.statements import fetch_rows
from app.inputs.definitions import Input
from app.jobs.tables import jobs
from app.service import Service


class NewExample(NamedTuple):
    """An example to add to an unpublished version."""

    position: int
    workspace_key: int | None
    record: Record


class Succession(NamedTuple):
    """A version of the dataset `name` that lost examples, and the version that has the rest."""

    name: str
    version: str
    successor: str


class _ExampleRow(NamedTuple):
    """The columns of `_INSERT_EXAMPLES`, in order."""

    position: int
    example_id: str
    split: Split
    size: int
    digest: bytes
    workspace: int | None
    thread_id: str | None
    artifact_id: str | None
    record: bytes


_INSERT_EXAMPLES = """
    WITH batch AS (
        SELECT * FROM unnest($3::bigint[], $4::text[], $5::text[], $6::int[], $7::bytea[],
                             $8::bigint[], $9::text[], $10::text[], $11::json[])
        AS batch (position, example_id, split, size, digest,
                  workspace, thread_id, artifact_id, record)
    ), inserted_members AS (
        INSERT INTO dataset_members (version, position, example_id, split, size, digest)
        SELECT $1, position, example_id, split, size, digest FROM batch
        ON CONFLICT DO NOTHING RETURNING position
    ), inserted_examples AS (
        INSERT INTO examples (digest, tenant, workspace, thread_id, artifact_id, record)
        SELECT digest, $2, workspace, thread_id, artifact_id, record
        FROM batch JOIN inserted_members USING (position) ON CONFLICT DO NOTHING
    )
    SELECT count(*) FROM inserted_members"""


class ExampleWriter:
    """Buffers examples for an unpublished version. Flushing whenever it is full bounds memory."""

    def __init__(self, conn: Connection, version: DatasetVersion) -> None:
        self._conn = conn
        self._version = version
        self._rows: list[_ExampleRow] = []
        self._buffered_bytes = 0
        self.duplicate_count = 0
        """How many flushed examples were dropped because the version already had their id."""

    @property
    def is_full(self) -> bool:
        """Whether the buffered records exceed `MAX_PAGE_BYTES`."""
        return self._buffered_bytes > MAX_PAGE_BYTES

    def add_example(self, example: NewExample) -> None:
        """Serialize `example` into the buffer."""
        record_json = to_json(example.record)
        owner_json = to_json([self._version.tenant, self._version.name, example.workspace_key])
        origin = get_origin_ids(example.record)
        row = _ExampleRow(
            position=example.position,
            example_id=example.record["id"],
            split=compute_split(example.record),
            size=len(record_json),
            digest=hashlib.sha256(owner_json + record_json).digest(),
            workspace=example.workspace_key,
            thread_id=origin.thread_id,
            artifact_id=origin.artifact_id,
            record=record_json,
        )
        self._rows.append(row)
        self._buffered_bytes += row.size

    async def flush_buffer(self) -> None:
        """Insert the buffered examples, if any. This locks the dataset until the commit."""
        if not self._rows:
            return
        await lock_dataset(self._conn, self._version)
        columns = zip(*self._rows, strict=True)
        inserted_count = await self._conn.fetchval(
            _INSERT_EXAMPLES, self._version.key, self._version.tenant, *columns
        )
        self.duplicate_count += len(self._rows) - inserted_count
        self._rows, self._buffered_bytes = [], 0


async def create_unpublished_version(
    conn: Connection,
    tenant: str,
    name: str,
    *,
    job_id: str,
    feedback_type: FeedbackType | None,
    input: Input,
    recipe: DatasetRequest | None = None,
) -> DatasetVersion:
    """Create an empty, unpublished version of the dataset `name`, owned by the job `job_id`."""
    [row] = await conn.fetch(
        """INSERT INTO dataset_versions (tenant, name, job_id, feedback_type, input, recipe)
           VALUES ($1, $2, $3, $4, $5, $6) RETURNING *""",
        tenant,
        name,
        job_id,
        feedback_type and asdict(feedback_type),
        input.definition,
        recipe,
    )
    return DatasetVersion.from_row(row)


async def find_version_by_job(conn: Connection, tenant: str, job_id: str) -> DatasetVersion | None:
    """Return a job's version, if any. An interrupted attempt may have published it already."""
    row = await conn.fetchrow(
        "SELECT * FROM dataset_versions WHERE tenant = $1 AND job_id = $2", tenant, job_id
    )
    return DatasetVersion.from_row(row) if row else None


async def publish_version(service: Service, unpublished: DatasetVersion) -> DatasetVersion:
    """Name a version by the hash of its examples, make it the dataset's latest, and return it.

    If the dataset already has a version with that hash, the two are merged.

    Raises:
        Conflict: Examples were erased meanwhile, or the existing version has another feedback type.
    """
    version_hash, example_count = await _compute_version_hash(service, unpublished)
    async with service.db.transaction() as conn:
        await lock_dataset(conn, unpublished)
        job_id = await conn.fetchval(
            "SELECT job_id FROM dataset_versions WHERE key = $1", unpublished.key
        )
        if job_id is None or await count_examples(conn, unpublished) != example_count:
            raise Conflict("Some of the examples were erased meanwhile. Start the job again.")
        existing_row = await conn.fetchrow(
            "SELECT * FROM dataset_versions WHERE tenant = $1 AND name = $2 AND version = $3",
            unpublished.tenant,
            unpublished.name,
            version_hash,
        )
        version = unpublished
        if existing_row:
            existing = DatasetVersion.from_row(existing_row)
            version = await _merge_equal_versions(conn, existing, unpublished)
        await conn.execute(
            """UPDATE dataset_versions
               SET version = $2, published = $3, job_id = $4, made_at = clock_timestamp()
               WHERE key = $1""",
            version.key,
            version_hash,
            example_count,
            job_id,
        )
    return replace(version, version=version_hash, published_count=example_count)


async def summarize_version(service: Service, version: DatasetVersion) -> dict[str, Any]:
    """Return the fields of a job's result that describe the `version` that it published."""
    async with service.db.connection() as conn:
        split_counts = await count_examples_by_split(conn, version)
    return {"version": version.version, "examples": version.published_count, "splits": split_counts}


async def discard_version(service: Service, unpublished: DatasetVersion) -> None:
    """Delete an unpublished version, in a transaction of its own."""
    async with service.db.transaction() as conn:
        await delete_version(conn, unpublished)


async def discard_abandoned_versions(service: Service) -> None:
    """Delete the unpublished versions whose jobs were cancelled, or ended without cleaning up."""
    has_active_job = (
        t"EXISTS (SELECT FROM {jobs} WHERE id = dataset_versions.job_id AND ended_at IS NULL)"
    )
    async with service.db.connection() as conn:
        rows = await fetch_rows(
            conn, t"SELECT * FROM {dataset_versions} WHERE version IS NULL AND NOT {has_active_job}"
        )
    for row in rows:
        await discard_version(service, DatasetVersion.from_row(row))


async def publish_successor(
    service: Service,
    version_key: int,
    on_published: Callable[[Connection, DatasetVersion, str], Awaitable[None]] | None = None,
) -> Succession | None:
    """Rename a version that lost examples to an erasure, by the hash of the remaining ones.

    `on_published` receives the old version and the successor's hash, in the same transaction.
    Returns `None` if the version is deleted, is unpublished or has lost no example.
    """
    while True:  # Repeats if another erasure changes the version while it is being hashed.
        async with service.db.connection() as conn:
            version = await _find_incomplete_version(conn, version_key)
        if version is None:
            return None
        successor, example_count = await _compute_version_hash(service, version)
        async with service.db.transaction() as conn:
            await lock_dataset(conn, version)
            if (
                await _find_incomplete_version(conn, version_key) == version
                and await count_examples(conn, version) == example_count
            ):
                await _replace_with_successor(conn, version, successor, example_count)
                if on_published:
                    await on_published(conn, version, successor)
                return Succession(version.name, version.version, successor)


async def _merge_equal_versions(
    conn: Connection, existing: DatasetVersion, unpublished: DatasetVersion
) -> DatasetVersion:
    """Delete one of two versions that have the same hash, and return the other."""
    if _get_feedback_type_name(existing) != _get_feedback_type_name(unpublished):
        raise Conflict(
            f"`{existing.reference}` has the same examples, with another feedback type. "
            "Delete that version, or choose another name."
        )
    if await count_examples(conn, existing) != existing.published_count:
        await delete_version(conn, existing)
        return unpublished
    # A judge must match the version's input, so an outdated input would reject valid judges.
    # An import may lack a buildable input and has no recipe; the existing ones then remain.
    merged = replace(
        existing,
        feedback_type=unpublished.feedback_type,
        input=unpublished.input if unpublished.input.is_buildable else existing.input,
        recipe=unpublished.recipe or existing.recipe,
    )
    await conn.execute(
        "UPDATE dataset_versions SET feedback_type = $2, input = $3, recipe = $4 WHERE key = $1",
        merged.key,
        merged.feedback_type and asdict(merged.feedback_type),
        merged.input.definition,
        merged.recipe,
    )
    await delete_version(conn, unpublished)
    return merged


def _get_feedback_type_name(version: DatasetVersion) -> str | None:
    return version.feedback_type.name if version.feedback_type else None


async def _find_incomplete_version(conn: Connection, key: int) -> DatasetVersion | None:
    """Return the version `key` if it is published and has fewer examples than its hash covers."""
    row = await conn.fetchrow(
        """SELECT * FROM dataset_versions WHERE key = $1 AND version IS NOT NULL
           AND published <> (SELECT count(*) FROM dataset_members WHERE version = $1)""",
        key,
    )
    return DatasetVersion.from_row(row) if row else None


async def _replace_with_successor(
    conn: Connection, version: DatasetVersion, successor: str, example_count: int
) -> None:
    """Rename `version` to `successor`, or delete it if that exists, and record the succession."""
    existing_key = await conn.fetchval(
        """UPDATE dataset_versions
           SET made_at = greatest(made_at, (SELECT made_at FROM dataset_versions WHERE key = $4))
           WHERE tenant = $1 AND name = $2 AND version = $3 RETURNING key""",
        version.tenant,
        version.name,
        successor,
        version.key,
    )
    if existing_key:
        await delete_version(conn, version)
    else:
        await conn.execute(
            "UPDATE dataset_versions SET version = $2, published = $3 WHERE key = $1",
            version.key,
            successor,
            example_count,
        )
    # The versions that `version` had replaced point to the new successor too.
    await conn.execute(
        """INSERT INTO erased_versions (tenant, name, version, successor)
           SELECT $1::text, $2::text, $3::text, $4::text
           UNION SELECT tenant, name, version, $4 FROM erased_versions
                 WHERE tenant = $1 AND name = $2 AND successor = $3
           ON CONFLICT (tenant, name, version) DO UPDATE SET successor = $4""",
        version.tenant,
        version.name,
        version.version,
        successor,
    )


async def _compute_version_hash(service: Service, version: DatasetVersion) -> tuple[str, int]:
    """Return evalr's `Dataset.version` and the example count, reading one page at a time."""

    async def fetch_next_page(after_id: str) -> list[StoredExample]:
        async with service.db.connection() as conn:
            return await fetch_examples_after_id(conn, version, after_id)

    digest = hashlib.sha256(b"[")
    example_count = 0
    page = await fetch_next_page("")
    while page:
        if example_count:
            digest.update(b",")
        example_count += len(page)
        page, canonical_json = await asyncio.gather(
            fetch_next_page(page[-1].id), asyncio.to_thread(_serialize_canonically, page)
        )
        digest.update(canonical_json)
    digest.update(b"]")
    return digest.hexdigest()[:16], example_count


def _serialize_canonically(examples: Sequence[StoredExample]) -> bytes:
    """Return the examples' records, separated by commas, in the JSON form that evalr hashes."""
    decoder = json.JSONDecoder(parse_float=_parse_canonical_number)
    encoder = json.JSONEncoder(
        sort_keys=True, separators=(",", ":"), ensure_ascii=False, check_circular=False
    )
    return b",".join(
        encoder.encode(decoder.decode(example.record_json)).encode() for example in examples
    )


def _parse_canonical_number(text: str) -> float:
    """Parse a JSON float, as an `int` if it is whole: evalr hashes 1.0 and 1 alike."""
    number = float(text)
    return int(number) if number.is_integer() else number
