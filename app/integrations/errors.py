"""The errors of calls to models and endpoints."""

from app.base.errors import Problem
from app.base.text import sanitize_text

MAX_RAW_LENGTH = 100_000

PERMANENT_ERROR_CODES = frozenset(
    {"wrong_key", "no_credit", "not_found", "redirected", "not_configured", "version_changed"}
)
"""The codes of errors that every later call would repeat, until the configuration changes."""


class CallFailed(Problem):
    """A call returned no usable response. Neither `detail` nor `raw` contains an API key."""

    status = 502

    def __init__(self, code: str, detail: str, *, raw: str | None = None) -> None:
        super().__init__(sanitize_text(detail), code=code)
        self.raw = None if raw is None else sanitize_text(raw[:MAX_RAW_LENGTH])
        """The text of the response, if there was one."""


class OverBudget(CallFailed):
    """The request was not sent, because it would exceed the budget's limit `limit_name`."""

    def __init__(self, limit_name: str) -> None:
        super().__init__("over_budget", f"This call would exceed the budget's `{limit_name}`.")


def find_cause[E: BaseException](error: BaseException | None, error_type: type[E]) -> E | None:
    """Return the first `error_type` among `error` and its chain of causes, or `None`.

    Providers' SDKs wrap the errors that our transport raises in errors of their own.
    """
    while error is not None and not isinstance(error, error_type):
        first_member = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else None
        error = first_member or error.__cause__ or error.__context__
    return error
