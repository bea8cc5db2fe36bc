"""Calls evalr's `evaluator_stats` without building a `Verdict` for every evaluation."""

from collections.abc import Iterable
from typing import Any, NamedTuple, cast

from evalr.core import EvaluatorStats, evaluator_stats


class VerdictUsage(NamedTuple):
    """The attributes of a `Verdict` that `evaluator_stats` reads."""

    evaluator: str
    version: str
    latency: float
    cost: float | None


def compute_evaluator_stats(usages: Iterable[VerdictUsage]) -> list[EvaluatorStats]:
    """Return evalr's latency and cost statistics for each evaluator version in `usages`."""
    return evaluator_stats(cast(Any, usages))
