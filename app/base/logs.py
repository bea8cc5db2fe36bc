"""Structured logging that never includes users' text."""

import json
import logging
import traceback
from datetime import UTC, datetime

from opentelemetry import trace

_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "color_message"}


class JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON, with its `extra` fields and the current trace id."""

    def format(self, record: logging.LogRecord) -> str:
        """Return the record's JSON line."""
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            # asyncio and Pydantic quote exceptions and values after their first line.
            "message": record.getMessage().partition("\n")[0],
        }
        line |= {
            name: value for name, value in vars(record).items() if name not in _STANDARD_ATTRIBUTES
        }
        span_context = trace.get_current_span().get_span_context()
        if span_context.is_valid:
            line["trace_id"] = trace.format_trace_id(span_context.trace_id)
        if record.exc_info and (error := record.exc_info[1]):
            # An exception's message may quote a conversation, so log only its type and stack.
            line["error"] = type(error).__qualname__
            line["stack"] = "".join(traceback.format_tb(error.__traceback__))
        return json.dumps(line, default=str)


def configure_logging(level: str) -> None:
    """Write JSON logs to standard error: from `level`, but libraries' from `warning` up."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    # Libraries log URLs and prompts below WARNING.
    library_level = logging.ERROR if level == "error" else logging.WARNING
    logging.basicConfig(level=library_level, handlers=[handler], force=True)
    logging.captureWarnings(True)
    # `RequestLogMiddleware` has already logged this error, with its route and trace id.
    logging.getLogger("uvicorn.error").addFilter(
        lambda record: "Exception in ASGI" not in str(record.msg)
    )
    logging.getLogger("app").setLevel(level.upper())
