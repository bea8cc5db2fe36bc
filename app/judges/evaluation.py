"""Evaluates one input with a judge. A failure of the model or the application is a result too."""

import logging
import time
from typing import Any

from evalr.core import Evaluator, HandOff, current_trace_id
from pydantic import BaseModel

from app.base.errors import InvalidRequest
from app.budgets.queries import Budget, charge_evaluations, refund_evaluations
from app.db.pool import TRANSIENT_DATABASE_ERRORS
from app.integrations.errors import CallFailed, OverBudget
from app.integrations.meter import DEFAULT_RETRY_TIMEOUT_SECONDS, Meter, open_meter
from app.judges.evaluators import get_evaluator
from app.judges.judge import Judge
from app.judges.kinds.metadata import collect_metadata
from app.judges.schemas import Evaluation, EvaluationError, EvaluationStatus
from app.service import Service

logger = logging.getLogger(__name__)


async def evaluate_input(
    service: Service,
    judge: Judge,
    input: BaseModel,
    *,
    budget: Budget | None = None,
    is_charged: bool = False,
    retry_timeout: float = DEFAULT_RETRY_TIMEOUT_SECONDS,
) -> Evaluation:
    """Evaluate `input` with `judge`, in the current trace. Only a database outage raises.

    It charges one evaluation to `budget`, unless `is_charged` says that the caller already has.
    The charge is refunded if `max_cost` does not allow even the first request. Rate limits and
    retries may delay a call by up to `retry_timeout` seconds.
    """
    try:
        evaluator = await get_evaluator(service, judge, type(input))
    except InvalidRequest as error:
        code = "version_changed" if error.code == "model_changed" else "not_configured"
        return _build_error_evaluation("failed", CallFailed(code, error.detail))
    if budget and not is_charged:
        async with service.db.connection() as conn:
            if not await charge_evaluations(conn, budget):
                return _build_error_evaluation("over_budget", OverBudget("max_evaluations"))
    with open_meter(service, budget, retry_timeout=retry_timeout) as meter:
        evaluation = await _evaluate_with_usage(evaluator, input, meter)
    if budget and evaluation.status == "over_budget" and not meter.request_count:
        async with service.db.connection() as conn:
            await refund_evaluations(conn, budget)
    return evaluation


async def _evaluate_with_usage(
    evaluator: Evaluator[Any, Any], input: BaseModel, meter: Meter
) -> Evaluation:
    """Run the evaluator, and add its latency, cost, token counts and metadata to the result."""
    start_time = time.monotonic()
    with collect_metadata() as metadata:
        evaluation = await _run_evaluator(evaluator, input)
    evaluation.latency = max(0, time.monotonic() - start_time - meter.wait_seconds)
    evaluation.truncated = metadata.is_truncated
    evaluation.answered_by = metadata.answered_by
    evaluation.cost = meter.cost
    evaluation.input_tokens, evaluation.output_tokens = meter.input_tokens, meter.output_tokens
    return evaluation


async def _run_evaluator(evaluator: Evaluator[Any, Any], input: BaseModel) -> Evaluation:
    """Return the evaluator's verdict or error as an `Evaluation`. Only a database outage raises."""
    try:
        verdict = await evaluator.evaluate(input)
    except HandOff as hand_off:
        return _build_error_evaluation("handed_off", CallFailed("handed_off", str(hand_off)))
    except OverBudget as error:
        return _build_error_evaluation("over_budget", error)
    except CallFailed as error:
        return _build_error_evaluation("failed", error)
    except TRANSIENT_DATABASE_ERRORS:
        raise
    except Exception:
        logger.exception("A judge failed", extra={"judge": evaluator.name})
        error = CallFailed("internal", "The judge failed. The service's log says why.")
        return _build_error_evaluation("failed", error)
    return Evaluation(
        status="judged",
        value=verdict.value.model_dump(mode="json"),
        confidence=verdict.confidence,
        trace_id=verdict.trace_id,
    )


def _build_error_evaluation(status: EvaluationStatus, failure: CallFailed) -> Evaluation:
    """Build an `Evaluation` that has `status`, no verdict, and `failure` as its error."""
    error = EvaluationError(code=failure.code, detail=failure.detail, raw=failure.raw)
    return Evaluation(status=status, error=error, trace_id=current_trace_id())
