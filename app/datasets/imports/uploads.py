"""Parses and stores an upload during its request, so an invalid file is rejected at once.

The import job then only publishes the stored version.
"""

import asyncio
import math
from codecs import BOM_UTF8
from dataclasses import dataclass
from typing import Any

from charset_normalizer import from_bytes

from app.base.errors import Conflict, InvalidRequest
from app.catalog.feedback_types import FeedbackType
from app.catalog.queries import get_feedback_type
from app.datasets.columns import build_verdict_columns
from app.datasets.imports.csv_reader import read_csv_entries
from app.datasets.imports.entries import FEEDBACK_TYPE_REQUIRED_MESSAGE, validate_entries
from app.datasets.imports.json_reader import has_json_prefix, read_json_entries
from app.datasets.publication import (
    ExampleWriter,
    NewExample,
    create_unpublished_version,
    find_version_by_job,
    publish_version,
    summarize_version,
)
from app.datasets.records import Record, get_origin_ids
from app.datasets.schemas import ImportOptions
from app.db.pool import Connection
from app.inputs.definitions import Input
from app.inputs.queries import get_input
from app.jobs.runner import RunningJob
from app.log.tombstones import resolve_origins

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
"""The first bytes of .xlsx and .xls files."""


@dataclass(frozen=True)
class ParsedUpload:
    """The validated examples of an uploaded file."""

    feedback_type: FeedbackType | None
    input: Input
    examples: list[NewExample]
    erased_count: int
    """How many more examples the file has, whose thread or artifact was erased."""


async def parse_upload(
    conn: Connection, tenant: str, content: bytes, options: ImportOptions
) -> ParsedUpload:
    """Parse and validate a file in a thread, or raise `InvalidRequest` with its first errors."""
    feedback_type = None
    if options.feedback_type:
        feedback_type = await get_feedback_type(conn, tenant, options.feedback_type)
    input = await get_input(conn, tenant, options.input) if options.input else None
    input, records = await asyncio.to_thread(_parse_file, content, feedback_type, input, options)
    examples = await _exclude_erased_examples(conn, tenant, records)
    return ParsedUpload(feedback_type, input, examples, len(records) - len(examples))


async def store_upload(
    conn: Connection, tenant: str, name: str, job_id: str, upload: ParsedUpload
) -> None:
    """Store an upload as an unpublished version of the dataset `name`, for a job to publish."""
    version = await create_unpublished_version(
        conn, tenant, name, job_id=job_id, feedback_type=upload.feedback_type, input=upload.input
    )
    writer = ExampleWriter(conn, version)
    remaining_examples = iter(upload.examples)

    def fill_buffer() -> bool:
        """Add examples until the writer is full, and return whether it is."""
        for example in remaining_examples:
            writer.add_example(example)
            if writer.is_full:
                return True
        return False

    while await asyncio.to_thread(fill_buffer):
        await writer.flush_buffer()
    await writer.flush_buffer()


async def publish_upload(job: RunningJob) -> dict[str, Any]:
    """Publish the version that `store_upload` stored for `job`, and return the job's result."""
    async with job.service.db.connection() as conn:
        version = await find_version_by_job(conn, job.tenant, job.id)
    if version is None:
        raise Conflict("The imported version was deleted or replaced meanwhile. Import it again.")
    if not version.is_published:
        version = await publish_version(job.service, version)
    await job.report_progress(version.published_count, version.published_count)
    return await summarize_version(job.service, version) | job.params


def decode_text(content: bytes, encoding: str | None) -> str:
    """Decode `content` as `encoding`, or else as UTF-8, UTF-16 or Windows-1252, in that order.

    Raises:
        InvalidRequest: `content` is not valid in any of those encodings.
    """
    # Conversations contain code, emoji and charset names, which mislead the library's heuristics.
    # These options disable them, so that it takes the first encoding in which the bytes are valid.
    match = from_bytes(
        content,
        cp_isolation=[encoding] if encoding else ["utf_8", "utf_16", "cp1252"],
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if match is None or (content.startswith(BOM_UTF8) and not match.bom):
        expected = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise InvalidRequest.for_field("body", f"is not text in {expected}; save it as UTF-8")
    return str(match)


def _parse_file(
    content: bytes, feedback_type: FeedbackType | None, input: Input | None, options: ImportOptions
) -> tuple[Input, list[Record]]:
    """Parse a CSV or JSON file into its input and example records, or raise `InvalidRequest`."""
    if content.startswith(_WORKBOOK_SIGNATURES):
        raise InvalidRequest.for_field("body", "is a workbook or an archive; save the sheet as CSV")
    text = decode_text(content, options.encoding)
    if not text or text.isspace():
        raise InvalidRequest.for_field(
            "body", "is empty; send the file, with curl as `--data-binary @FILE`"
        )
    verdict_columns = build_verdict_columns(feedback_type)
    if options.format == "jsonl" or (options.format is None and has_json_prefix(text)):
        verdict_fields = None if options.feedback_type is None else verdict_columns
        entries = read_json_entries(text, verdict_fields)
    elif options.feedback_type is None:
        raise InvalidRequest.for_field("feedback_type", FEEDBACK_TYPE_REQUIRED_MESSAGE)
    else:
        entries = read_csv_entries(text, verdict_columns, options)
    return validate_entries(entries, feedback_type, input)


async def _exclude_erased_examples(
    conn: Connection, tenant: str, records: list[Record]
) -> list[NewExample]:
    """Return the examples whose origin was not erased, so that an old export restores nothing."""
    origins = await resolve_origins(conn, tenant, [get_origin_ids(record) for record in records])
    examples = [
        NewExample(position, origin.workspace, record)
        for position, (record, origin) in enumerate(zip(records, origins, strict=True), 1)
        if not origin.is_erased
    ]
    if not examples:
        raise InvalidRequest.for_field(
            "body", "has only examples of erased threads or artifacts, which cannot be restored"
        )
    return examples
