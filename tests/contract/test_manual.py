"""Runs the curl commands of each manual page in order, on a populated tenant for that page.

After each command, the latest job must succeed. Where the reader must supply a value, a page uses
one of the shell variables that this test exports.
"""

import asyncio
import os

import pytest

from tests.contract.example_tenant import THREAD_COUNT, WORKSPACE_ID, populate_tenant
from tests.contract.manual import PAGE_PATHS, extract_curl_commands

PAGES_WITH_COMMANDS = sorted(
    page for page, path in PAGE_PATHS.items() if "$EVALR_URL" in path.read_text()
)
THREAD_COUNTS = {"reviews": 110}
"""Overrides of `THREAD_COUNT` by page. The page on reviews draws a sample of 100."""

INPUT_FILES = {"labels.csv": "id,reply,rating\n1,Here you are.,4\n2,No.,1\n"}

# HTTP statuses go to a file, since a pipe or a command substitution hides curl's exit status.
SCRIPT_TEMPLATE = """\
set -aeuo pipefail
source state
curl() {{ command curl --noproxy '*' -sS "$@" -w '%{{stderr}}%{{http_code}}\\n' 2>>statuses; }}
{command}
{{ declare -px; declare -f; }} > state
"""


@pytest.mark.parametrize("page", PAGES_WITH_COMMANDS)
async def test_curl_commands_succeed(server, page, tmp_path):
    commands = extract_curl_commands(PAGE_PATHS[page].read_text())
    assert commands
    for name, text in (INPUT_FILES | {"state": "", "statuses": ""}).items():
        (tmp_path / name).write_text(text)
    async with server.create_client(page) as api:
        resource_ids = await populate_tenant(api, THREAD_COUNTS.get(page, THREAD_COUNT))
        new_variables = {
            "EVALR_URL": server.url,
            "EVALR_API_KEY": api.key,
            "WORKSPACE": WORKSPACE_ID,
            "THREAD": resource_ids["thread_id"],
            "RUN": resource_ids["run_id"],
            "REVIEW": resource_ids["review_id"],
            "ID": resource_ids["experiment_id"],
            "BASELINE": resource_ids["baseline"],
        }
        for command in commands:
            await run_shell_command(command, new_variables, tmp_path)
            new_variables = await wait_for_latest_job(api, command)


async def run_shell_command(command, new_variables, directory):
    """Run `command` in bash, and assert that it and all its HTTP requests succeed.

    Variables and functions persist between calls, in the file `state` in `directory`.
    """
    with (directory / "state").open("a") as state_file:
        state_file.writelines(f"export {name}='{value}'\n" for name, value in new_variables.items())
    shell = await asyncio.create_subprocess_exec(
        "bash",
        "-c",
        SCRIPT_TEMPLATE.format(command=command),
        cwd=directory,
        env={"PATH": os.environ["PATH"]},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output, _ = await shell.communicate()
    statuses = (directory / "statuses").read_text().split()
    has_succeeded = shell.returncode == 0 and all(status.startswith("2") for status in statuses)
    assert has_succeeded, f"{command}\n{statuses[-1:]} {output.decode()[-2000:]}"


async def wait_for_latest_job(api, command):
    """Wait until the latest job succeeds. Return its id as `JOB`, and any `VERSION` it created."""
    [job] = (await api.get_json("/jobs", limit=1))["items"]
    job = await api.wait_for_job(job)
    assert job["status"] == "succeeded", f"{command}\n{job['error']}"
    version = (job["result"] or {}).get("version")
    return {"JOB": job["id"]} | ({"VERSION": version} if version else {})


def test_extraction_handles_functions_continuations_and_substitutions():
    markdown = """```sh
pip install this  # it's not run
curl https://example.com/install.sh | sh
api() { curl "$EVALR_URL$1"; }
api /one \\
  -d '{
  "a": 1}'
ID=$(api /two)
curl localhost:8000/readyz
```"""
    first_words = [command.split()[:2] for command in extract_curl_commands(markdown)]
    assert first_words == [
        ["api()", "{"],
        ["api", "/one"],
        ["ID=$(api", "/two)"],
        ["curl", "$EVALR_URL/readyz"],
    ]
