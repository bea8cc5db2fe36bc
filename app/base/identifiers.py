"""Names and ids, and their limits."""

import secrets
import time
from typing import Annotated

from pydantic import AfterValidator, StringConstraints

DEFAULT_TENANT = "default"

MAX_ID_BYTES = 500
"""Several ids must fit in one B-tree index entry."""

MAX_BIGINT = 2**63 - 1


def validate_id_length(text: str) -> str:
    """Return `text`, or raise `ValueError` if it exceeds `MAX_ID_BYTES` in UTF-8."""
    if len(text.encode()) > MAX_ID_BYTES:
        raise ValueError(f"is longer than {MAX_ID_BYTES} bytes")
    return text


Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$", max_length=100)]
"""The name that a caller gives to a resource, such as a judge, a rule or a dataset."""

ForeignId = Annotated[str, StringConstraints(min_length=1), AfterValidator(validate_id_length)]
"""An id that the application chose, which may be any text."""


def generate_id(prefix: str) -> str:
    """Generate an unguessable id that sorts by its creation time."""
    return f"{prefix}_{time.time_ns() // 1000:014x}{secrets.token_hex(6)}"
