"""The parameters that routes declare to get the service, a transaction or a page request."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Query, Request

from app.db.pagination import MAX_PAGE_SIZE, PageRequest
from app.db.pool import Connection
from app.service import Service

MAX_WAIT_SECONDS = 300


async def _get_service(request: Request) -> Service:
    return request.state.service


async def _begin_transaction(request: Request) -> AsyncIterator[Connection]:
    """Yield a request's connection, in a transaction that commits unless the route raises."""
    async with request.state.service.db.transaction() as conn:
        yield conn


async def _get_page_request(
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE, description="The size of a page")] = 100,
    cursor: Annotated[str | None, Query(description="A page's `next_cursor`")] = None,
) -> PageRequest:
    """Build a `PageRequest` from the query parameters `limit` and `cursor`."""
    return PageRequest(limit, cursor)


CurrentService = Annotated[Service, Depends(_get_service)]
"""For a route that waits or makes outbound calls, and so must not hold a connection throughout."""

Transaction = Annotated[Connection, Depends(_begin_transaction, scope="function")]
"""The request's transaction, which commits before the response is sent."""

RequestedPage = Annotated[PageRequest, Depends(_get_page_request)]

WaitSeconds = Annotated[
    float, Query(ge=0, le=MAX_WAIT_SECONDS, description="How many seconds to wait, at most")
]
