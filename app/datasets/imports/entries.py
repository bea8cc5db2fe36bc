"""What the readers of all file formats yield, and its validation as examples."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from evalr.core import Example
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from app.base.errors import (
    MAX_FIELD_ERRORS,
    FieldError,
    InvalidRequest,
    TooLarge,
    format_field_path,
)
from app.base.identifiers import validate_id_length
from app.catalog.feedback_types import FeedbackType
from app.datasets.records import Record, get_verdict_type
from app.inputs.definitions import BUILT_IN_INPUTS, Input, get_field_name_error
from app.inputs.schemas import MAX_INPUT_FIELDS

MAX_EXAMPLES = 200_000
FEEDBACK_TYPE_REQUIRED_MESSAGE = (
    "is needed to tell a table's verdicts from its inputs; for one without verdicts, "
    "leave it empty: `feedback_type=`"
)


class EntryError(Exception):
    """One field of an entry is invalid. `field` is empty if the whole entry is."""

    def __init__(self, field: str, message: str) -> None:
        self.field = field
        self.message = message


@dataclass(frozen=True, slots=True)
class Entry:
    """One row, line or array item of a file."""

    location: str
    """Such as `row 7` or `line 7`."""
    content: Record | EntryError
    """The record, not yet validated, or why it could not be parsed."""
    headings: dict[str, str] | None = None
    """In a table, each field's heading as the file spells it."""

    def locate_error(self, error: EntryError) -> FieldError:
        """Convert `error` to a `FieldError` that names this entry's location and column."""
        field = error.field
        if field and self.headings is not None:
            field = f"column `{self.headings.get(field, field)}`"
        path = f"{self.location}, {field}" if field else self.location
        return FieldError(field=path, message=error.message)


class _AnyInput(BaseModel, extra="allow"):
    pass


def validate_entries(
    entries: Iterable[Entry], feedback_type: FeedbackType | None, input: Input | None
) -> tuple[Input, list[Record]]:
    """Return the entries' input, inferred if `input` is `None`, and their records in evalr's form.

    Raises:
        InvalidRequest: There are no entries, or some are invalid. It locates the first few errors.
        TooLarge: There are more than `MAX_EXAMPLES`.
    """
    example_type = Example[input.model if input else _AnyInput, get_verdict_type(feedback_type)]
    records: list[Record] = []
    errors: list[FieldError] = []
    location_by_id: dict[str, str] = {}
    input_hash_counts = Counter[str]()
    for entry in entries:
        try:
            record = _validate_entry(entry, example_type, feedback_type, input_hash_counts)
            first_location = location_by_id.setdefault(record["id"], entry.location)
            if first_location != entry.location:
                message = f"repeats the id of {first_location}; each example needs its own"
                raise EntryError("id", message)
            records.append(record)
        except EntryError as error:
            errors.append(entry.locate_error(error))
        if len(errors) == MAX_FIELD_ERRORS:
            break
        if len(records) > MAX_EXAMPLES:
            raise TooLarge(f"A file has at most {MAX_EXAMPLES:,} examples. Import it in parts.")
    if errors:
        raise InvalidRequest.for_fields(errors)
    if not records:
        raise InvalidRequest.for_field("body", "has no examples")
    return input or _infer_input(records), records


def _validate_entry(
    entry: Entry,
    example_type: type[BaseModel],
    feedback_type: FeedbackType | None,
    input_hash_counts: Counter[str],
) -> Record:
    """Return an entry's record as `example_type` serializes it, or raise `EntryError`."""
    content = entry.content
    if isinstance(content, EntryError):
        raise content
    if content.get("verdict") is not None and feedback_type is None:
        raise EntryError("verdict", "has no type; add `feedback_type=` and its name to the request")
    if "id" not in content:
        content["id"] = _generate_id(content["input"], input_hash_counts)
    try:
        record = example_type.model_validate(content).model_dump(mode="json")
        validate_id_length(record["id"])
    except ValidationError as error:
        first_error = error.errors()[0]
        raise EntryError(format_field_path(first_error["loc"]), first_error["msg"]) from None
    except ValueError as error:
        raise EntryError("id", str(error)) from None
    unknown_fields = content["input"].keys() - record["input"].keys()
    if unknown_fields:
        raise EntryError(
            f"input.{min(unknown_fields)}", "is not a field of the input that the request names"
        )
    return record


def _generate_id(input_values: dict[str, Any], input_hash_counts: Counter[str]) -> str:
    """Derive an id from the input, so that it survives sorting, new rows and corrected verdicts."""
    input_hash = hashlib.sha256(to_json(sorted(input_values.items()))).hexdigest()[:16]
    input_hash_counts[input_hash] += 1
    occurrence = input_hash_counts[input_hash]
    return input_hash if occurrence == 1 else f"{input_hash}#{occurrence}"


def _infer_input(records: list[Record]) -> Input:
    """Return the built-in input that all records match, or else an input of all their fields.

    Each record's missing input fields are set to `None`, in place.
    """
    names = dict.fromkeys(name for record in records for name in record["input"])
    if not 0 < len(names) <= MAX_INPUT_FIELDS:
        raise InvalidRequest.for_field(
            "body", f"has {len(names)} input fields; it needs 1 to {MAX_INPUT_FIELDS}"
        )
    for name in names:
        if message := get_field_name_error(name):
            raise InvalidRequest.for_field(f"input.{name}", message)
    for record in records:
        record["input"] = {name: record["input"].get(name) for name in names}
    for input in BUILT_IN_INPUTS.values():
        if all(_is_serialized_instance(record["input"], input.model) for record in records):
            return input
    return Input.from_columns(names)


def _is_serialized_instance(values: dict[str, Any], model: type[BaseModel]) -> bool:
    """Return whether `values` is valid for `model`, and serializes again unchanged."""
    try:
        return model.model_validate(values).model_dump(mode="json") == values
    except ValidationError:
        return False
