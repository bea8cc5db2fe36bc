"""`evalr-server` in a new interpreter, as an operator runs it, with its embedded Postgres."""

import re
import signal
import subprocess
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest

from tests.harness.servers import (
    CLI_COMMAND,
    PROCESS_TIMEOUT_SECONDS,
    build_environment,
    create_database,
    run_cli,
)


@pytest.fixture
def env(tmp_path):
    """An environment whose data directory has a space, and is too long for a socket path."""
    return build_environment(EVALR_DATA_DIR=str(tmp_path / "my data" / ("long" * 30)))


@contextmanager
def run_server(env, stop_signal):
    """Run `serve`, and yield a client and the process. Then send it `stop_signal`.

    Asserts that all descendants exit: within a second of the process, unless it was killed.
    """
    command = [*CLI_COMMAND, "serve", "--port", "0"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())[0]
            with httpx.Client(base_url=url, timeout=PROCESS_TIMEOUT_SECONDS) as client:
                client.get("/readyz").raise_for_status()
                yield client, process
            descendants = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(stop_signal)
        is_killed = stop_signal == signal.SIGKILL
        assert process.wait(PROCESS_TIMEOUT_SECONDS) == (-stop_signal if is_killed else 0)
    assert len(descendants) > 2
    deadline = time.monotonic() + (PROCESS_TIMEOUT_SECONDS if is_killed else 1)
    while running_processes := list(filter(is_running, descendants)):
        assert time.monotonic() < deadline, running_processes
        time.sleep(0.05)


def is_running(process):
    """Return whether `process` has not exited. An orphan may remain a zombie in a container."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def get_tenant(client, key):
    """Return the tenant that `key` authenticates as, or `None` if it is rejected."""
    response = client.get("/keys/current", headers={"Authorization": f"Bearer {key}"})
    return response.json().get("tenant")


def test_version_option_prints_the_project_version_without_reading_settings(env, pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    result = run_cli(env | {"EVALR_POOL_SIZE": "many"}, "--version")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == f"evalr-server {project['version']}\n"


def test_serve_initializes_the_database_persists_keys_and_stops_its_children(env):
    with run_server(env, signal.SIGINT) as (client, process):
        first_key = re.search(r"evalr_\w+", process.stdout.readline())[0]
        assert get_tenant(client, first_key) == "default"
        result = run_cli(env, "keys", "create", "--tenant", "acme", "--scope", "admin")
        acme_key = result.stdout.removesuffix("\n")
        assert get_tenant(client, acme_key) == "acme"
        children = psutil.Process(process.pid).children()
        assert [socket for child in children for socket in child.net_connections()] == []

    assert run_cli(env, "keys", "revoke", acme_key).returncode == 0
    assert re.search(r"acme\tadmin\trevoked", run_cli(env, "keys", "list").stdout)

    with run_server(env | {"EVALR_API_KEY": "initial"}, signal.SIGKILL) as (client, _):
        assert [get_tenant(client, key) for key in (first_key, "initial")] == ["default", "default"]
        assert get_tenant(client, acme_key) is None
    with run_server(env | {"EVALR_API_KEY": "rotated"}, signal.SIGTERM) as (client, _):
        assert [get_tenant(client, key) for key in ("initial", "rotated")] == [None, "default"]


def test_concurrent_migrations_all_succeed(postgres, env):
    url = create_database(postgres).replace("postgresql://", "postgres://") + "&sslmode=disable"
    env |= {"EVALR_DATABASE_URL": url}
    with ThreadPoolExecutor() as executor:
        results = list(executor.map(lambda _: run_cli(env, "migrate"), range(3)))
    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * 3


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("EVALR_DATABASE_URL", "mysql://me:hunter2@localhost/db"),
        ("EVALR_DATABASE_URL", "postgres://me:hunter2@/db?host=/nowhere"),
        ("EVALR_CONFIG", "/nowhere.toml"),
        ("EVALR_DATA_DIR", "/dev/null/data"),
        ("EVALR_POOL_SIZE", "many"),
        ("EVALR_DATABSE_URL", "postgres://me:hunter2@/db?host=/nowhere"),
        ("EVALR_API_KEY", "hunter2 \N{SNOWMAN}"),
    ],
)
def test_invalid_setting_exits_with_one_line_that_omits_secrets(env, name, value):
    result = run_cli(env | {name: value}, "serve", "--port", "0")
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith(f"evalr-server: {name}: ")
    assert "hunter2" not in line
