"""Validates a batch of envelopes, and converts it to rows.

An error in an envelope's own fields rejects the batch. An error in its event does not: the event
may come from a newer artifactr, and rejecting it would block the workspace permanently.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from artifactr import core
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from app.base.errors import (
    MAX_FIELD_ERRORS,
    FieldError,
    InvalidRequest,
    TooLarge,
    convert_validation_errors,
    summarize_field_errors,
)
from app.base.identifiers import MAX_BIGINT, MAX_ID_BYTES
from app.base.text import exceeds_value_count, parse_json
from app.base.times import MAX_TIMESTAMP, MIN_TIMESTAMP
from app.log.envelopes import (
    UNREADABLE_TYPE,
    EnvelopeRow,
    SentEnvelope,
    build_envelope_row,
    parse_stored_envelope,
)

MAX_BATCH_ENVELOPES = 200_000
MAX_ENVELOPE_VALUES = 1_000_000
"""Bounds memory: Pydantic creates an error of about 500 bytes for each invalid value."""

MAX_ENVELOPE_ERRORS = 1000
"""Beyond this, validation errors are not listed, since listing millions would exhaust memory."""

_BOM_AND_WHITESPACE = b"\xef\xbb\xbf \t\r\n"


@dataclass
class Batch:
    """Validated rows in ascending order of `seq`, with warnings about uninterpreted events."""

    rows: list[EnvelopeRow] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def parse_batch(body: bytes, workspace_id: str) -> Batch:
    """Parse a JSON array or JSON Lines of envelopes, and validate it with `validate_batch`."""
    if body[:1000].lstrip(_BOM_AND_WHITESPACE).startswith(b"["):
        return validate_batch(parse_json(body, "envelopes"), workspace_id)
    lines = [line for line in body.split(b"\n", 2 * MAX_BATCH_ENVELOPES) if line.strip()]
    _check_envelope_count(len(lines))
    payloads = [parse_json(line, "envelopes", index) for index, line in enumerate(lines)]
    return validate_batch(payloads, workspace_id)


def validate_batch(payloads: Sequence[Any], workspace_id: str) -> Batch:
    """Validate the JSON values in `payloads` as envelopes of `workspace_id`, in order of `seq`.

    Raises:
        InvalidRequest: An envelope is invalid. The error names the first invalid fields.
        TooLarge: The batch or one envelope exceeds a limit.
    """
    _check_envelope_count(len(payloads))
    batch = Batch()
    errors: list[FieldError] = []
    for index, payload in enumerate(payloads):
        body = to_json(payload)
        if exceeds_value_count(body, MAX_ENVELOPE_VALUES):
            raise TooLarge(f"envelopes[{index}] has over {MAX_ENVELOPE_VALUES:,} keys and values.")
        previous_seq = batch.rows[-1].seq if batch.rows else 0
        try:
            envelope, event_errors = _parse_envelope(payload, index)
            row = build_envelope_row(envelope, body, is_readable=not event_errors)
            _validate_envelope_fields(envelope, row, index, workspace_id, previous_seq)
        except InvalidRequest as error:
            errors += error.errors
            if len(errors) >= MAX_FIELD_ERRORS:
                break
            continue
        batch.rows.append(row)
        is_interpreted = not event_errors and type(envelope.event) is not core.UnknownEvent
        if not is_interpreted and len(batch.warnings) < MAX_FIELD_ERRORS:
            cause = summarize_field_errors(event_errors) or f"the type `{row.type}` is unknown"
            batch.warnings.append(f"seq {row.seq} was stored but not interpreted: {cause}")
    if errors:
        raise InvalidRequest.for_fields(errors)
    return batch


def _parse_envelope(payload: Any, index: int) -> tuple[SentEnvelope, list[FieldError]]:
    """Return the envelope and its event's errors. Raise `InvalidRequest` for any other error."""
    try:
        envelope = SentEnvelope.model_validate(payload)
    except ValidationError as error:
        if error.error_count() > MAX_ENVELOPE_ERRORS:
            message = f"has over {MAX_ENVELOPE_ERRORS:,} validation errors"
            raise InvalidRequest.for_field(f"envelopes[{index}]", message) from None
        details = error.errors(include_input=False)
        envelope_details = [detail for detail in details if not _is_event_field(detail["loc"])]
        if envelope_details:
            errors = convert_validation_errors(envelope_details, "envelopes", index)
            raise InvalidRequest.for_fields(errors) from None
        # Each location starts with "event" and the event's type.
        event_details = [{**detail, "loc": detail["loc"][2:]} for detail in details]
        event_errors = convert_validation_errors(event_details, "event")
    else:
        field_name = _find_oversized_field(envelope.event)
        if field_name is None:
            return envelope, []
        event_errors = [FieldError(field=f"event.{field_name}", message="is too large")]
    return parse_stored_envelope(payload, UNREADABLE_TYPE), event_errors


def _is_event_field(location: tuple[int | str, ...]) -> bool:
    """Return whether an error's `location` is inside an event that is an object with a `type`."""
    return location[:1] == ("event",) and len(location) > 1 and location[1] != "unknown"


def _find_oversized_field(event: BaseModel) -> str | None:
    """Return the name of a version, id or type in `event` that is too large for its column."""
    for name, value in vars(event).items():
        if name == "version" and value is not None and abs(value) > MAX_BIGINT:
            return name
        if name.endswith(("_id", "type")) and _is_id_too_long(value):
            return name
    return None


def _validate_envelope_fields(
    envelope: SentEnvelope, row: EnvelopeRow, index: int, workspace_id: str, previous_seq: int
) -> None:
    """Raise `InvalidRequest` if the workspace, `seq`, `ts` or an id cannot be stored."""

    def build_error(field_name: str, message: str) -> InvalidRequest:
        return InvalidRequest.for_field(f"envelopes[{index}].{field_name}", message)

    if envelope.workspace_id != workspace_id:
        raise build_error(
            "workspace_id",
            f"is `{envelope.workspace_id[:100]}`, but the batch was sent to `{workspace_id}`",
        )
    if not previous_seq < row.seq < MAX_BIGINT:
        raise build_error(
            "seq", f"is {row.seq} after {previous_seq}; send each envelope once, in order"
        )
    if not MIN_TIMESTAMP <= row.ts < MAX_TIMESTAMP:
        raise build_error("ts", "must be between the years 1900 and 2999")
    for field_name in ("id", "thread_id", "run_id"):
        if _is_id_too_long(getattr(row, field_name)):
            raise build_error(field_name, f"is longer than {MAX_ID_BYTES} bytes")


def _is_id_too_long(value: str | None) -> bool:
    """Return whether `value` exceeds `MAX_ID_BYTES` in UTF-8."""
    return value is not None and len(value.encode()) > MAX_ID_BYTES


def _check_envelope_count(envelope_count: int) -> None:
    """Raise `TooLarge` if `envelope_count` exceeds `MAX_BATCH_ENVELOPES`."""
    if envelope_count > MAX_BATCH_ENVELOPES:
        raise TooLarge(f"A batch has at most {MAX_BATCH_ENVELOPES:,} envelopes. Send it in parts.")
