"""Runs an `evalr-server` command line, released or current, with the servers that it calls."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
import zlib
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from tests.harness.forkserver import ForkedProcess
from tests.stubs.langfuse import run_langfuse_stub
from tests.stubs.models import ModelStub

TIMEOUT_SECONDS = 180
MODEL_PORT = 18431
"""Fixed, because a model's `base_url` is hashed into its judges' versions."""
ENDPOINT_SECRET = "whsec_c2VjcmV0IG9mIHRoZSB0ZXN0cw=="
SERVICE_VARIABLE_PREFIXES = ("EVALR_", "OTEL_", "LANGFUSE_", "OPENAI_", "ANTHROPIC_", "TYPESAFE_")


def wait_until(predicate, description):
    """Return the first true result of `predicate`, or fail after `TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"Timed out waiting for {description}"
        time.sleep(0.2)
    return result


def find_free_port(port=0):
    """Return `port`, or any port for 0, if it is free on loopback, and otherwise `None`."""
    try:
        with socket.create_server(("127.0.0.1", port)) as listener:
            return listener.getsockname()[1]
    except OSError:
        return None


class Client(httpx.Client):
    """An HTTP client with the API key of one tenant."""

    def __init__(self, url, api_key):
        headers = {"Authorization": f"Bearer {api_key}"}
        super().__init__(base_url=url, headers=headers, timeout=2 * TIMEOUT_SECONDS)

    def request_json(self, method, path, body=None, **options):
        """Return the JSON response to a request that must succeed."""
        response = self.request(method, path, json=body, **options)
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
        return response.json() if response.content else None

    def get_json(self, path):
        """Return the JSON response to a GET request that must succeed."""
        return self.request_json("GET", path)

    def list_items(self, path):
        """Return the first 1,000 items of a list."""
        return self.get_json(httpx.URL(path).copy_set_param("limit", 1000))["items"]

    def wait_for_job(self, job):
        """Return `job` once it has ended, with any status."""
        job = self.get_json(f"/jobs/{job['id']}?wait={TIMEOUT_SECONDS}")
        assert job["ended_at"], f"The job did not end: {job}"
        return job

    def run_job(self, path, body=None, method="POST", **options):
        """Start a job that must succeed, and return it once it has."""
        job = self.wait_for_job(self.request_json(method, path, body, **options))
        assert job["status"] == "succeeded", job
        return job

    def wait_for_backfills(self):
        """Wait until every rule has matched the stored turns, which needs no worker."""
        wait_until(lambda: all(rule["settled"] for rule in self.list_items("/rules")), "backfills")

    def wait_until_idle(self):
        """Wait until the tenant's jobs, unpaused rules, followers and score mirror are done."""
        for job in self.list_items("/jobs"):
            if not job["ended_at"]:
                self.wait_for_job(job)
        wait_until(self._are_rules_idle, "the rules' queues to empty")
        assert self.get_json(f"/measures?wait={TIMEOUT_SECONDS}")["settled"]
        assert self.get_json(f"/scores/aggregates?wait={TIMEOUT_SECONDS}")["settled"]
        wait_until(lambda: not self.list_items("/scores?langfuse=pending"), "the score mirror")

    def _are_rules_idle(self):
        return all(
            rule["settled"] and (rule["paused"] or not rule["counts"].get("queued"))
            for rule in self.list_items("/rules")
        )


class Deployment:
    """The service on an embedded Postgres in `directory`, with model and Langfuse stubs."""

    def __init__(self, command, directory, exit_stack):
        self.command, self.directory, self._exit_stack = command, directory, exit_stack
        self.log_path = directory / "processes.log"
        self.api_keys, self.clients = {}, {}
        self.is_model_blocked = False
        """While true, requests to the model `blockable` get no response."""
        wait_until(lambda: find_free_port(MODEL_PORT), f"port {MODEL_PORT} to be free")
        self.models = exit_stack.enter_context(ModelStub(self._answer_model_call, port=MODEL_PORT))
        langfuse = exit_stack.enter_context(run_langfuse_stub())
        self.langfuse_projects = {name: langfuse.add_project(name) for name in ("default", "acme")}
        self.url = f"http://127.0.0.1:{find_free_port()}"
        self.application_url = f"http://127.0.0.1:{find_free_port()}"
        config_sections = [
            self.models.build_config("gpt"),
            self.models.build_config("blockable"),
            self.models.build_config("narrow", max_input_tokens=300),
            self.models.build_config("claude", "anthropic"),
            self.models.build_config("jev", "typesafe"),
            f'[endpoints.chat-app]\nurl = "{self.application_url}/evaluation"',
            'secret_env = "ENDPOINT_SECRET"\ntenants = ["*"]',
            langfuse.config,
        ]
        (directory / "config.toml").write_text("\n".join(config_sections))
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(SERVICE_VARIABLE_PREFIXES)
        }
        self.environment |= self.models.env | langfuse.env
        self.environment |= {
            "EVALR_DATA_DIR": str(directory / "data"),
            "EVALR_CONFIG": str(directory / "config.toml"),
            "ENDPOINT_SECRET": ENDPOINT_SECRET,
        }

    def run_command(self, *arguments):
        """Return the output of an `evalr-server` command that must succeed."""
        return self._run_process([*self.command, *arguments])

    def run_postgres_program(self, name, *arguments):
        """Return the output of a client program from the running Postgres's own directory."""
        options = (self.directory / "data/postgres/postmaster.opts").read_text()
        return self._run_process([Path(options.partition(' "')[0]).with_name(name), *arguments])

    @property
    def database_url(self):
        """The URL of the running embedded Postgres."""
        lines = (self.directory / "data/postgres/postmaster.pid").read_text().splitlines()
        return f"postgresql://evalr@/postgres?host={lines[4]}&port={lines[3]}"

    def start_api(self, api_keys):
        """Start the API without a worker, and create a client for each tenant in `api_keys`."""
        port = self.url.rpartition(":")[2]
        process = self._start_service_process("serve", "--no-worker", "--port", port)
        self.api_keys = api_keys
        for tenant, api_key in api_keys.items():
            self.clients[tenant] = self._exit_stack.enter_context(Client(self.url, api_key))
        self._wait_for_server(process, self.clients["default"], "/readyz")

    def start_worker(self):
        """Start a worker, and return its process."""
        return self._start_service_process("worker")

    def start_application(self, wheel_path, tenant):
        """Start `application.py` on a connector wheel as `tenant`, and return a client of it."""
        script_path = Path(__file__).with_name("application.py")
        port = self.application_url.rpartition(":")[2]
        arguments = [port, self.url, self.api_keys[tenant], ENDPOINT_SECRET]
        command = [sys.executable, "-P", script_path, *arguments]
        process = self._start_process(command, PYTHONPATH=str(wheel_path))
        client = self._exit_stack.enter_context(Client(self.application_url, "unused"))
        self._wait_for_server(process, client, "/connector-path")
        return client

    def _run_process(self, command):
        process = subprocess.run(
            command, env=self.environment, cwd=self.directory, capture_output=True, text=True
        )
        assert process.returncode == 0, f"{command}: {process.stderr}"
        return process.stdout

    def _start_service_process(self, *arguments):
        return self._start_process([*self.command, *arguments])

    def _start_process(self, command, **variables):
        with self.log_path.open("ab") as log:
            process = subprocess.Popen(
                command,
                env=self.environment | variables,
                cwd=self.directory,
                stdout=log,
                stderr=log,
            )
        return self._terminate_at_exit(process)

    def _terminate_at_exit(self, process):
        self._exit_stack.callback(process.wait, TIMEOUT_SECONDS)
        self._exit_stack.callback(process.terminate)
        return process

    def _wait_for_server(self, process, client, path):
        def is_ready():
            assert process.poll() is None, self.log_path.read_text()
            try:
                return client.get(path).is_success
            except httpx.TransportError:
                return False

        wait_until(is_ready, f"{client.base_url} to start")

    async def _answer_model_call(self, call):
        """Answer from a hash of the prompt, so that a changed prompt changes the verdicts."""
        while call.model == "blockable" and self.is_model_blocked:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        digest = zlib.crc32(call.prompt.encode())
        stars = digest % 5 + 1
        if call.provider == "typesafe":
            return {"stars": (stars, 0.6 + digest % 4 / 10), "completed": digest % 100 / 100}
        if call.schema is None:
            return "Done."
        values = {"stars": stars, "quality": stars, "completed": digest % 3 > 0, "flaw": None}
        return json.dumps({name: values.get(name, "Fine.") for name in call.schema["properties"]})


class ForkedDeployment(Deployment):
    """A `Deployment` of the current code, whose API and workers come from the fork server."""

    def _start_service_process(self, *arguments):
        return self._terminate_at_exit(ForkedProcess(arguments, self.environment, self.log_path))


@contextmanager
def open_deployment(command, directory, deployment_class=Deployment):
    """Yield a `Deployment`, and stop all of its processes and stubs afterwards."""
    with ExitStack() as exit_stack:
        yield deployment_class(command, directory, exit_stack)
