"""Estimates a judge's cost before it is called."""

from evalr.core import estimate_tokens
from genai_prices import Usage
from pydantic import BaseModel

from app.base.errors import InvalidRequest
from app.config import Config
from app.integrations.models.prices import compute_cost, require_price
from app.judges.evaluators import get_pinned_model
from app.judges.judge import Judge

TYPICAL_PROMPT_TOKENS = 300
"""The prompt's text, apart from the instructions and the input."""

TYPICAL_OUTPUT_TOKENS = 150
"""A verdict with a short reason."""


def require_known_cost(config: Config, judge: Judge, *, field: str = "budget.max_cost") -> None:
    """Raise `InvalidRequest` for `field` unless every call that the judge makes has a price."""
    for leaf in judge.leaves:
        if leaf.kind == "remote":
            raise InvalidRequest.for_field(
                field,
                f"cannot be enforced, since the cost of the remote judge `{leaf.name}` is unknown "
                "before a call. Limit the number of evaluations instead",
            )
        if leaf.pins.model:
            require_price(get_pinned_model(config, leaf), field=field)


def estimate_cost(config: Config, judge: Judge, input: BaseModel) -> float | None:
    """Estimate the cost in USD of evaluating `input`, or return `None` if a price is unknown.

    For a chain, it assumes that every member is called.
    """
    total_cost = 0.0
    for leaf in judge.leaves:
        if leaf.kind == "remote":
            return None
        if leaf.pins.max_input_tokens:
            instructions = getattr(leaf.definition, "instructions", None) or ""
            tokens = TYPICAL_PROMPT_TOKENS + estimate_tokens(instructions + input.model_dump_json())
            usage = Usage(
                input_tokens=min(tokens, leaf.pins.max_input_tokens),
                output_tokens=TYPICAL_OUTPUT_TOKENS,
            )
            cost = compute_cost(get_pinned_model(config, leaf), usage)
            if cost is None:
                return None
            total_cost += float(cost)
    return total_cost
