"""Fixtures for the connector's tests."""

import gzip
import logging
from collections import Counter

import httpx
import pytest
from artifactr.sql import SqlStorage, create_sqlite_engine, migrate
from starlette.requests import Request
from starlette.responses import Response

from tests.harness.apps import serve_app


class Proxy:
    """A reverse proxy that records a connector's requests to the service.

    If `interceptor(path, body)` returns a response, the request is not forwarded.
    """

    def __init__(self, http):
        self.http = http
        self.calls = []
        self.interceptor = lambda path, body: None

    def count_calls(self):
        """Return the number of requests for each path."""
        return Counter(path for path, _ in self.calls)

    def has_received(self, text):
        """Return whether the path or body of any request contains `text`."""
        return any(text.encode() in body or text in path for path, body in self.calls)

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        body = await request.body()
        body = gzip.decompress(body) if "content-encoding" in request.headers else body
        path = scope["raw_path"].decode()
        self.calls.append((path, body))
        if (response := self.interceptor(path, body)) is None:
            upstream_response = await self.http.request(
                request.method,
                f"{path}?{scope['query_string'].decode()}",
                content=body,
                headers={"authorization": request.headers["authorization"]},
            )
            response = Response(upstream_response.content, upstream_response.status_code)
        await response(scope, receive, send)


@pytest.fixture
async def proxy(api, exit_stack):
    """A running `Proxy` in front of the shared server."""
    http = await exit_stack.enter_async_context(httpx.AsyncClient(base_url=api.url, timeout=90))
    proxy = Proxy(http)
    proxy.url = await exit_stack.enter_async_context(serve_app(proxy))
    return proxy


@pytest.fixture
def open_sql_storage(tmp_path, exit_stack):
    """A function that opens the same SQLite database anew, as each application process would."""

    async def open_storage():
        engine = create_sqlite_engine(f"sqlite+aiosqlite:///{tmp_path}/application.db")
        exit_stack.push_async_callback(engine.dispose)
        await migrate(engine)
        return SqlStorage(engine)

    return open_storage


@pytest.fixture
def get_warnings(caplog):
    """A function that returns the connector's logged warnings and errors.

    It omits those about unregistrable feedback types, which other test modules define.
    """

    def get_messages():
        return [
            record.getMessage()
            for record in caplog.records
            if record.name == "evalr_connector"
            and record.levelno >= logging.WARNING
            and "cannot be registered" not in record.getMessage()
        ]

    return get_messages
