"""The application's evaluation endpoint, which serves its judges and candidates."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from http import HTTPStatus
from typing import Any

from evalr.core import Evaluator
from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from opentelemetry import context, propagate, trace
from pydantic import BaseModel, ValidationError
from standardwebhooks.webhooks import Webhook, WebhookVerificationError
from starlette.requests import ClientDisconnect
from starlette.types import Message

from evalr_connector.errors import format_validation_errors, logger
from evalr_connector.judges import Judge
from evalr_connector.protocol import (
    EndpointListing,
    EndpointProblem,
    JudgeCall,
    JudgeReply,
    ProblemCode,
    ReplayCall,
    ReplayReply,
    ServedCandidate,
)
from evalr_connector.replays import Candidate, replay
from evalr_connector.serialization import sanitize_json
from evalr_connector.signatures import create_signer

MAX_BODY_BYTES = 64 * 1024 * 1024
"""A body is buffered before its signature is verified, so any client can use this much memory."""
MAX_REPORTED_ERRORS = 10


def evaluation_router(
    *,
    secret: str,
    candidates: Mapping[str, Candidate[Any]] | None = None,
    judges: Iterable[Judge | Evaluator[Any, Any] | Callable[[Any], Any]] = (),
) -> APIRouter:
    """Return a FastAPI router through which evalr-server calls `judges` and `candidates`.

    Every route requires a Standard Webhooks signature made with `secret`.

    Args:
        secret: The secret that the service has for this endpoint.
        candidates: The agents that experiments replay turns against, by name.
        judges: evalr evaluators, or functions from one Pydantic model to another.

    Raises:
        ValueError: `secret` is not base64, or two judges have the same name.
        TypeError: A judge's input type, verdict type or version cannot be inferred.
    """
    candidates_by_name = dict(candidates or {})
    judges_by_name: dict[str, Judge] = {}
    for definition in judges:
        judge = definition if isinstance(definition, Judge) else Judge(definition)
        if judges_by_name.setdefault(judge.name, judge) is not judge:
            raise ValueError(f"two judges are named {judge.name!r}: use Judge(judge, name=...)")
    router = APIRouter(
        route_class=_create_signed_route_class(create_signer(secret)),
        tags=["evaluation"],
        responses={"4XX": {"model": EndpointProblem}, "5XX": {"model": EndpointProblem}},
    )

    @router.get("/")
    async def list_served() -> EndpointListing:
        """List the judges and candidates that this endpoint serves."""
        return EndpointListing(
            judges=[judge.build_listing_entry() for judge in judges_by_name.values()],
            candidates=[
                ServedCandidate(name=name, version=candidate.version)
                for name, candidate in candidates_by_name.items()
            ],
        )

    @router.post("/judges/{name:path}")
    async def call_judge(name: str, call: JudgeCall) -> JudgeReply:
        """Evaluate one input, provided that the judge still has the requested version."""
        judge = _get_by_name("judge", name, judges_by_name)
        _check_version(judge, call.version)
        judge_input = _parse_input(judge, call.input)
        try:
            return await judge.evaluate_input(judge_input)
        except Exception as error:
            logger.exception("the judge %s failed", name)
            raise _EndpointError(500, "judge_failed", f"{type(error).__name__}: {error}") from error

    @router.post("/candidates/{name:path}")
    async def replay_turn(name: str, call: ReplayCall) -> ReplayReply:
        """Replay one turn in an isolated workspace. Disconnecting cancels the run."""
        return await replay(_get_by_name("candidate", name, candidates_by_name), call)

    return router


class _EndpointError(Exception):
    """Ends a request with `response`, whose body is an `EndpointProblem`."""

    def __init__(self, status: int, code: ProblemCode, detail: str) -> None:
        problem = EndpointProblem(
            title=HTTPStatus(status).phrase, status=status, code=code, detail=sanitize_json(detail)
        )
        self.response = JSONResponse(
            problem.model_dump(), status, media_type="application/problem+json"
        )


def _get_by_name[T](kind: str, name: str, registry: Mapping[str, T]) -> T:
    """Return `registry[name]`, or raise a 404 that lists the available names of this `kind`."""
    if name not in registry:
        names = ", ".join(registry) or "none"
        detail = f"This endpoint has no {kind} {name!r}. Available {kind}s: {names}."
        raise _EndpointError(404, "not_found", detail)
    return registry[name]


def _check_version(judge: Judge, requested_version: str) -> None:
    """Raise a 409 unless `requested_version` is the current version of `judge`."""
    if requested_version != judge.version:
        raise _EndpointError(
            409,
            "version_changed",
            f"The judge {judge.name!r} is now version {judge.version}, not {requested_version}. "
            "Save the remote judge again to use the new version.",
        )


def _parse_input(judge: Judge, payload: dict[str, Any]) -> BaseModel:
    """Return `payload` as the input type of `judge`, or raise a 422."""
    try:
        # In JSON mode, a strict model accepts a string for a date and an array for a tuple.
        return judge.input_type.model_validate_json(json.dumps(payload), by_name=True)
    except ValidationError as error:
        summary = _summarize_errors(error.errors())
        detail = f"`input` is not a valid {judge.input_type.__name__}: {summary}"
        raise _EndpointError(422, "invalid_input", detail) from error


def _summarize_errors(errors: Sequence[Mapping[str, Any]]) -> str:
    """Join the first `MAX_REPORTED_ERRORS` Pydantic validation errors into one line."""
    return "; ".join(format_validation_errors(errors[:MAX_REPORTED_ERRORS]))


def _create_signed_route_class(signer: Webhook) -> type[APIRoute]:
    """Return a route class that accepts only the requests that `signer` verifies."""

    class SignedRoute(APIRoute):
        """Verifies the signature before parsing the body, and cancels the handler on disconnect."""

        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            """Return FastAPI's handler, wrapped to verify requests and to format errors."""
            handler = super().get_route_handler()

            async def handle_request(request: Request) -> Response:
                try:
                    verified_request = await _verify_request(request, signer)
                    return await _run_until_disconnect(request, handler(verified_request))
                except RequestValidationError as error:
                    detail = _summarize_errors(error.errors())
                    return _EndpointError(422, "invalid_request", detail).response
                except _EndpointError as error:
                    return error.response
                except ClientDisconnect:
                    return Response(status_code=499)

            return handle_request

    return SignedRoute


async def _verify_request(request: Request, signer: Webhook) -> Request:
    """Read the body, verify its signature, and return a copy of `request` with that body."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            detail = f"The request body exceeds the limit of {MAX_BODY_BYTES // 2**20} MB."
            raise _EndpointError(413, "too_large", detail)
    try:
        signer.verify(bytes(body), dict(request.headers), json_parse=False)
    except WebhookVerificationError as error:
        raise _EndpointError(
            401,
            "invalid_signature",
            f"{error}. Check that the service and the application have the same secret, "
            "and that their clocks differ by less than five minutes.",
        ) from error

    async def receive_body() -> Message:
        return {"type": "http.request", "body": bytes(body)}

    return Request(request.scope, receive_body)


async def _run_until_disconnect(
    request: Request, handler_call: Coroutine[Any, Any, Response]
) -> Response:
    """Return the result of `handler_call`, or cancel it if the client disconnects first.

    It runs in the current trace, or in the client's if the application does not trace requests.
    """
    is_traced = trace.get_current_span().get_span_context().is_valid
    trace_context = context.get_current() if is_traced else propagate.extract(request.headers)
    context_token = context.attach(trace_context)
    handler_task = asyncio.create_task(handler_call)
    context.detach(context_token)
    # The body has been read, so the only remaining ASGI message is `http.disconnect`.
    disconnect_task = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([handler_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect_task.cancel()
        was_running = handler_task.cancel()
    if was_running:
        raise ClientDisconnect
    if handler_task.cancelled():
        raise _EndpointError(500, "judge_failed", "CancelledError: the judge cancelled itself")
    return handler_task.result()
