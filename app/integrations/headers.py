"""The response headers that more than one integration reads."""

import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime


def parse_retry_after(headers: Mapping[str, str]) -> float:
    """Return the delay in seconds that `headers` ask for, or 0 if they have no valid one.

    `Retry-After` is a number or a date. Some providers add `Retry-After-Ms`, which is more precise.
    """
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return 0
