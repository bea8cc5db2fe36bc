"""Loopback servers for the ASGI applications that the service calls."""

import asyncio
import socket
import threading
from contextlib import asynccontextmanager, contextmanager, nullcontext

import uvicorn
from starlette.applications import Starlette

from tests.harness.concurrency import wait_until


@contextmanager
def _bind_server(app, port):
    lifespan = "on" if isinstance(app, Starlette) else "off"
    options = {"log_config": None, "access_log": False, "timeout_graceful_shutdown": 0.1}
    server = uvicorn.Server(uvicorn.Config(app, lifespan=lifespan, **options))
    server.capture_signals = nullcontext
    with socket.create_server(("127.0.0.1", port), backlog=1024) as listener:
        yield server, listener, f"http://127.0.0.1:{listener.getsockname()[1]}"


@asynccontextmanager
async def serve_app(app, port=0):
    """Serve `app` on the running event loop, and yield its URL."""
    with _bind_server(app, port) as (server, listener, url):
        task = asyncio.create_task(server.serve([listener]))
        await wait_until(lambda: server.started or task.done())
        try:
            yield url
        finally:
            server.should_exit = True
            await task


@contextmanager
def serve_app_in_thread(app, port=0):
    """Serve `app` in a thread, so that it outlives a test's event loop, and yield its URL."""
    with _bind_server(app, port) as (server, listener, url):
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
