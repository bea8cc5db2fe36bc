"""The command `evalr-server demo`, run as a child process."""

import re
import signal
import socket
import subprocess

import httpx
import psutil
import pytest

from tests.harness.servers import (
    CLI_COMMAND,
    PROCESS_TIMEOUT_SECONDS,
    build_environment,
    find_free_port,
)


@pytest.fixture
def demo_launcher(tmp_path):
    """A function that starts the demo with the given options. It must leave no directory behind."""
    # The demo must ignore this setting. Nothing listens on the port.
    settings = {"EVALR_DATABASE_URL": f"postgresql://127.0.0.1:{find_free_port()}/real"}
    environment = build_environment(TMPDIR=str(tmp_path), **settings)
    processes = []

    def start_demo(*options):
        process = subprocess.Popen(
            [*CLI_COMMAND, "demo", *options],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        processes.append(process)
        return process

    yield start_demo
    for process in processes:
        process.terminate()
        process.wait(PROCESS_TIMEOUT_SECONDS)
    assert list(tmp_path.glob("evalr-demo-*")) == []


def read_sign_in_link(process):
    """Return the service's URL and the API key from the demo's sign-in link."""
    link_line = next(line for line in process.stdout if line.startswith("Dashboard: "))
    return re.fullmatch(r"Dashboard: (http://127\.0\.0\.1:\d+)/#key=(\S+)\n", link_line).groups()


def test_demo_prints_each_step_and_discloses_the_simulation(demo_launcher):
    process = demo_launcher("--exit", "--visits=3")
    output = process.communicate(timeout=5 * PROCESS_TIMEOUT_SECONDS)[0]
    assert process.returncode == 0, output
    assert "Its people and its agent are simulated" in output
    v1_drop_off, v2_drop_off = map(int, re.findall(r"prompt v[12]: drop-off (\d+)%", output))
    assert v2_drop_off > v1_drop_off
    assert int(re.search(r"agreement of (\d+)%", output)[1]) > 60
    assert "v2 does not pass" in output
    assert "a live turn in" in output
    assert output.endswith("That is the whole loop.\n")


def test_sign_in_link_has_a_valid_key_and_sigint_stops_all_child_processes(demo_launcher):
    process = demo_launcher()
    url, key = read_sign_in_link(process)
    headers = {"Authorization": f"Bearer {key}"}
    response = httpx.get(f"{url}/measures", headers=headers, timeout=PROCESS_TIMEOUT_SECONDS)
    assert response.status_code == 200
    children = psutil.Process(process.pid).children(recursive=True)
    assert children
    process.send_signal(signal.SIGINT)
    output = process.communicate(timeout=PROCESS_TIMEOUT_SECONDS)[0]
    assert (process.returncode, "Traceback" in output) == (0, False), output
    assert [child for child in children if child.is_running()] == []


def test_port_in_use_exits_with_an_error_that_names_the_port(demo_launcher):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        port = occupied_socket.getsockname()[1]
        process = demo_launcher(f"--port={port}")
        output = process.communicate(timeout=PROCESS_TIMEOUT_SECONDS)[0]
    assert process.returncode == 1
    assert f"cannot listen on 127.0.0.1:{port}" in output
