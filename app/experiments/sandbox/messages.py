"""The messages between a worker and a sandbox.

The worker first sends the artifact types, and the sandbox sends `None` when it is ready. Every
later message is a pair of a replay's id and one of these:

- to the sandbox: `StartReplay`, a `ModelResponse` for each `ModelCall`, and `CancelReplay`;
- to the worker: any number of `ModelCall`s, then a `ReplayReply`.
"""

from dataclasses import dataclass

from pydantic_ai import ModelMessage
from pydantic_ai.models import ModelRequestParameters

from evalr_connector.protocol import ReplayCall


@dataclass(frozen=True)
class StartReplay:
    """Starts a replay of `call` by an agent with these `instructions`."""

    instructions: str
    call: ReplayCall


@dataclass(frozen=True)
class CancelReplay:
    """Cancels a replay, unless it has already ended."""


@dataclass(frozen=True)
class ModelCall:
    """Asks the worker to send a request to the model."""

    messages: list[ModelMessage]
    parameters: ModelRequestParameters
