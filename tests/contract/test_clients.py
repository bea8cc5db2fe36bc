"""Clients are generated from the served document without warnings, and run the whole workflow."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.contract.example_tenant import THREAD_COUNT, Helpfulness, build_example_log
from tests.contract.manual import PROJECT_ROOT
from tests.contract.operations import list_operations
from tests.harness.prerequisites import require_program

PROGRAM_DIRECTORY = Path(__file__).with_name("client_programs")
TSC_OPTIONS = ["--strict", "--target", "es2022", "--module", "nodenext"]


async def test_generated_python_client_runs_the_workflow(api, document, tmp_path):
    client_directory = generate_client("python", document, tmp_path)
    module_names = {path.stem for path in client_directory.glob("evalr_client/api/*/*.py")}
    assert module_names - {"__init__"} == set(list_operation_ids(document))
    command = [sys.executable, PROGRAM_DIRECTORY / "workflow.py"]
    await assert_workflow_succeeds(api, command, PYTHONPATH=str(client_directory))


async def test_generated_typescript_types_run_the_workflow(api, document, tmp_path):
    require_program("node")
    require_program("npm")
    client_directory = generate_client("typescript", document, tmp_path)
    source_path = shutil.copy(PROGRAM_DIRECTORY / "workflow.ts", client_directory)
    run_command([client_directory / "node_modules/.bin/tsc", *TSC_OPTIONS, source_path])
    await assert_workflow_succeeds(api, ["node", client_directory / "workflow.js"])


def test_operation_ids_are_unique_short_identifiers(document):
    operation_ids = list_operation_ids(document)
    assert len(operation_ids) == len(set(operation_ids))
    assert all(name.isidentifier() and name.count("_") < 4 for name in operation_ids)


def test_schema_names_are_alphanumeric(document):
    assert [name for name in document["components"]["schemas"] if not name.isalnum()] == []


def list_operation_ids(document):
    """Return the id of each operation, including any duplicates."""
    return [operation.spec["operationId"] for operation in list_operations(document)]


def generate_client(language, document, output_directory):
    """Run `openapi/generate`, assert that it prints no warning, and return the client's path."""
    document_path = output_directory / "openapi.json"
    document_path.write_text(json.dumps(document))
    result = run_command(
        [PROJECT_ROOT / "openapi/generate", language, document_path, output_directory]
    )
    output = result.stdout + result.stderr
    assert "warn" not in output.lower()
    assert "⚠" not in output
    return output_directory / language


async def assert_workflow_succeeds(api, command, **variables):
    """Run a client program as the tenant of `api`, and assert the summary that it prints."""
    envelopes = await build_example_log()
    stdin = json.dumps({"schema": Helpfulness.model_json_schema(), "envelopes": envelopes})
    result = run_command(command, stdin, EVALR_URL=api.url, EVALR_API_KEY=api.key, **variables)
    assert json.loads(result.stdout) == {
        "accepted_count": len(envelopes),
        "completion_rate": 0.5,
        "example_count": THREAD_COUNT,
        "is_same_version": True,
        "rating": 4,
        "completed_count": THREAD_COUNT,
        "mean_score": 4,
        "error_code": "not_found",
    }


def run_command(command, stdin="", **variables):
    """Run `command` with additional environment `variables`, and assert that it succeeds."""
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": search_path} | variables
    result = subprocess.run(command, input=stdin, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result
