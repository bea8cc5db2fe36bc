"""Serializes a version as JSON Lines or CSV. Either imports again as the same version."""

import asyncio
import csv
import io
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

from pydantic_core import to_json

from app.datasets.columns import (
    EXTRAS_HEADING,
    ID_COLUMN,
    Column,
    VerdictColumns,
    build_verdict_columns,
    escape_formula,
    format_export_heading,
)
from app.datasets.queries import DatasetVersion, StoredExample, iterate_example_pages
from app.datasets.records import Record, Split
from app.service import Service

BYTE_ORDER_MARK = "\ufeff"
"""Without it, Excel reads UTF-8 as Windows-1252."""
UNICODE_LINE_BREAKS = "\x85\u2028\u2029"
"""Valid in a JSON string, but `str.splitlines` and some editors end a line at them."""


async def export_json_lines(
    service: Service, version: DatasetVersion, split: Split | None
) -> AsyncIterator[str]:
    """Yield a version's examples, or those of `split`, as chunks of JSON Lines."""
    async for page in iterate_example_pages(service, version, split):
        lines = "".join(f"{example.record_json}\n" for example in page)
        for line_break in UNICODE_LINE_BREAKS:
            lines = lines.replace(line_break, f"\\u{ord(line_break):04x}")
        yield lines


async def export_csv(
    service: Service, version: DatasetVersion, split: Split | None
) -> AsyncIterator[str]:
    """Yield a version's examples, or those of `split`, as chunks of CSV with formulas escaped."""
    verdict_columns = build_verdict_columns(version.feedback_type)
    columns = [
        ID_COLUMN,
        *(Column("input", name) for name in version.input.model.model_fields),
        *(Column("verdict", name) for name in verdict_columns),
    ]

    def format_page(page: Sequence[StoredExample]) -> str:
        return _format_csv(_build_row(example.record, columns, verdict_columns) for example in page)

    headings = [format_export_heading(column, verdict_columns) for column in columns]
    yield BYTE_ORDER_MARK + _format_csv([[*headings, EXTRAS_HEADING]])
    async for page in iterate_example_pages(service, version, split):
        yield await asyncio.to_thread(format_page, page)


def _format_csv(rows: Iterable[list[str]]) -> str:
    output = io.StringIO()
    csv.writer(output).writerows(rows)
    return output.getvalue()


def _build_row(record: Record, columns: list[Column], verdict_columns: VerdictColumns) -> list[str]:
    """Return a record's cell for each of `columns`, followed by its extras cell."""
    cells: list[str] = []
    json_columns: list[str] = []
    for column in columns:
        if column.part == "verdict" and record["verdict"] is None:
            cells.append("")
            continue
        value = record["id"] if column.part == "id" else record[column.part][column.name]
        cell = _format_plain_cell(column, value, verdict_columns)
        if cell is None:
            cell = to_json(value).decode()
            json_columns.append(str(column))
        # A negative number is not a formula, and must remain a number.
        cells.append(escape_formula(cell) if isinstance(value, str) else cell)
    return [*cells, _format_extras_cell(record, json_columns)]


def _format_extras_cell(record: Record, json_columns: list[str]) -> str:
    """Return as JSON the record's fields that have no column, and which cells hold JSON."""
    extras = {name: record[name] for name in ("reference", "trace_id") if record[name] is not None}
    if record["verdict"] is None:
        extras["verdict"] = None
    if json_columns:
        extras["json"] = json_columns
    if record["metadata"]:
        extras["metadata"] = record["metadata"]
    return to_json(extras).decode()


def _format_plain_cell(column: Column, value: Any, verdict_columns: VerdictColumns) -> str | None:
    """Return `value` as a person would type it, or `None` if that would import as another value."""
    is_text = isinstance(value, str)
    if is_text and "\r" in value:
        return None
    if column.part == "input":
        return value if is_text else None
    if column.part == "id":
        return value if is_text and value == value.strip() else None
    verdict_column = verdict_columns[column.name]
    if value is None:
        return "" if verdict_column.is_null_when_empty else None
    score_config = verdict_column.score_config
    if score_config is None or score_config.data_type == "CATEGORICAL":
        is_lossless = is_text and verdict_column.parse_cell(value, None, ".") == value
        return value if is_lossless and value.strip() else None
    if is_text:
        return value if value.strip() else None
    return to_json(value).decode()
