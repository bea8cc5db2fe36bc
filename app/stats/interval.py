"""The result type of every interval estimate."""

from typing import NamedTuple


class Interval(NamedTuple):
    """The bounds of a confidence interval."""

    low: float
    high: float
