"""Logs each request's route, status and trace id, and nothing that the caller wrote."""

import logging
import time
from contextlib import AbstractContextManager, nullcontext

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)


class RequestFailed(Exception):
    """Replaces an unhandled exception, whose message may quote users' text, with its type's name.

    The OpenTelemetry instrumentation exports the message of any exception that reaches it.
    """


class RequestLogMiddleware:
    """Logs an unhandled exception at the level `error`, and every other request at `debug`."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one ASGI connection, and log it if it is an HTTP request."""
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start_time = time.perf_counter()

        def log_request(
            level: int, message: str, status: int, error: Exception | None = None
        ) -> None:
            fields = {
                "route": f"{scope['method']} {getattr(scope.get('route'), 'path', '')}",
                "status": status,
                "seconds": round(time.perf_counter() - start_time, 4),
            }
            with _use_caller_trace(scope):
                logger.log(level, message, exc_info=error, extra=fields)

        async def send_and_log(message: Message) -> None:
            if message["type"] == "http.response.start":
                log_request(logging.DEBUG, "A request was answered", message["status"])
            await send(message)

        try:
            await self.app(
                scope, receive, send_and_log if logger.isEnabledFor(logging.DEBUG) else send
            )
        except Exception as error:
            log_request(logging.ERROR, "A request failed", 500, error)
            raise RequestFailed(type(error).__qualname__) from None


def _use_caller_trace(scope: Scope) -> AbstractContextManager[object]:
    """Make the `traceparent` header's span current, unless the request has a span of its own."""
    if trace.get_current_span().get_span_context().is_valid:
        return nullcontext()
    caller_context = TraceContextTextMapPropagator().extract(Headers(scope=scope))
    return trace.use_span(trace.get_current_span(caller_context))
