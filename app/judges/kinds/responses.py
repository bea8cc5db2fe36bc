"""The schema and the strict parser of a judge's response. Nothing is repaired or guessed."""

import json
import re
from collections.abc import Mapping
from enum import Enum
from typing import Any

from evalr.core import FieldKind, VerdictField, verdict_fields
from pydantic import BaseModel, ValidationError

from app.base.errors import FieldError, convert_validation_errors, summarize_field_errors
from app.base.text import sanitize_text
from app.integrations.errors import CallFailed

MAX_MAGNITUDE = 1e100
MAX_ENUMERATED_VALUES = 101
"""The longest scale that a schema lists as an `enum`, since not every provider accepts bounds."""

_THINK_BLOCK = re.compile(r"\s*<think>.*</think>(?=\s*[{`])", re.DOTALL)
_CODE_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def build_response_schema(verdict_type: type[BaseModel], *, has_reasoning: bool) -> dict[str, Any]:
    """Build a response's JSON Schema, in the subset that every provider's strict mode accepts."""
    properties: dict[str, Any] = {"reasoning": {"type": "string"}} if has_reasoning else {}
    for field in verdict_fields(verdict_type):
        schema = _build_field_schema(field)
        properties[field.name] = {"anyOf": [schema, {"type": "null"}]} if field.optional else schema
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def parse_model_response(
    text: str, verdict_type: type[BaseModel], *, has_reasoning: bool
) -> dict[str, Any]:
    """Parse a language model's response into the verdict's fields, and `reasoning` if it has one.

    A missing field never takes its default, which would become a score that the model never gave.

    Raises:
        CallFailed: `text` is not one JSON object, or is not a valid verdict.
    """
    response, fields = _parse_json_object(text), verdict_fields(verdict_type)
    missing_fields = [field for field in fields if field.name not in response]
    for field in missing_fields:
        if len(missing_fields) == len(fields) or (field.compared and not field.optional):
            raise CallFailed("invalid_verdict", f"The answer lacks `{field.name}`.", raw=text)
    null_values = {field.name: None for field in missing_fields if field.optional}
    verdict = validate_verdict(verdict_type, response | null_values, text)
    reasoning = {"reasoning": str(response.get("reasoning", ""))} if has_reasoning else {}
    return reasoning | dict(verdict)


def validate_verdict[V: BaseModel](verdict_type: type[V], values: Mapping[str, Any], raw: str) -> V:
    """Return `values` as a `verdict_type`, ignoring unknown keys.

    Raises:
        CallFailed: A value is invalid. The error carries `raw`, the judge's original response.
    """
    field_values: dict[str, Any] = {}
    errors: list[FieldError] = []
    for field in verdict_fields(verdict_type):
        if field.name in values:
            value = field_values[field.name] = _coerce_choice(field, values[field.name])
            if isinstance(value, bool) and not any(value is choice for choice in field.choices):
                errors.append(FieldError(field=field.name, message="cannot be true or false"))
    try:
        verdict = verdict_type.model_validate(field_values)
    except ValidationError as error:
        errors += convert_validation_errors(error.errors())
    else:
        errors += [
            FieldError(field=name, message="is too large to average")
            for name, value in verdict
            if isinstance(value, int | float) and abs(value) > MAX_MAGNITUDE
        ]
        if not errors:
            return verdict
    detail = f"The answer is not a valid {verdict_type.__name__}: {summarize_field_errors(errors)}."
    raise CallFailed("invalid_verdict", detail, raw=raw)


def _parse_json_object(text: str) -> dict[str, Any]:
    """Parse the whole of `text` as one JSON object, since one amid other text may be a quotation.

    A leading `<think>` block and an enclosing code fence are allowed.
    """
    think_block = _THINK_BLOCK.match(text)
    content = text[think_block.end() if think_block else 0 :].strip()
    if code_fence := _CODE_FENCE.fullmatch(content):
        content = code_fence[1]
    try:
        value = json.loads(content, object_pairs_hook=_reject_duplicate_keys, strict=False)
    except ValueError, RecursionError:
        value = None
    if not isinstance(value, dict):
        raise CallFailed("unreadable", "The model's answer is not one JSON object.", raw=text)
    return value


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object's `pairs` as a dict, or raise `ValueError` if a key is repeated."""
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("a key is repeated")
    return members


def _coerce_choice(field: VerdictField, value: Any) -> Any:
    """Convert the string form of a choice, such as a table cell's `"3"`, to that choice."""
    if not isinstance(value, str):
        return value
    choices = _get_choice_values(field)
    if value in choices:
        return value
    return next((choice for choice in choices if str(choice) == value), sanitize_text(value))


def _get_choice_values(field: VerdictField) -> list[Any]:
    """Return the field's choices, with each enum member replaced by its value."""
    return [choice.value if isinstance(choice, Enum) else choice for choice in field.choices]


def _build_field_schema(field: VerdictField) -> dict[str, Any]:
    """Return the JSON Schema of a verdict field's non-null values."""
    match field.kind:
        case FieldKind.BINARY:
            return {"type": "boolean"}
        case FieldKind.CATEGORICAL:
            choices = _get_choice_values(field)
            choice_types = set(map(type, choices))
            if choice_types == {str}:
                return {"type": "string", "enum": choices}
            if choice_types == {int}:
                return {"type": "integer", "enum": choices}
            return {"enum": choices}
        case FieldKind.ORDINAL:
            lower, upper = int(field.lower or 0), int(field.upper or 0)
            if upper - lower < MAX_ENUMERATED_VALUES:
                return {"type": "integer", "enum": list(range(lower, upper + 1))}
            return {"type": "integer"}
        case FieldKind.NUMERIC:
            return {"type": "number"}
        case FieldKind.TEXT:
            return {"type": "string"}
