"""Builds a measurement's report from its stored items."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from heapq import nsmallest
from typing import Any

from evalr.core import verdict_fields
from pydantic import BaseModel

from app.integrations.evalr_stats import VerdictUsage, compute_evaluator_stats
from app.judges.agreement.reports import (
    LabelledVerdict,
    build_agreement_report,
    build_mean_interval,
)
from app.judges.judge import Judge
from app.judges.measurements.queries import StoredItem, fetch_item_batch
from app.judges.measurements.schemas import Disagreement, MeasurementReport, OutcomeCounts
from app.judges.schemas import EvaluationError
from app.service import Service

BATCH_SIZE = 1000
MAX_DISAGREEMENTS = 20
MAX_ERRORS = 1000
MAX_QUOTED_CHARACTERS = 300


async def build_measurement_report(
    service: Service,
    measurement_id: str,
    judge: Judge,
    clusters: Mapping[str, str],
    unlabelled_count: int,
) -> MeasurementReport:
    """Read a measurement's items in batches, and compute their report in a thread.

    `clusters` maps each example's id to its conversation, which the intervals resample as a whole.
    """
    builder, last_id = _ReportBuilder(judge, clusters), ""
    while True:
        async with service.db.connection() as conn:
            items = await fetch_item_batch(conn, measurement_id, after_id=last_id, limit=BATCH_SIZE)
        if not items:
            return await asyncio.to_thread(builder.build_report, unlabelled_count)
        await asyncio.to_thread(builder.add_items, items)
        last_id = items[-1].example_id


class _ReportBuilder:
    """Retains only a few values per item, so that a large measurement fits in memory."""

    def __init__(self, judge: Judge, clusters: Mapping[str, str]) -> None:
        self._judge, self._clusters = judge, clusters
        self._verdict_type = judge.feedback_type.model
        self._compared_names = [
            field.name for field in verdict_fields(self._verdict_type) if field.compared
        ]
        self._interned_values: dict[tuple[Any, ...], BaseModel] = {}
        self._pairs: dict[str, LabelledVerdict] = {}
        self._errors: dict[str, str] = {}
        self._usages: list[VerdictUsage] = []
        self._status_counts = Counter[str]()
        self._member_counts = Counter[str]()
        self._truncated_count = 0
        self._costs: list[Any] = []

    def add_items(self, items: Sequence[StoredItem]) -> None:
        """Add each item's status and cost, and its verdict or error, to the report's totals."""
        for example_id, expected, evaluation in items:
            self._status_counts[evaluation["status"]] += 1
            self._costs.append(evaluation["cost"])
            self._truncated_count += evaluation["truncated"]
            if evaluation["error"] is None:
                self._add_verdict(example_id, expected, evaluation)
            elif len(self._errors) < MAX_ERRORS:
                self._errors[example_id] = _format_error(EvaluationError(**evaluation["error"]))

    def build_report(self, unlabelled_count: int) -> MeasurementReport:
        """Compute the agreement, usage and largest disagreements of the items added so far."""
        # Latency and cost are independent between calls, so each is a cluster of its own.
        latencies = [(usage.latency, index) for index, usage in enumerate(self._usages)]
        verdict_costs = [(usage.cost, index) for index, usage in enumerate(self._usages)]
        return MeasurementReport(
            **dict(build_agreement_report(self._verdict_type, list(self._pairs.values()))),
            counts=OutcomeCounts(**self._status_counts),
            unlabelled=unlabelled_count,
            truncated=self._truncated_count,
            answered_by=self._member_counts,
            stats=compute_evaluator_stats(self._usages),
            mean_latency_interval=build_mean_interval(latencies),
            mean_cost_interval=build_mean_interval(verdict_costs),
            cost=None if None in self._costs else sum(self._costs),
            disagreements=_find_largest_disagreements(self._pairs),
            errors=self._errors,
        )

    def _add_verdict(
        self, example_id: str, expected: dict[str, Any], evaluation: dict[str, Any]
    ) -> None:
        """Record an example's verdict with its `expected` label, its latency and its cost."""
        self._pairs[example_id] = LabelledVerdict(
            label=self._intern_value(expected),
            verdict=self._intern_value(evaluation["value"]),
            confidence=evaluation["confidence"],
            cluster=self._clusters.get(example_id, example_id),
        )
        if member := evaluation["answered_by"]:
            self._member_counts[member] += 1
        judge = self._judge
        self._usages.append(
            VerdictUsage(judge.name, judge.version, evaluation["latency"], evaluation["cost"])
        )

    def _intern_value(self, fields: dict[str, Any]) -> BaseModel:
        """Return one shared instance for all values that differ only in their uncompared text."""
        key = tuple(map(fields.get, self._compared_names))
        if key not in self._interned_values:
            self._interned_values[key] = self._verdict_type.model_validate(fields)
        return self._interned_values[key]


def _format_error(error: EvaluationError) -> str:
    """Return `code: detail`, followed by the start of the judge's raw response, if any."""
    quotation = f" It said: {error.raw[:MAX_QUOTED_CHARACTERS]}" if error.raw else ""
    return f"{error.code}: {error.detail}{quotation}"


def _find_largest_disagreements(pairs: dict[str, LabelledVerdict]) -> list[Disagreement]:
    """Return the examples with the lowest scores, breaking ties by the highest confidence."""
    sort_keys = (
        (score, -min(pair.confidence.values(), default=0), example_id)
        for example_id, pair in pairs.items()
        if (score := pair.score) is not None and score < 1
    )
    disagreements = []
    for score, _, example_id in nsmallest(MAX_DISAGREEMENTS, sort_keys):
        pair = pairs[example_id]
        compared_names = set(pair.field_scores)
        disagreements.append(
            Disagreement(
                example_id=example_id,
                agreement=score,
                people=pair.label.model_dump(mode="json", include=compared_names),
                judge=pair.verdict.model_dump(mode="json", include=compared_names),
            )
        )
    return disagreements
