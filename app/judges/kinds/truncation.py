"""Formats an input within a token limit as evalr does, and records whether it was truncated."""

import sys

from evalr.core import InputFormatter, estimate_tokens
from pydantic import BaseModel

from app.judges.kinds.metadata import get_current_metadata

_UNLIMITED_FORMATTER = InputFormatter(max_tokens=sys.maxsize)


def compute_input_token_limit(max_input_tokens: int, instructions: str) -> int:
    """Return the tokens that `instructions` leave for the input, but at least half of the total."""
    return max(max_input_tokens - estimate_tokens(instructions), (max_input_tokens + 1) // 2)


def format_input_fields(input: BaseModel, max_tokens: int) -> dict[str, str]:
    """Return the text of each field of `input`, truncated to `max_tokens` in total."""
    trimmed = _trim_long_lists(input, max_tokens)
    fields = _UNLIMITED_FORMATTER.fields(trimmed)
    is_truncated = trimmed is not input or estimate_field_tokens(fields) > max_tokens
    get_current_metadata().is_truncated = is_truncated
    return InputFormatter(max_tokens=max_tokens).fields(trimmed) if is_truncated else fields


def format_input_text(input: BaseModel, max_tokens: int) -> str:
    """Return `input` as one text, truncated to `max_tokens`."""
    trimmed = _trim_long_lists(input, max_tokens)
    text = _UNLIMITED_FORMATTER(trimmed)
    is_truncated = trimmed is not input or estimate_tokens(text) > max_tokens
    get_current_metadata().is_truncated = is_truncated
    return InputFormatter(max_tokens=max_tokens)(trimmed) if is_truncated else text


def estimate_field_tokens(fields: dict[str, str]) -> int:
    """Estimate the total number of tokens in the texts of `fields`."""
    return sum(map(estimate_tokens, fields.values()))


def _trim_long_lists(input: BaseModel, max_tokens: int) -> BaseModel:
    """Drop the list items that could never fit, since evalr drops them in quadratic time."""
    trimmed_lists = {
        name: [items[0], *items[-max_tokens - 1 :]]
        for name, items in input
        if isinstance(items, list) and len(items) > 2 * max_tokens + 2
    }
    return input.model_copy(update=trimmed_lists) if trimmed_lists else input
