"""Reads evalr's records, or flat objects like a table's rows, from JSON Lines or a JSON array."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from evalr.core import Example

from app.base.errors import InvalidRequest
from app.base.text import parse_json
from app.datasets.columns import parse_user_heading
from app.datasets.imports.entries import FEEDBACK_TYPE_REQUIRED_MESSAGE, Entry, EntryError
from app.datasets.records import Record


def has_json_prefix(text: str) -> bool:
    """Return whether `text` starts like a JSON object or an array of objects."""
    return re.match(r'\s*(\[\s*)?\{\s*"', text) is not None


def read_json_entries(text: str, verdict_fields: Collection[str] | None) -> Iterator[Entry]:
    """Yield an entry for each item of a JSON array, or for each non-blank line of JSON Lines.

    `verdict_fields` is `None` if the request has no `feedback_type` parameter.
    """
    if re.match(r"\s*\[", text):
        for item_number, value in enumerate(parse_json(text.encode()), 1):
            yield Entry(f"item {item_number}", _convert_to_record(value, verdict_fields))
        return
    # `bytes.splitlines` splits only at CR and LF; `str.splitlines` also splits at U+2028.
    for line_number, line in enumerate(text.encode().splitlines(), 1):
        if line.strip():
            yield Entry(f"line {line_number}", _parse_line(line, verdict_fields))


def _parse_line(line: bytes, verdict_fields: Collection[str] | None) -> Record | EntryError:
    """Parse one line of JSON Lines, and return its example record or an `EntryError`."""
    try:
        value = parse_json(line)
    except InvalidRequest as error:
        first_error = error.errors[0]
        field = "" if first_error.field == "body" else first_error.field
        return EntryError(field, first_error.message)
    return _convert_to_record(value, verdict_fields)


def _convert_to_record(value: Any, verdict_fields: Collection[str] | None) -> Record | EntryError:
    """Convert a JSON value, flat or in evalr's form, to a record, or return an `EntryError`."""
    if not isinstance(value, dict):
        return EntryError("", "must be an object")
    if not isinstance(value.get("input"), dict):
        value = _convert_flat_object(value, verdict_fields)
        if isinstance(value, EntryError):
            return value
    elif unknown_keys := value.keys() - Example.model_fields.keys() - {"split"}:
        return EntryError(min(unknown_keys), f"is not one of {', '.join(Example.model_fields)}")
    if type(value.get("id")) is int:
        value["id"] = str(value["id"])
    return value | {"metadata": value.get("metadata") or {}}


def _convert_flat_object(
    flat_object: dict[str, Any], verdict_fields: Collection[str] | None
) -> Record | EntryError:
    """Convert an object to a record, treating its keys as a table's headings."""
    if "verdict" in flat_object and "verdict" not in (verdict_fields or ()):
        return EntryError(
            "input", "must be an object, with one entry for each field that judges read"
        )
    if verdict_fields is None:
        return EntryError("feedback_type", FEEDBACK_TYPE_REQUIRED_MESSAGE)
    record: Record = {"input": {}, "verdict": {} if verdict_fields else None}
    for key, value in flat_object.items():
        column = parse_user_heading(key, verdict_fields)
        fields = record if column.part == "id" else record[column.part]
        if column.name in fields:
            return EntryError(key, "is there twice, in another spelling")
        fields[column.name] = value
    return record
