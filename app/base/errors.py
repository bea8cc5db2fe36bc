"""Errors that a caller or an operator can act on."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

from pydantic import BaseModel, Field

MAX_FIELD_ERRORS = 20


class ConfigurationError(Exception):
    """The service cannot start as it is configured. The message is one line, for the operator."""


class FieldError(BaseModel):
    """A validation error in one field of a request."""

    field: str = Field(description="The field's path, such as `envelopes[3].actor.kind`")
    message: str


class Problem(Exception):
    """An error that becomes an RFC 9457 response, or a job's error, with a stable `code`.

    `detail` names the cause and the remedy. `extra` adds fields to the response body.
    """

    status: ClassVar[int] = 400
    code: str = "bad_request"

    def __init__(
        self,
        detail: str,
        *,
        code: str | None = None,
        errors: Sequence[FieldError] = (),
        **extra: Any,
    ) -> None:
        super().__init__(detail)
        self.detail = detail
        self.code = code or self.code
        self.errors = errors
        self.extra = extra


class Unauthorized(Problem):
    """The API key is missing, unknown or revoked."""

    status = 401
    code = "unauthorized"


class Forbidden(Problem):
    """The API key lacks the required scope."""

    status = 403
    code = "forbidden"


class NotFound(Problem):
    """A resource that the request names does not exist."""

    status = 404
    code = "not_found"


class Conflict(Problem):
    """The request conflicts with the stored state."""

    status = 409
    code = "conflict"


class Gone(Problem):
    """A resource that the request names was erased."""

    status = 410
    code = "gone"


class TooLarge(Problem):
    """The request exceeds a size limit."""

    status = 413
    code = "too_large"


class InvalidRequest(Problem):
    """The request failed validation."""

    status = 422
    code = "invalid"

    @classmethod
    def for_field(cls, field: str, message: str) -> Self:
        """Build the error for one invalid field."""
        return cls.for_fields([FieldError(field=field, message=message)])

    @classmethod
    def for_fields(cls, errors: Sequence[FieldError]) -> Self:
        """Build the error for several invalid fields. Its `detail` names the first three."""
        return cls(summarize_field_errors(errors), errors=errors[:MAX_FIELD_ERRORS])


class Unavailable(Problem):
    """A transient failure, after which the same request may succeed."""

    status = 503
    code = "unavailable"


def summarize_field_errors(errors: Sequence[FieldError]) -> str:
    """Format the first three errors on one line, with the count of the others."""
    summary = "; ".join(f"{error.field}: {error.message}" for error in errors[:3])
    return f"{summary} (and {len(errors) - 3} more)" if len(errors) > 3 else summary


def convert_validation_errors(
    errors: Iterable[Mapping[str, Any]], *parent_path: str | int
) -> list[FieldError]:
    """Convert Pydantic's errors to `FieldError`s, omitting the values, which may be users' text."""
    return [
        FieldError(
            field=format_field_path([*parent_path, *error["loc"]]),
            message=error["msg"].removeprefix("Value error, "),
        )
        for error in errors
    ]


def format_field_path(parts: Iterable[str | int]) -> str:
    """Format keys and indexes as a path, such as `envelopes[3].actor`. The root is `body`."""
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)
    return path.removeprefix(".") or "body"
