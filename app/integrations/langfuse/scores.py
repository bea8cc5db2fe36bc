"""Sends scores to Langfuse's ingestion route, which confirms or rejects each one.

evalr's `LangfuseScoreSink` cannot confirm delivery: it uses the SDK's queue, which drops scores
that it fails to send. The SDK has no client for this route, and the newer scores route returns
counts without ids.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import batched
from typing import Any
from uuid import uuid4

import httpx
from evalr.core import MAX_TEXT, Score
from pydantic import BaseModel, JsonValue, ValidationError

from app.base.text import sanitize_text
from app.config import LangfuseConfig
from app.integrations.langfuse.errors import LangfuseError, build_network_error, build_status_error

TIMEOUT_SECONDS = 20
SCORE_BATCH_SIZE = 1000
MAX_REASON_LENGTH = 500
INVALID_REQUEST_STATUSES = (400, 413, 422)


@dataclass(frozen=True)
class ScoreRejection:
    """The reason why Langfuse did not accept one score."""

    reason: str
    is_permanent: bool
    """Whether the score itself is invalid, so that sending it again would fail too."""


class _EventResult(BaseModel):
    id: str
    status: int
    message: JsonValue = None
    error: JsonValue = None


class _IngestionResponse(BaseModel):
    successes: list[_EventResult]
    errors: list[_EventResult]


class ConfirmedScoreSink:
    """An evalr `ScoreSink` that returns only after Langfuse has confirmed the scores."""

    def __init__(self, project: LangfuseConfig, http_client: httpx.AsyncClient) -> None:
        self._project = project
        self._http_client = http_client

    async def record(self, scores: Sequence[Score], /) -> None:
        """Send `scores`, and raise `LangfuseError` unless all are accepted. It is idempotent."""
        rejections = list((await self.send_scores(scores)).values())
        if rejections:
            raise LangfuseError(
                f"{len(rejections)} of {len(scores)} scores failed. {rejections[0].reason}",
                is_transient=not any(rejection.is_permanent for rejection in rejections),
            )

    async def send_scores(self, scores: Sequence[Score]) -> dict[str, ScoreRejection]:
        """Send `scores`, and return the rejections by score id.

        Raises `LangfuseError` if a request fails for a reason other than its scores.
        """
        rejections: dict[str, ScoreRejection] = {}
        for batch in batched(scores, SCORE_BATCH_SIZE):
            rejections |= await self._send_or_bisect_batch(batch)
        return rejections

    async def _send_or_bisect_batch(self, scores: Sequence[Score]) -> dict[str, ScoreRejection]:
        """Send `scores` in one request, or in halves if the whole request is rejected.

        A proxy or a firewall may reject a request for its size, or for one score in it.
        """
        try:
            return await self._send_batch(scores)
        except LangfuseError as error:
            if error.status not in (*INVALID_REQUEST_STATUSES, 403):
                raise
            status = error.status
        if status != 413:
            await self._send_batch([])  # If an empty batch fails too, no score is the cause.
        if len(scores) == 1:
            reason = f"Langfuse answered {status} to a request with only this score."
            is_permanent = status in INVALID_REQUEST_STATUSES
            return {scores[0].id: ScoreRejection(reason, is_permanent)}
        middle = len(scores) // 2
        rejections = await self._send_or_bisect_batch(scores[:middle])
        return rejections | await self._send_or_bisect_batch(scores[middle:])

    async def _send_batch(self, scores: Sequence[Score]) -> dict[str, ScoreRejection]:
        """Send `scores` in one request, and return the rejected or unconfirmed ones by score id."""
        # Langfuse ignores an event whose id it has seen, so each attempt uses new event ids.
        scores_by_event_id = {str(uuid4()): score for score in scores}
        response = await self._post_events(
            [_build_event(event_id, score) for event_id, score in scores_by_event_id.items()]
        )
        accepted_ids = {result.id for result in response.successes}
        rejections = {result.id: _build_rejection(result) for result in response.errors}
        unconfirmed = ScoreRejection("Langfuse's response did not list it.", is_permanent=False)
        return {
            score.id: rejections.get(event_id, unconfirmed)
            for event_id, score in scores_by_event_id.items()
            if event_id not in accepted_ids
        }

    async def _post_events(self, events: list[dict[str, Any]]) -> _IngestionResponse:
        """POST `events` for ingestion and return the parsed response, or raise `LangfuseError`."""
        try:
            response = await self._http_client.post(
                f"{self._project.base_url}/api/public/ingestion",
                json={"batch": events},
                auth=(self._project.public_key, self._project.secret_key),
                timeout=TIMEOUT_SECONDS,
            )
        except httpx.HTTPError as error:
            raise build_network_error(error) from None
        if not response.is_success:
            raise build_status_error(response.status_code, response.headers)
        try:
            return _IngestionResponse.model_validate_json(response.content)
        except ValidationError:
            raise LangfuseError("The response is not Langfuse's. Check `base_url`.") from None


def _build_event(event_id: str, score: Score) -> dict[str, Any]:
    """Return the `score-create` event for `score`.

    It has no `configId`, because Langfuse silently drops a score that violates its config.
    """
    value = _truncate_text(score.value) if isinstance(score.value, str) else float(score.value)
    body = {
        "id": score.id,
        "name": score.name,
        "value": value,
        "dataType": score.data_type,
        "traceId": score.trace_id,
        "observationId": score.span_id,
        "sessionId": None if score.trace_id else score.session_id,
        "metadata": score.metadata,
        "environment": os.environ.get("LANGFUSE_TRACING_ENVIRONMENT") or None,
    }
    return {
        "id": event_id,
        "type": "score-create",
        "timestamp": (score.timestamp or datetime.now(UTC)).astimezone(UTC).isoformat(),
        "body": {name: field for name, field in body.items() if field is not None},
    }


def _truncate_text(text: str) -> str:
    """Truncate `text` to `MAX_TEXT` UTF-16 code units, which is how Langfuse measures length."""
    return text.encode("utf-16-le")[: 2 * MAX_TEXT].decode("utf-16-le", "ignore")


def _build_rejection(result: _EventResult) -> ScoreRejection:
    """Convert a failed ingestion event to a rejection, which is permanent if it was invalid."""
    detail = ": ".join(str(part) for part in (result.message, result.error) if part)
    reason = sanitize_text(f"Langfuse answered {result.status}: {detail}"[:MAX_REASON_LENGTH])
    return ScoreRejection(reason, is_permanent=result.status in INVALID_REQUEST_STATUSES)
