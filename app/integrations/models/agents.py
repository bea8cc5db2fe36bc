"""Configured models as pydantic-ai models, for agents and decision judges."""

import httpx2
from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings

from app.config import ModelConfig
from app.integrations.models.chat import PLACEHOLDER_API_KEY, get_output_limit_parameter
from app.integrations.models.providers import ProviderTransport


def build_agent_model(model: ModelConfig) -> Model:
    """Return a pydantic-ai model whose requests are recorded on the current meter.

    It imports the provider's SDK, which is slow, so call it in a thread. The SDK's own retries are
    disabled, since our transport retries. A failed request raises the SDK's error, in which
    `find_cause(error, CallFailed)` finds ours.
    """
    options = {
        "api_key": model.api_key or PLACEHOLDER_API_KEY,
        "base_url": model.url,
        "http_client": httpx2.AsyncClient(
            transport=ProviderTransport(model), timeout=model.timeout
        ),
    }
    match model.provider:
        case "openai":
            from openai import AsyncOpenAI
            from pydantic_ai.models.openai import OpenAIChatModel
            from pydantic_ai.providers.openai import OpenAIProvider

            return OpenAIChatModel(
                model.model_name,
                provider=OpenAIProvider(openai_client=AsyncOpenAI(**options, max_retries=0)),
                settings=ModelSettings(
                    extra_body={get_output_limit_parameter(model): model.max_output_tokens}
                ),
            )
        case "anthropic":
            from anthropic import AsyncAnthropic
            from pydantic_ai.models.anthropic import AnthropicModel
            from pydantic_ai.providers.anthropic import AnthropicProvider

            provider = AnthropicProvider(anthropic_client=AsyncAnthropic(**options, max_retries=0))
            settings = ModelSettings(max_tokens=model.max_output_tokens)
            return AnthropicModel(model.model_name, provider=provider, settings=settings)
        case _:
            from pydantic_ai.models.typesafe import TypeSafeModel
            from pydantic_ai.providers.typesafe import TypeSafeProvider
            from typesafe_sdk import AsyncTypeSafeClient, RetryPolicy

            client = AsyncTypeSafeClient(
                **options, retry=RetryPolicy(max_retries=0), compression=False
            )
            return TypeSafeModel(
                model.model_name, provider=TypeSafeProvider(typesafe_client=client)
            )
