"""The `fallback` kind, or chain: evalr's `Fallback`, for any number of members."""

from collections.abc import Sequence
from typing import Any

from evalr.core import Evaluator, Fallback, Verdict, get_tracer, judging
from pydantic import BaseModel

from app.integrations.meter import get_current_meter
from app.judges.judge import Judge
from app.judges.kinds.metadata import get_current_metadata


class ChainEvaluator:
    """Calls its members in order, until one does not hand off. A member that fails ends the chain.

    Verdicts carry the chain's name and version, since rates per member would separate the easy
    cases from the hard ones.
    """

    def __init__(
        self, judge: Judge, members: Sequence[Evaluator[Any, Any]], min_confidence: float | None
    ) -> None:
        self.name, self.version = judge.name, judge.version
        self.verdict_type = judge.feedback_type.model
        self._tracer = get_tracer()
        self._head: Evaluator[Any, Any] = _ChainMember(members[-1])
        for member in reversed(members[:-1]):
            self._head = Fallback(_ChainMember(member), self._head, min_confidence=min_confidence)

    async def evaluate(self, input: BaseModel, /) -> Verdict[Any]:
        """Return the first member's verdict that is not a hand-off, with the cost of all calls."""
        with judging(
            self._tracer, evaluator=self.name, version=self.version, verdict_type=self.verdict_type
        ) as run:
            verdict = await self._head.evaluate(input)
            get_current_metadata().answered_by = f"{verdict.evaluator}@{verdict.version}"
            cost = get_current_meter().cost
            return run.verdict(verdict.value, confidence=verdict.confidence, cost=cost)


class _ChainMember:
    """Resets the metadata first, so that an earlier member's truncation is not reported."""

    def __init__(self, evaluator: Evaluator[Any, Any]) -> None:
        self.name, self.version = evaluator.name, evaluator.version
        self.verdict_type = evaluator.verdict_type
        self._evaluator = evaluator

    async def evaluate(self, input: BaseModel, /) -> Verdict[Any]:
        """Reset the current evaluation's metadata, and return the wrapped evaluator's verdict."""
        metadata = get_current_metadata()
        metadata.is_truncated, metadata.answered_by = False, None
        return await self._evaluator.evaluate(input)
