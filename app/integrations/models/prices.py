"""The cost of model requests, from the operator's prices or else from genai-prices."""

from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache

from genai_prices import Usage, calc_price
from genai_prices.types import ModelInfo

from app.base.errors import InvalidRequest
from app.config import ModelConfig

PROMPT_OVERHEAD_TOKENS = 1000
"""An allowance for what a provider adds to a prompt, such as instructions for tools and schemas."""


def compute_cost(model: ModelConfig, usage: Usage) -> Decimal | None:
    """Return the cost of `usage` in USD, or `None` if `model` has no known price."""
    if model.input_price is not None:
        return (
            Decimal(str(model.input_price)) * Decimal(usage.input_tokens)
            + Decimal(str(model.output_price)) * Decimal(usage.output_tokens)
        ) / 1_000_000
    model_info = _find_model_info(model.provider, model.model_name)
    if model_info is None:
        return None
    return model_info.get_prices(datetime.now(UTC)).calc_price(usage)["total_price"]


def compute_max_cost(model: ModelConfig, request_bytes: int) -> Decimal | None:
    """Return an upper bound on a request's cost in USD, or `None` if `model` has no known price.

    No token is shorter than a byte, so `request_bytes` bounds the number of input tokens.
    """
    input_tokens = request_bytes + PROMPT_OVERHEAD_TOKENS
    output_tokens = model.max_output_tokens
    cost = compute_cost(model, Usage(input_tokens=input_tokens, output_tokens=output_tokens))
    if not cost:
        return cost
    # Some providers charge extra for the prompts that they choose to cache.
    cached_usage = Usage(
        input_tokens=input_tokens, cache_write_tokens=input_tokens, output_tokens=output_tokens
    )
    return max(cost, compute_cost(model, cached_usage) or cost)


def require_price(model: ModelConfig, *, field: str = "budget.max_cost") -> None:
    """Raise `InvalidRequest` for the cost limit `field` if `model` has no known price."""
    if compute_max_cost(model, 0) is None:
        raise InvalidRequest.for_field(
            field,
            f"cannot be enforced, since the price of the model `{model.name}` is unknown. Limit "
            "the number of calls instead, or have the operator set its input_price and "
            "output_price",
        )


def parse_usage(response_body: object) -> Usage | None:
    """Return the token counts in a provider's JSON response, or `None` if it has no valid ones."""
    match response_body:
        case {
            "usage": {
                "prompt_tokens": int(input_tokens),
                "completion_tokens": int(output_tokens),
            } as usage
        }:
            details = usage.get("prompt_tokens_details")
            cache_read_tokens = _get_token_count(details, "cached_tokens")
            cache_write_tokens = _get_token_count(details, "cache_write_tokens")
            # Some OpenAI-compatible servers count reasoning tokens only in the total.
            total_tokens = _get_token_count(usage, "total_tokens")
            output_tokens = max(output_tokens, total_tokens - input_tokens)
        case {
            "usage": {
                "input_tokens": int(input_tokens),
                "output_tokens": int(output_tokens),
            } as usage
        }:
            cache_read_tokens = _get_token_count(usage, "cache_read_input_tokens")
            cache_write_tokens = _get_token_count(usage, "cache_creation_input_tokens")
            input_tokens += cache_read_tokens + cache_write_tokens
        case _:
            return None
    uncached_tokens = input_tokens - cache_read_tokens - cache_write_tokens
    if min(uncached_tokens, output_tokens, cache_read_tokens, cache_write_tokens) < 0:
        return None
    if not 0 < input_tokens + output_tokens < 2**31:
        return None
    return Usage(
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cache_read_tokens=cache_read_tokens,
        cache_write_tokens=cache_write_tokens,
    )


def _get_token_count(counts: object, key: str) -> int:
    """Return `counts[key]`, or 0 unless `counts` is a dict with an integer at `key`."""
    count = counts.get(key) if isinstance(counts, dict) else None
    return count if isinstance(count, int) else 0


@lru_cache(maxsize=256)
def _find_model_info(provider: str, model_name: str) -> ModelInfo | None:
    """Return genai-prices' entry for a provider's model, or `None` if it has none."""
    try:
        return calc_price(Usage(), model_name, provider_id=provider).model
    except LookupError:
        return None
