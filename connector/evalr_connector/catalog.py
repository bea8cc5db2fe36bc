"""Registration of the application's feedback and artifact types with the service."""

import asyncio
import logging
import math
import time

from artifactr.core import Artifact, Feedback, artifact_types, feedback_types
from pydantic import PydanticUserError

from evalr_connector.client import ServiceClient
from evalr_connector.errors import ErrorLogger, RequestRejectedError
from evalr_connector.serialization import build_log_schema

RETRY_DELAY_SECONDS = 60.0
"""The delay before retrying a type whose registration failed with a 5xx response."""


class TypeCatalog:
    """Registers each feedback and artifact type with the service once."""

    def __init__(self, client: ServiceClient) -> None:
        self._client = client
        self._next_attempt_time: dict[type[Artifact | Feedback], float] = {}
        """Infinity for a type that is registered or permanently rejected."""
        self._error_logger = ErrorLogger("a type cannot be registered")
        self._lock = asyncio.Lock()

    @property
    def is_empty(self) -> bool:
        """Whether no registration has been attempted since `clear_registrations`."""
        return not self._next_attempt_time

    def clear_registrations(self) -> None:
        """Make the next `register_types` call register every type again."""
        self._next_attempt_time.clear()

    async def register_types(self) -> None:
        """Register each type that is new since the last call, or is due for a retry.

        A type that the service rejects, or that has no JSON Schema, is logged and skipped.
        """
        async with self._lock:
            for model in [*feedback_types().values(), *artifact_types().values()]:
                if time.monotonic() < self._next_attempt_time.get(model, -math.inf):
                    continue
                next_attempt_time = math.inf
                try:
                    await self._register_type(model)
                except (RequestRejectedError, PydanticUserError) as error:
                    if isinstance(error, RequestRejectedError) and error.status >= 500:
                        next_attempt_time = time.monotonic() + RETRY_DELAY_SECONDS
                    self._error_logger.log_message(f"{model.__name__}: {error}", logging.WARNING)
                self._next_attempt_time[model] = next_attempt_time

    async def _register_type(self, model: type[Artifact | Feedback]) -> None:
        """Send the JSON Schema of a feedback or artifact class to the service."""
        schema = build_log_schema(model)
        if issubclass(model, Feedback):
            body = {"targets": sorted(model.targets), "schema": schema}
            await self._client.put_type("feedback-types", model.feedback_type, body)
        else:
            body = {"write_policy": model.write_policy, "schema": schema}
            await self._client.put_type("artifact-types", model.kind, body)
