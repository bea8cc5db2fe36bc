"""Single-turn chat completions, in OpenAI's or Anthropic's protocol.

The protocols are implemented here because the providers' SDKs take several times as much CPU as
all the rest of an evaluation.
"""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

import httpx2
from pydantic_core import to_json

from app.base.text import sanitize_text
from app.config import PROVIDER_URLS, ModelConfig
from app.integrations.errors import CallFailed
from app.integrations.models.providers import send_model_request

PLACEHOLDER_API_KEY = "none"
"""Sent to a local server that needs no key, since the SDKs require one."""

_TRUNCATION_REASONS = ("length", "max_tokens", "model_context_window_exceeded")
_REFUSAL_REASONS = ("content_filter", "refusal")
_SCHEMA_ERROR_PATTERN = re.compile("response_format|json_schema|output_config|output.format")


@dataclass(frozen=True)
class ChatRequest:
    """One user message, with its system prompt and options."""

    text: str
    system: str | None = None
    schema: dict[str, Any] | None = None
    """The JSON Schema of the completion, for servers that support structured output."""
    temperature: float | None = None


async def complete_chat(model: ModelConfig, request: ChatRequest) -> str:
    """Send `request` to `model` and return the text of its completion. Needs an open meter.

    Raises:
        CallFailed: The request failed, or the completion was truncated or refused.
    """
    build_request = (
        _build_anthropic_request if model.provider == "anthropic" else _build_openai_request
    )
    try:
        response_text = await send_model_request(model, build_request(model, request))
    except CallFailed as failure:
        if not (request.schema and _is_schema_error(failure)):
            raise
        # Some servers do not support structured output, and the rejected request was not billed.
        plain_request = build_request(model, replace(request, schema=None))
        response_text = await send_model_request(model, plain_request)
    return _parse_completion(model, response_text)


def get_output_limit_parameter(model: ModelConfig) -> str:
    """Return the name of the parameter that limits output tokens in OpenAI's protocol.

    OpenAI's newer models accept only `max_completion_tokens`, which some other servers ignore.
    """
    is_openai = model.url == PROVIDER_URLS["openai"] or re.match(r"gpt-[3-9]|o\d", model.model_name)
    return "max_completion_tokens" if is_openai else "max_tokens"


def _is_schema_error(failure: CallFailed) -> bool:
    """Return whether the provider rejected a request because of its response schema."""
    return failure.code == "refused" and bool(_SCHEMA_ERROR_PATTERN.search(failure.raw or ""))


def _build_openai_request(model: ModelConfig, request: ChatRequest) -> httpx2.Request:
    system_messages = [{"role": "system", "content": request.system}] if request.system else []
    json_schema = {"name": "verdict", "strict": True, "schema": request.schema}
    body = {
        "model": model.model_name,
        "messages": [*system_messages, {"role": "user", "content": request.text}],
        get_output_limit_parameter(model): model.max_output_tokens,
        "temperature": request.temperature,
        "response_format": request.schema and {"type": "json_schema", "json_schema": json_schema},
    }
    return _build_http_request(model, "/chat/completions", body, {})


def _build_anthropic_request(model: ModelConfig, request: ChatRequest) -> httpx2.Request:
    output_format = {"type": "json_schema", "schema": request.schema}
    body = {
        "model": model.model_name,
        "system": request.system,
        "messages": [{"role": "user", "content": request.text}],
        "max_tokens": model.max_output_tokens,
        "temperature": request.temperature,
        "output_config": request.schema and {"format": output_format},
    }
    return _build_http_request(model, "/v1/messages", body, {"anthropic-version": "2023-06-01"})


def _build_http_request(
    model: ModelConfig, path: str, body: dict[str, Any], extra_headers: dict[str, str]
) -> httpx2.Request:
    """Build an authenticated JSON POST to the model's `path`, omitting `None` values of `body`."""
    content = to_json({name: value for name, value in body.items() if value is not None})
    headers = extra_headers | {
        "authorization": f"Bearer {model.api_key or PLACEHOLDER_API_KEY}",
        "content-type": "application/json",
        "user-agent": "evalr-server",
    }
    return httpx2.Request("POST", model.url + path, headers=headers, content=content)


def _parse_completion(model: ModelConfig, response_text: str) -> str:
    """Return the completion's text, or raise `CallFailed` if truncated, refused or malformed."""
    label = f"The model `{model.name}`"
    match json.loads(response_text):
        case {"choices": [{"message": {"refusal": str(text)}}, *_]} if text:
            stop_reason = "refusal"
        case {"choices": [{"message": {"content": str() | None as text}} as choice, *_]}:
            stop_reason = choice.get("finish_reason")
        case {"content": list(blocks), "stop_reason": stop_reason}:
            text = "".join(
                str(block.get("text", "")) for block in blocks if isinstance(block, dict)
            )
        case _:
            detail = f"{label} sent a response that does not follow its provider's protocol."
            raise CallFailed("unreadable", detail, raw=response_text)
    if stop_reason in _TRUNCATION_REASONS:
        raise CallFailed(
            "cut_off",
            f"{label} was cut off before the end of its answer. The operator can raise its "
            f"max_output_tokens, which is {model.max_output_tokens}.",
            raw=text or "",
        )
    if stop_reason in _REFUSAL_REASONS:
        raise CallFailed("declined", f"{label} declined to answer.", raw=text or "")
    return sanitize_text(text or "")
