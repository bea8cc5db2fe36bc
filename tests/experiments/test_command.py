"""The `evalr-server experiment` command."""

import asyncio
import json
import signal

import pytest
from starlette.responses import JSONResponse

from app.cli.api_client import ApiClient, CommandError
from tests.experiments.scripted_app import raise_error
from tests.harness.apps import serve_app
from tests.harness.concurrency import wait_until
from tests.harness.datasets import import_prompts
from tests.harness.servers import CLI_COMMAND, build_environment, find_free_port


async def spawn_command(api, arguments):
    """Start the command with space-separated `arguments`, and return its process."""
    env = build_environment(EVALR_URL=api.url, EVALR_API_KEY=api.key)
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    command = [*CLI_COMMAND, "experiment", *arguments.split()]
    return await asyncio.create_subprocess_exec(*command, env=env, **pipes)


async def run_command(api, arguments):
    """Run the command, and return its exit code, standard output and standard error."""
    process = await spawn_command(api, arguments)
    stdout, stderr = await process.communicate()
    return process.returncode, stdout.decode(), stderr.decode()


async def test_command_prints_the_comparison_and_exits_with_the_gates_result(api, scripted_app):
    scripted_app.scripts["new"] = lambda prompt: (
        raise_error("[bold]it\x1b[2J") if prompt == "0" else 2
    )
    await import_prompts(api, 8)
    arguments = "--dataset d --judge echo --baseline scripted/old --candidate scripted/new"
    exit_code, table, progress = await run_command(api, arguments)
    assert exit_code == 1, progress
    row = next(line for line in table.splitlines() if line.startswith("│ echo"))
    expected_cells = "echo quality.rating 7 5 2 -3 -3 to -3 0.0156 0 7 worse"
    assert row.replace("│", " ").split() == expected_cells.split()
    assert "FAILED" in table
    assert "cannot do [bold]it [2J" in table
    assert "8/8" in progress

    [baseline] = await api.list_items("/experiments", name="scripted/old")
    await import_prompts(api, 2)
    exit_code, stdout, _ = await run_command(
        api, f"--baseline {baseline['id']} --candidate scripted/old --json"
    )
    assert (exit_code, json.loads(stdout)["scores"][0]["pairs"]) == (0, 8)


async def test_command_that_cannot_run_prints_one_line_and_exits_with_2(api):
    exit_code, _, stderr = await run_command(
        api, "--dataset nope --judge echo --candidate recorded"
    )
    assert (exit_code, stderr) == (
        2,
        "evalr-server: There is no dataset `nope`. GET /datasets lists them.\n",
    )
    exit_code, _, stderr = await run_command(
        api, f"--candidate recorded --url http://127.0.0.1:{find_free_port()}"
    )
    assert exit_code == 2
    assert "Check EVALR_URL" in stderr


async def test_sigterm_cancels_the_commands_experiment(api, scripted_app):
    scripted_app.scripts["new"] = scripted_app.wait_for_release
    await import_prompts(api, 1)
    process = await spawn_command(api, "--dataset d --judge echo --candidate scripted/new")
    await wait_until(lambda: scripted_app.active_count)
    process.send_signal(signal.SIGTERM)
    await process.communicate()
    assert process.returncode != 0
    [experiment] = await api.list_items("/experiments")
    assert experiment["status"] == "cancelled"


async def test_client_retries_an_unavailable_service_only_after_its_first_response():
    statuses = [503, 200, 503, 200]

    async def send_next_status(scope, receive, send):
        await JSONResponse({"ok": True}, statuses.pop(0))(scope, receive, send)

    async with serve_app(send_next_status) as url:
        with ApiClient(url, "key") as client:
            with pytest.raises(CommandError, match="status 503"):
                await asyncio.to_thread(client.request_json, "GET", "/")
            for _ in range(2):
                assert await asyncio.to_thread(client.request_json, "GET", "/") == {"ok": True}
    assert statuses == []
