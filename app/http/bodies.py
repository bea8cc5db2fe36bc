"""Reads request bodies in bounded memory, and processes large ones off the event loop."""

import asyncio
import gzip
import io
import zlib
from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager
from typing import Any

from starlette.requests import Request

from app.base.errors import InvalidRequest, TooLarge
from app.base.text import exceeds_value_count, parse_json
from app.service import Service

MB = 1024 * 1024
DEFAULT_MAX_BODY_BYTES = 8 * MB
"""The limit of a route that sets no `max_body_size`."""

BYTES_PER_VALUE = 8
"""A body may have one JSON value per this many bytes of its limit: a parsed `[]` grows 20-fold."""

MAX_VALIDATED_VALUES = 100_000
"""The most values that Pydantic validates in one body, since each can produce an error."""

MAX_CONCURRENT_LARGE_BODIES = 2

_GZIP_MAGIC = b"\x1f\x8b"
_MAX_INLINE_BYTES = MB // 4


@asynccontextmanager
async def read_body(service: Service, request: Request, limit: int) -> AsyncGenerator[bytes]:
    """Yield the decompressed body, or raise `TooLarge` if it exceeds `limit` bytes.

    At most `MAX_CONCURRENT_LARGE_BODIES` blocks hold a body over `DEFAULT_MAX_BODY_BYTES`.
    """
    raw = await _receive_body(request, limit)
    body = await process_body(raw, _decompress_body, min(limit, DEFAULT_MAX_BODY_BYTES))
    if len(body) <= DEFAULT_MAX_BODY_BYTES or limit <= DEFAULT_MAX_BODY_BYTES:
        yield await process_body(body, _check_size_and_value_count, limit)
        return
    del body
    async with service.get_resource(_create_large_body_semaphore):
        yield await asyncio.to_thread(
            lambda: _check_size_and_value_count(_decompress_body(raw, limit), limit)
        )


async def process_body[T](body: bytes, function: Callable[..., T], *args: Any) -> T:
    """Return `function(body, *args)`, called in a thread if `body` is large."""
    if len(body) < _MAX_INLINE_BYTES:
        return function(body, *args)
    return await asyncio.to_thread(function, body, *args)


def parse_body(body: bytes) -> Any:
    """Parse a JSON body, or raise `TooLarge` if it has over `MAX_VALIDATED_VALUES` values."""
    parsed = parse_json(body)
    if len(body) < 2 * MAX_VALIDATED_VALUES:
        return parsed
    # Pydantic does not validate `envelopes`: the log does, and stops at its first errors.
    values = [parsed | {"envelopes": None} if isinstance(parsed, dict) else parsed]
    for value in values:  # Breadth first: the list grows while it is iterated.
        if isinstance(value, list | dict):
            if len(values) + len(value) > MAX_VALIDATED_VALUES:
                raise TooLarge(
                    f"The body has over {MAX_VALIDATED_VALUES:,} fields and items. Send fewer."
                )
            values += value.values() if isinstance(value, dict) else value
    return parsed


def _create_large_body_semaphore(_service: Service) -> asyncio.Semaphore:
    """Create the semaphore that limits how many large bodies a process handles at once."""
    return asyncio.Semaphore(MAX_CONCURRENT_LARGE_BODIES)


async def _receive_body(request: Request, limit: int) -> bytes:
    """Return the body as it was sent, or raise `TooLarge` as soon as it exceeds `limit` bytes."""
    buffer = io.BytesIO()
    _check_size(int(request.headers.get("content-length", 0)), limit)
    async for chunk in request.stream():
        buffer.write(chunk)
        _check_size(buffer.tell(), limit)
    return buffer.getvalue()


def _decompress_body(raw: bytes, limit: int) -> bytes:
    """Decompress up to `limit` + 1 bytes of a gzipped body, and return any other unchanged."""
    if not raw.startswith(_GZIP_MAGIC):
        return raw
    try:
        with gzip.open(io.BytesIO(raw)) as file:
            return file.read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidRequest.for_field("body", f"is damaged gzip: {error}") from None


def _check_size_and_value_count(body: bytes, limit: int) -> bytes:
    """Return `body`, or raise `TooLarge` if it has too many bytes or JSON values for `limit`."""
    _check_size(len(body), limit)
    max_values = limit // BYTES_PER_VALUE
    if exceeds_value_count(body, max_values):
        raise TooLarge(
            f"The body has over {max_values:,} keys and values. Send it in smaller parts."
        )
    return body


def _check_size(size: int, limit: int) -> None:
    """Raise `TooLarge` if a body's `size` exceeds `limit`, both in bytes."""
    if size > limit:
        raise TooLarge(f"The body is over {limit // MB} MB, unzipped. Send it in smaller parts.")
