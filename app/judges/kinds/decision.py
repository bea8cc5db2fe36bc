"""The `decision` kind: evalr's `DecisionEvaluator`, on a configured decision model."""

from dataclasses import replace
from functools import partial
from typing import Any

from evalr.core import Confidence, UnsupportedField
from evalr.decision import Decision
from pydantic import BaseModel, TypeAdapter
from pydantic_ai.models.decision import DecisionHandOff

from app.base.errors import InvalidRequest, Problem
from app.config import ModelConfig
from app.db.pool import TRANSIENT_DATABASE_ERRORS
from app.integrations.errors import CallFailed, find_cause
from app.integrations.evalr_decision import SingleRequestEvaluator
from app.integrations.meter import get_current_meter
from app.integrations.models.agents import build_agent_model
from app.judges.definitions import DecisionJudgeRequest
from app.judges.judge import Judge
from app.judges.kinds.truncation import compute_input_token_limit, format_input_text

_CONFIDENCE_ADAPTER = TypeAdapter(dict[str, Confidence])


class DecisionModelEvaluator(SingleRequestEvaluator):
    """A decision evaluator with the service's metering, truncation and error codes."""

    def __init__(
        self,
        judge: Judge,
        definition: DecisionJudgeRequest,
        model: ModelConfig,
        input_type: type[BaseModel],
    ) -> None:
        input_token_limit = compute_input_token_limit(
            judge.pins.max_input_tokens or model.max_input_tokens, definition.instructions or ""
        )
        try:
            super().__init__(
                judge.feedback_type.model,
                version=judge.version,
                model=build_agent_model(model),
                instructions=definition.instructions,
                inputs=input_type,
                boolean_threshold=definition.boolean_threshold,
                min_confidence=definition.min_confidence,
                name=judge.name,
                formatter=partial(format_input_text, max_tokens=input_token_limit),
            )
        except UnsupportedField as error:
            message = str(error).partition(" (evalr")[0]
            raise InvalidRequest.for_field("feedback_type", message) from None
        if not self.view.decided:
            raise InvalidRequest.for_field(
                "feedback_type", "has no field that a decision model can fill"
            )

    async def decide(self, input: BaseModel) -> Decision[Any]:
        """Return the model's decision on `input`, with its metered cost, or raise `CallFailed`."""
        meter = get_current_meter()
        try:
            decision = await super().decide(input)
            _CONFIDENCE_ADAPTER.validate_python(decision.confidence)
            return replace(decision, cost=meter.cost)
        except (DecisionHandOff, *TRANSIENT_DATABASE_ERRORS):
            raise
        except Exception as error:  # The SDK and pydantic-ai each have their own exception types.
            raise find_cause(error, Problem) or CallFailed(
                "unreadable",
                f"The model's answer cannot be read ({type(error).__name__}).",
                raw=meter.last_response_text,
            ) from None
