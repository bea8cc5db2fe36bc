"""Divides time into the hours, days, weeks or months of a time zone, across offset changes."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from itertools import count
from zoneinfo import ZoneInfo

from app.base.errors import InvalidRequest
from app.base.times import convert_to_timestamp
from app.measures.schemas import Period

MAX_PERIODS = 10_000


def compute_period_boundaries(
    first: datetime, last: datetime, period: Period, zone: ZoneInfo
) -> list[datetime]:
    """Return the UTC boundaries of the consecutive periods that cover `first` to `last`."""
    boundaries: list[datetime] = []
    for start in _generate_period_starts(first.astimezone(zone), period, zone):
        boundary = start.astimezone(UTC)
        if boundaries and boundary <= boundaries[-1]:
            continue
        boundaries.append(boundary)
        if boundary > last:
            break
        if len(boundaries) > MAX_PERIODS:
            raise InvalidRequest.for_field(
                "interval",
                f"gives more than {MAX_PERIODS:,} periods; use a longer interval, or set `since`",
            )
    return boundaries


def _generate_period_starts(first: datetime, period: Period, zone: ZoneInfo) -> Iterator[datetime]:
    """Yield period starts in order and without end, from the period of `first`. Some repeat."""
    day = first.date()
    for index in count():
        match period:
            case "hour":  # In half-hour steps, since some offsets change by half an hour.
                timestamp = (first.astimezone(UTC) + timedelta(minutes=30 * index)).astimezone(zone)
                yield timestamp.replace(minute=0, second=0, microsecond=0)
            case "day":
                yield convert_to_timestamp(day + timedelta(days=index), zone)
            case "week":
                yield convert_to_timestamp(day + timedelta(days=7 * index - day.weekday()), zone)
            case "month":
                years, month_index = divmod(day.month - 1 + index, 12)
                yield convert_to_timestamp(date(day.year + years, month_index + 1, 1), zone)
