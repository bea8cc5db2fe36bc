"""Converts every exception in a request to an RFC 9457 response."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

import asyncpg
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from app.base.errors import (
    MAX_FIELD_ERRORS,
    FieldError,
    InvalidRequest,
    Problem,
    Unavailable,
    convert_validation_errors,
)
from app.db.pool import TRANSIENT_DATABASE_ERRORS, UNAVAILABLE_MESSAGE
from app.http.schemas import ProblemDetails

logger = logging.getLogger(__name__)

PROBLEM_MEDIA_TYPE = "application/problem+json"
MAX_MESSAGE_LENGTH = 4000
"""A message may quote a name, whose length the caller controls."""

_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "2"}}
_ROUTING_ERRORS = {
    404: ("not_found", "There is no such route. /docs lists them."),
    405: ("method_not_allowed", "The route does not take this method. /docs lists the routes."),
    413: ("too_large", "The body is over this route's limit. Send it in smaller parts."),
}


def register_exception_handlers(app: FastAPI) -> None:
    """Make `app` respond to every exception with a `ProblemDetails` body."""
    request_errors = (Problem, RequestValidationError, HTTPException, ClientDisconnect)
    value_errors = (asyncpg.DataError, asyncpg.ProgramLimitExceededError)
    for error_type in (*request_errors, *value_errors, *TRANSIENT_DATABASE_ERRORS, Exception):
        app.add_exception_handler(error_type, _handle_exception)


async def _handle_exception(_request: Request, error: Exception) -> Response:
    """Convert any exception to an RFC 9457 response. An unexpected one gives status 500."""
    match error:
        case Problem():
            problem = error
        case RequestValidationError():
            # A location starts with `body` or `query`, which is dropped unless it stands alone.
            errors = [
                {**detail, "loc": detail["loc"][1:] or detail["loc"]}
                for detail in error.errors()[:MAX_FIELD_ERRORS]
            ]
            problem = InvalidRequest.for_fields(convert_validation_errors(errors))
        case HTTPException():
            code, detail = _ROUTING_ERRORS.get(error.status_code, ("bad_request", error.detail))
            return _build_response(error.status_code, Problem(detail, code=code), error.headers)
        case ClientDisconnect():
            problem = Problem("The connection closed before the body ended.")
        case asyncpg.DataError() | asyncpg.ProgramLimitExceededError():
            logger.warning("Postgres rejected a value", exc_info=error)
            problem = InvalidRequest(
                "A value in the request is out of the range that can be stored."
            )
        case _ if isinstance(error, TRANSIENT_DATABASE_ERRORS):
            problem = Unavailable(UNAVAILABLE_MESSAGE)
        case _:
            problem = Problem("The service failed. Its log says why.", code="internal")
            return _build_response(500, problem)
    return _build_response(problem.status, problem, _HEADERS_BY_STATUS.get(problem.status))


def _build_response(
    status: int, problem: Problem, headers: Mapping[str, str] | None = None
) -> Response:
    """Build the RFC 9457 response for `problem`, truncating messages to `MAX_MESSAGE_LENGTH`."""
    errors = [
        FieldError(
            field=error.field[:MAX_MESSAGE_LENGTH], message=error.message[:MAX_MESSAGE_LENGTH]
        )
        for error in problem.errors
    ]
    body = ProblemDetails(
        title=HTTPStatus(status).phrase,
        status=status,
        code=problem.code,
        detail=problem.detail[:MAX_MESSAGE_LENGTH],
        errors=errors or None,
        **problem.extra,
    )
    return Response(body.model_dump_json(exclude_none=True), status, headers, PROBLEM_MEDIA_TYPE)
