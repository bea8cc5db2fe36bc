"""The demo's servers: a temporary service and the example application, both on loopback."""

import asyncio
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncGenerator, Generator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import uvicorn
from fastapi import FastAPI

from app.base.errors import ConfigurationError
from app.base.processes import build_child_options

ENDPOINT_NAME = "trip-planner"
HOST = "127.0.0.1"

_EXCLUDED_VARIABLES = re.compile(
    "EVALR_|OTEL_|LANGFUSE_|OPENAI_|ANTHROPIC_|TYPESAFE_|.*_PROXY$", re.IGNORECASE
)


@dataclass(frozen=True)
class DemoEnvironment:
    """The credentials and output of the demo's service, and the example application's socket."""

    api_key: str
    endpoint_secret: str
    application_socket: socket.socket
    service_stdout: IO[str]

    def wait_for_service_url(self) -> str:
        """Block until the service prints the URL that it listens on, and return that URL.

        Raises `ConfigurationError` if the service exits first.
        """
        match = re.search(r"http://\S+", self.service_stdout.readline())
        if not match:
            raise ConfigurationError("the demo's service did not start; the line above says why")
        return match[0]


@contextmanager
def start_environment(port: int) -> Generator[DemoEnvironment]:
    """Start the service on `port` as a child process, with a temporary data directory.

    The process is stopped and the directory deleted when the block exits. The user's service,
    provider, telemetry and proxy settings are removed from `os.environ`, so that simulated data
    cannot reach a real service.
    """
    for name in list(os.environ):
        if _EXCLUDED_VARIABLES.match(name):
            del os.environ[name]
    api_key = f"demo_{secrets.token_hex(16)}"
    endpoint_secret = secrets.token_hex(32)
    with (
        tempfile.TemporaryDirectory(prefix="evalr-demo-") as data_directory,
        socket.create_server((HOST, 0)) as application_socket,
    ):
        config_path = Path(data_directory, "config.toml")
        config_path.write_text(
            f"[endpoints.{ENDPOINT_NAME}]\n"
            f'url = "http://{HOST}:{application_socket.getsockname()[1]}/evaluation"\n'
            'secret_env = "TRIP_PLANNER_SECRET"\n'
        )
        settings = {
            "EVALR_DATA_DIR": data_directory,
            "EVALR_CONFIG": str(config_path),
            "EVALR_API_KEY": api_key,
            "EVALR_LOG_LEVEL": "error",
            "TRIP_PLANNER_SECRET": endpoint_secret,
        }
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "app", "serve", f"--host={HOST}", f"--port={port}"],
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            text=True,
            **build_child_options(signal.SIGTERM),
        ) as process:
            try:
                assert process.stdout
                yield DemoEnvironment(api_key, endpoint_secret, application_socket, process.stdout)
            finally:
                process.terminate()
                process.wait()


@asynccontextmanager
async def serve_application(
    application: FastAPI, server_socket: socket.socket
) -> AsyncGenerator[None]:
    """Serve `application` on the current event loop until the block exits.

    No signal handlers are installed, so the caller's handlers stay in effect.
    """
    server = uvicorn.Server(uvicorn.Config(application, log_config=None, lifespan="off"))
    server.capture_signals = nullcontext  # pyright: ignore[reportAttributeAccessIssue]
    async with application.router.lifespan_context(application):
        server_task = asyncio.create_task(server.serve([server_socket]))
        try:
            yield
        finally:
            server.should_exit = True
            await server_task
