"""JSON and text that Postgres can store: no NUL, no lone surrogate and no NaN."""

import json
import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from pydantic_core import from_json

from app.base.errors import MAX_FIELD_ERRORS, FieldError, InvalidRequest, format_field_path

MAX_NESTING_DEPTH = 200
"""The limit of Pydantic's parser."""

_UNSTORABLE_CHARACTER = re.compile("[\x00\ud800-\udfff]")
_SUSPICIOUS_PATTERNS = [
    re.compile(pattern) for pattern in (rb"\\u0000", rb"e\+?\d{3,}\s*[,\]}]", rb"E\+?\d{3}")
]
"""Match a possible NUL or overflowing number. A fixed first byte makes each search fast."""

type _Path = tuple[str | int, ...]


def sanitize_text(text: str) -> str:
    """Replace NUL characters and lone surrogates, which Postgres rejects, with U+FFFD."""
    return _UNSTORABLE_CHARACTER.sub("\ufffd", text)


def parse_json(raw: bytes, *parent_path: str | int) -> Any:
    """Parse a caller's JSON into values that Postgres can store.

    Raises:
        InvalidRequest: It is malformed or unstorable. The field's path starts with `parent_path`.
    """
    try:
        value = from_json(raw.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise _explain_parse_error(raw, error, parent_path) from None
    is_suspicious = any(pattern.search(raw) for pattern in _SUSPICIOUS_PATTERNS)
    if is_suspicious and (errors := _list_unstorable_values(value, parent_path)):
        raise InvalidRequest.for_fields(errors)
    return value


def exceeds_value_count(raw: bytes, limit: int) -> bool:
    """Return whether JSON may have over `limit` keys and values, by counting its delimiters."""
    return len(raw) > limit and sum(map(raw.count, b",:[{")) > limit


def _explain_parse_error(raw: bytes, error: ValueError, path: _Path) -> InvalidRequest:
    """Convert a JSON parser's `error` to an `InvalidRequest` that names the cause in `raw`."""
    field = format_field_path(path)
    if "recursion limit" in str(error):
        message = f"is nested more than {MAX_NESTING_DEPTH} levels deep"
        return InvalidRequest.for_field(field, message)
    try:
        # The standard parser accepts surrogates and NaN, so it can locate the field.
        errors = _list_unstorable_values(json.loads(raw), path)
    except ValueError, RecursionError:
        errors = []
    if errors:
        return InvalidRequest.for_fields(errors)
    return InvalidRequest.for_field(field, f"is not valid JSON in UTF-8: {error}")


def _list_unstorable_values(value: object, path: _Path) -> list[FieldError]:
    """Return the first `MAX_FIELD_ERRORS` errors that `_find_unstorable_values` yields."""
    return list(islice(_find_unstorable_values(value, path), MAX_FIELD_ERRORS))


def _find_unstorable_values(value: object, path: _Path) -> Iterator[FieldError]:
    """Yield an error for each key or value with a NUL, a lone surrogate, NaN or infinity."""
    match value:
        case str() if character := _UNSTORABLE_CHARACTER.search(value):
            cause = "a NUL character" if character[0] == "\x00" else "half of a surrogate pair"
            message = f"has {cause}, which cannot be stored; remove or replace it"
            yield FieldError(field=sanitize_text(format_field_path(path)), message=message)
        case float() if not math.isfinite(value):
            message = "must be a finite number"
            yield FieldError(field=sanitize_text(format_field_path(path)), message=message)
        case list():
            for index, item in enumerate(value):
                yield from _find_unstorable_values(item, (*path, index))
        case dict():
            for key, item in value.items():
                yield from _find_unstorable_values(key, (*path, key))
                yield from _find_unstorable_values(item, (*path, key))
