"""Runs the service as real processes against a real Postgres."""

import asyncio
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import asyncpg
import httpx
import psutil

from app.auth.queries import create_key
from app.base.processes import build_child_options
from app.cli.database import run_transaction
from tests.harness.api import EMPTY_SSL_CONTEXT, ApiClient
from tests.harness.concurrency import call_in_thread
from tests.harness.forkserver import ForkedProcess

CLI_COMMAND = [sys.executable, "-m", "app"]
PROCESS_TIMEOUT_SECONDS = 120


def build_environment(**variables):
    """Return `os.environ` without the variables that configure the service, plus `variables`."""
    service_prefix = re.compile("EVALR_|OTEL_|LANGFUSE_|OPENAI_|ANTHROPIC_|TYPESAFE_")
    return {
        name: value for name, value in os.environ.items() if not service_prefix.match(name)
    } | variables


def run_cli(env, *args):
    """Run `evalr-server` with `args`, and return the completed process with its output."""
    return subprocess.run([*CLI_COMMAND, *args], env=env, capture_output=True, text=True)


def find_free_port():
    """Return a loopback port that is unused now."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def execute_sql(database_url, statement):
    """Execute `statement` synchronously on a new connection."""

    async def connect_and_execute():
        conn = await asyncpg.connect(database_url)
        try:
            await conn.execute(statement)
        finally:
            await conn.close()

    call_in_thread(asyncio.run, connect_and_execute())


def create_database(postgres_url, template="template0"):
    """Create a database from `template` in the embedded Postgres, and return its URL."""
    name = f"db_{secrets.token_hex(6)}"
    execute_sql(postgres_url, f"CREATE DATABASE {name} TEMPLATE {template}")
    return postgres_url.replace("/postgres?", f"/{name}?")


class Server:
    """The processes of one `evalr-server serve` and its additional workers.

    `config` is the text of the `EVALR_CONFIG` file, and `env` holds additional variables.
    """

    def __init__(self, directory: Path, database_url, *, config=None, env=None, with_worker=True):
        self.database_url, self.port = database_url, find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log_path = directory / "server.log"
        self.env = build_environment(EVALR_DATABASE_URL=database_url, **(env or {}))
        if config is not None:
            (directory / "config.toml").write_text(config)
            self.env["EVALR_CONFIG"] = str(directory / "config.toml")
        self.processes = []
        self._with_worker = with_worker

    def start(self):
        """Start the API process, wait until it is ready, and return this server."""
        self.spawn_api()
        return self.wait_until_ready()

    def spawn_api(self):
        """Start the API process without waiting. A restart uses the same port."""
        worker_option = "--worker" if self._with_worker else "--no-worker"
        self.process = self._spawn_process("serve", "--port", str(self.port), worker_option)

    def wait_until_ready(self):
        """Wait until `/readyz` succeeds, and return this server."""
        deadline = time.monotonic() + PROCESS_TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                httpx.get(
                    f"{self.url}/readyz", timeout=PROCESS_TIMEOUT_SECONDS, verify=EMPTY_SSL_CONTEXT
                ).raise_for_status()
                return self
            except httpx.HTTPError:
                time.sleep(0.1)
        raise AssertionError(f"The server at {self.url} did not become ready. Its log:\n{self.log}")

    def start_worker(self):
        """Start an additional worker and return its process, which the caller may kill."""
        return self._spawn_process("worker")

    def stop(self):
        """Terminate all processes and wait until they exit."""
        for process in self.processes:
            process.terminate()
        for process in self.processes:
            process.wait(PROCESS_TIMEOUT_SECONDS)

    @property
    def log(self):
        """The combined output of all processes."""
        return self.log_path.read_text()

    def list_descendants(self):
        """Return all processes that the running API process and workers have started."""
        return [
            descendant
            for process in self.processes
            if process.poll() is None
            for descendant in psutil.Process(process.pid).children(recursive=True)
        ]

    def create_key(self, tenant, *scopes):
        """Create an API key for `tenant` and return its secret. The default scope is `admin`."""
        new_key = call_in_thread(
            run_transaction,
            self.database_url,
            lambda conn: create_key(conn, tenant, scopes or ["admin"]),
        )
        return new_key.key

    def create_client(self, tenant=None, *scopes):
        """Return a client with a new key. The defaults are a new tenant and the scope `admin`."""
        tenant = tenant or f"tenant-{secrets.token_hex(4)}"
        return ApiClient(self.url, self.create_key(tenant, *scopes), tenant)

    async def fetch_rows(self, query, *args):
        """Run `query` on the server's database, for state that no route exposes."""
        conn = await asyncpg.connect(self.database_url)
        try:
            return await conn.fetch(query, *args)
        finally:
            await conn.close()

    def _spawn_process(self, *args):
        with self.log_path.open("ab") as log:
            process = subprocess.Popen(
                [*CLI_COMMAND, *args],
                env=self.env,
                stdout=log,
                stderr=log,
                **build_child_options(signal.SIGTERM),
            )
        self.processes.append(process)
        return process


class ForkedServer(Server):
    """A `Server` whose processes are forked with their modules already imported."""

    def _spawn_process(self, *args):
        self.log_path.touch()
        process = ForkedProcess(args, self.env, self.log_path)
        self.processes.append(process)
        return process
