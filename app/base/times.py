"""Parses timestamps and durations in the forms that people type."""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator, TypeAdapter, WithJsonSchema

MAX_DURATION = timedelta(days=36_500)
MIN_TIMESTAMP, MAX_TIMESTAMP = datetime(1900, 1, 1, tzinfo=UTC), datetime(3000, 1, 1, tzinfo=UTC)

_SECONDS_PER_UNIT = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86_400),
    **dict.fromkeys(["w", "week", "weeks"], 604_800),
}
_AMOUNT_PATTERN = re.compile(r"(\d{1,12}(?:\.\d+)?)(?![\d.]) *([a-z]*) *")
_ISO_DURATION = TypeAdapter(timedelta)


def parse_duration(value: object) -> timedelta:
    """Parse `PT1H`, `90m`, `1h30m`, `7d` or a number of seconds, or raise `ValueError`."""
    try:
        duration = (
            value
            if isinstance(value, timedelta)
            else _parse_duration_text(str(value).strip().lower())
        )
    except ValueError, KeyError, OverflowError:
        raise ValueError("must be a duration, such as 90m, 7d, 3600 or PT1H") from None
    if not timedelta() <= duration <= MAX_DURATION:
        raise ValueError("must be between 0 and 100 years")
    return duration


def _parse_duration_text(text: str) -> timedelta:
    """Parse a lowercase ISO 8601 duration, amounts with units such as `1h30m`, or seconds."""
    if text.startswith("p"):
        return _ISO_DURATION.validate_python(text.upper())
    amounts = _AMOUNT_PATTERN.findall(text)
    has_missing_unit = len(amounts) > 1 and not all(unit for _, unit in amounts)
    if not amounts or has_missing_unit or _AMOUNT_PATTERN.sub("", text):
        raise ValueError(text)
    return timedelta(
        seconds=sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in amounts)
    )


def parse_date_or_timestamp(value: object) -> date | datetime:
    """Parse an RFC 3339 timestamp or a date. Unlike Pydantic, it rejects a bare number."""
    text = value.isoformat() if isinstance(value, date) else str(value).strip().upper()
    # In a query string, an unescaped plus sign arrives as a space.
    text = re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$", r"\1+\2", text)
    try:
        if not re.match(r"\d{4}-\d\d-\d\d", text):
            raise ValueError(text)
        parsed = date.fromisoformat(text) if len(text) == 10 else datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            "must be a time such as 2026-11-30T21:00:00Z, or a date such as 2026-11-30"
        ) from None
    if isinstance(parsed, datetime) and parsed.tzinfo is None:
        raise ValueError("needs its time zone: end it with Z or an offset such as +01:00")
    if not MIN_TIMESTAMP <= convert_to_timestamp(parsed) < MAX_TIMESTAMP:
        raise ValueError("must be between the years 1900 and 2999")
    return parsed


def convert_to_timestamp(value: date | datetime, zone: tzinfo = UTC) -> datetime:
    """Return a timestamp unchanged, or the start of a date in `zone`."""
    return value if isinstance(value, datetime) else datetime.combine(value, time(), zone)


_TIME_SCHEMA = WithJsonSchema({"type": "string", "examples": ["2026-11-30T21:00:00Z"]})

Duration = Annotated[
    timedelta,
    PlainValidator(parse_duration),
    PlainSerializer(lambda value: _ISO_DURATION.dump_python(value, mode="json"), when_used="json"),
    WithJsonSchema({"type": ["string", "number"], "examples": ["90m"]}, mode="validation"),
    WithJsonSchema({"type": "string", "examples": ["PT1H30M"]}, mode="serialization"),
]
Timestamp = Annotated[
    datetime,
    PlainValidator(lambda value: convert_to_timestamp(parse_date_or_timestamp(value))),
    _TIME_SCHEMA,
]
"""A timestamp in a request. A date means its start in UTC."""

DateOrTimestamp = Annotated[date | datetime, PlainValidator(parse_date_or_timestamp), _TIME_SCHEMA]
"""A timestamp or a date, for a request that gives its own time zone."""
