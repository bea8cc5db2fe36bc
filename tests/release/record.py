"""Records the fixtures of `tests/release` from an installed release.

To record the next release, check out its tag in another directory, run `uv sync` there, and then
run this in the current checkout:

    uv run python -m tests.release.record RELEASE_DIRECTORY

That replaces the files in `fixtures`, so first extend `scenario.py` and `list_requests` to fill the
release's new tables and to read its new routes. The tests fail until both are complete. Never
record from unreleased code to make a test pass: the fixtures are what users already have.

| File                | Content                                                       |
|---------------------|---------------------------------------------------------------|
| `database.dump`     | The output of the release's `backup`, after `scenario.py`     |
| `recording.json.xz` | The release's responses on that backup, and its interfaces    |
| `*.whl`             | The release's connector                                       |

All the data is simulated, and the API keys in the recording are valid only for that backup.
"""

import json
import lzma
import shutil
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import httpx

from tests.release import scenario, stages
from tests.release.deployment import open_deployment
from tests.release.recording import BACKUP_PATH, FIXTURE_DIRECTORY, RECORDING_PATH, find_wheel

MEASURE_QUERY = "now=2100-01-01T00:00:00Z&since=2026-02-28T00:00:00Z&until=2026-03-20T00:00:00Z"
"""`now` must be later than every envelope, including those that the application sends."""
MEASURE_PATHS = [
    "/measures?window=10m&threshold=0.5&agent=ada&",
    "/measures?label=prompt:v2&",
    "/measures?artifact_kind=sim_note&workspace=plans&",
    "/measures/series?tz=Asia/Tokyo&",
    "/measures/series/rows?interval=week&",
    "/measures/series.csv?",
    "/measures/breakdown?by=workspace&",
    "/measures/breakdown?by=agent&",
    "/measures/breakdown?by=artifact_kind&",
    "/measures/breakdown?by=label:prompt&",
    "/measures/corrected?judge=completion&",
    "/measures/threads?outcome=dropped&",
    "/measures/revisions?outcome=rewritten&",
]


class RequestCollector:
    """Collects GET requests for one tenant, following its lists to the resources in them."""

    def __init__(self, client, is_paginated):
        self.client, self.is_paginated, self.paths = client, is_paginated, []

    def add_paths(self, *paths):
        """Add requests that need no pagination."""
        self.paths += paths

    def add_list(self, path):
        """Add a whole list, and its first two small pages if paginated. Return its items."""
        url = httpx.URL(path)
        self.paths.append(str(url.copy_set_param("limit", 1000)))
        if self.is_paginated:
            first_page = url.copy_set_param("limit", 2)
            self.paths.append(str(first_page))
            if cursor := self.client.get_json(first_page)["next_cursor"]:
                self.paths.append(str(first_page.copy_set_param("cursor", cursor)))
        return self.client.list_items(path)


def list_requests(deployment, is_paginated):
    """Return requests, as `TENANT PATH`, that cover every read route.

    Pages and single scores or verdicts are only stable before a worker has run, so they are left
    out unless `is_paginated`.
    """
    requests = []
    for tenant in stages.RESTORED_TENANTS:
        collector = RequestCollector(deployment.clients[tenant], is_paginated)
        collect_catalog(collector)
        collect_logs(collector)
        collect_datasets(collector)
        if tenant == "default":
            collect_measures(collector)
            collect_judges(collector)
            collect_experiments(collector)
        requests += [f"{tenant} {path}" for path in collector.paths]
    return requests


def collect_catalog(collector):
    """Add keys, types, inputs, jobs and the service's status."""
    collector.add_paths("/keys/current", "/healthz", "/readyz", "/status")
    collector.add_list("/keys")
    for path, key in {
        "/feedback-types": "name",
        "/artifact-types": "kind",
        "/inputs": "name",
        "/jobs": "id",
    }.items():
        collector.add_paths(*(f"{path}/{item[key]}" for item in collector.add_list(path)))


def collect_logs(collector):
    """Add workspaces with their turns, contexts and verdicts, and the tenant's scores."""
    for workspace in collector.add_list("/workspaces"):
        path = f"/workspaces/{workspace['id']}"
        collector.add_paths(path)
        collector.add_list(f"{path}/verdicts")
        events = [envelope["event"] for envelope in collector.add_list(f"{path}/events")]
        for turn in collector.add_list(f"{path}/turns")[:4]:
            collector.add_paths(
                f"{path}/turns/{turn['run_id']}",
                f"{path}/context?run_id={turn['run_id']}&input=turn",
                f"{path}/context?thread_id={turn['thread_id']}&input=transcript",
            )
        for event in [event for event in events if event["type"] == "message_posted"][-2:]:
            target = f"thread_id={event['thread_id']}&message_id={event['message_id']}"
            collector.add_paths(f"{path}/context?{target}&input=turn")
        for event in [event for event in events if event["type"] == "artifact_changed"][-3:]:
            artifact_id, version = event["artifact_id"], event["version"]
            collector.add_paths(
                f"{path}/artifacts/{artifact_id}/versions/{version}",
                f"{path}/context?artifact_id={artifact_id}&version={version}&input=artifact",
            )
    collector.add_paths(f"/measures?{MEASURE_QUERY}")
    # Without `wait=0`, these wait for a worker to score the unread envelopes.
    collector.add_paths("/scores/aggregates?wait=0", "/scores/status?wait=0")
    collector.add_list("/scores?superseded=true&wait=0")
    for path in ("/scores", "/verdicts"):
        items = collector.add_list(f"{path}?wait=0")
        if collector.is_paginated:
            collector.add_paths(*(f"{path}/{item['id']}" for item in items[:3]))


def collect_datasets(collector):
    """Add datasets with their versions, examples and exports."""
    for dataset in collector.add_list("/datasets"):
        path = f"/datasets/{dataset['name']}"
        collector.add_paths(path, f"{path}/export?format=jsonl", f"{path}/export?format=csv")
        for version in collector.add_list(f"{path}/versions"):
            collector.add_paths(f"{path}/versions/{version['version']}")
        for example in collector.add_list(f"{path}/examples?split=train")[:1]:
            collector.add_paths(f"{path}/examples/{example['id']}")
    for job in collector.client.list_items("/jobs?kind=erasure&status=succeeded"):
        for dataset in job["result"]["datasets"]:
            collector.add_paths(f"/datasets/{dataset['name']}/versions/{dataset['version']}")


def collect_measures(collector):
    """Add the measures at a fixed `now`, and the reviews."""
    collector.add_paths(*(path + MEASURE_QUERY for path in MEASURE_PATHS))
    collector.add_list(f"/measures/threads?{MEASURE_QUERY}")
    collector.add_list(f"/measures/revisions?{MEASURE_QUERY}")
    for review in collector.add_list("/reviews"):
        collector.add_paths(f"/reviews/{review['id']}")
        collector.add_list(f"/reviews/{review['id']}/items")


def collect_judges(collector):
    """Add judges with their measurements and trainings, and rules with their outcomes."""
    collector.add_paths("/judges/completion/agreement", "/judges/chain/agreement")
    for judge in collector.add_list("/judges"):
        path = f"/judges/{judge['name']}"
        collector.add_paths(f"{path}@{judge['version']}")
        collector.add_list(f"{path}/versions")
        for resource, children in {"measurements": "items", "trainings": "examples"}.items():
            for run in collector.add_list(f"{path}/{resource}"):
                collector.add_paths(f"{path}/{resource}/{run['id']}")
                collector.add_list(f"{path}/{resource}/{run['id']}/{children}")
    for rule in collector.add_list("/rules"):
        collector.add_paths(f"/rules/{rule['name']}")
        path = f"/rules/{rule['name']}/outcomes"
        if rule["name"] == "backfill":  # Its cursors would hold the time of the restore.
            collector.add_paths(f"{path}?limit=1000")
        else:
            collector.add_list(path)


def collect_experiments(collector):
    """Add experiments with their items, and compare the finished ones with `recorded`."""
    ids = {
        experiment["name"]: experiment["id"] for experiment in collector.add_list("/experiments")
    }
    for name, experiment_id in ids.items():
        path = f"/experiments/{experiment_id}"
        collector.add_paths(path)
        items = collector.add_list(f"{path}/items")
        if name in ("remote", "model"):
            comparison_path = f"{path}/comparison?baseline={ids['recorded']}"
            collector.add_paths(
                f"{path}/items/{items[0]['position']}",
                comparison_path,
                f"{comparison_path}&margin=0.1&lower_is_better=brevity.rating",
            )


def choose_trials(client):
    """Return a trial request for each judge, on the longest thread that has tool calls."""
    events = [envelope["event"] for envelope in client.list_items("/workspaces/plans/events")]
    tool_calls = [event for event in events if event["type"] == "tool_called"]
    thread_ids = [event["thread_id"] for event in tool_calls]
    call = max(reversed(tool_calls), key=lambda event: thread_ids.count(event["thread_id"]))
    change = next(event for event in reversed(events) if event["type"] == "artifact_changed")
    targets = {
        "transcript": {"kind": "thread", "thread_id": call["thread_id"]},
        "artifact": {"kind": "artifact"} | {key: change[key] for key in ("artifact_id", "version")},
    }
    turn = {"kind": "turn", "run_id": call["run_id"]}
    trials = {
        name: {"workspace_id": "plans", "target": targets.get(definition.get("input"), turn)}
        for name, definition in scenario.JUDGES.items()
    }
    return trials | {"columns": {"input": {"question": "Où est la gare?"}}}


def record_backup(command, directory):
    """Write the backup, and return what the tests need to know about its content."""
    with open_deployment(command, directory) as deployment:
        scenario.fill_database(deployment, find_wheel())
        deployment.run_command("backup", BACKUP_PATH)
        BACKUP_PATH.chmod(0o644)
        return {
            "backup_time": datetime.now(UTC).isoformat(),
            "api_keys": deployment.api_keys,
            "private_text": scenario.PRIVATE_TEXT,
            "dataset_recipes": scenario.DATASETS,
            "judge_definitions": scenario.JUDGES,
        }


def record_stages(command, directory, api_keys):
    """Restore the backup, and return the release's responses after each stage."""
    with open_deployment(command, directory) as deployment:

        def read_all_routes(is_paginated=False):
            return stages.read_responses(deployment, list_requests(deployment, is_paginated))

        stages.restore_backup(deployment, api_keys)
        client = deployment.clients["default"]
        recording = {"openapi": client.get_json("/openapi.json")}
        recording["restored"] = read_all_routes(is_paginated=True)
        deployment.start_application(find_wheel(), "connected")
        stages.drain_queues(deployment)
        recording["drained"] = read_all_routes()
        stages.rebuild_projections(deployment)
        recording["rebuilt"] = read_all_routes()
        recording["trials"] = choose_trials(client)
        recording["trial_results"] = stages.try_judges(deployment, recording["trials"])
        recording["erasure_result"] = stages.erase_private_thread(deployment)
        recording["erased"] = read_all_routes()
        recording["dataset_builds"] = {
            name: client.run_job("/datasets", recipe | {"name": f"{name}-copy"})["result"]
            for name, recipe in scenario.DATASETS.items()
        }
        return recording


def record_release(release_directory):
    """Replace the fixtures with those of the installed checkout in `release_directory`."""
    programs = release_directory / ".venv/bin"
    command = [programs / "evalr-server"]
    shutil.rmtree(FIXTURE_DIRECTORY, ignore_errors=True)
    build_options = ["--wheel", "--no-create-gitignore", "--out-dir", FIXTURE_DIRECTORY]
    subprocess.run(["uv", "build", *build_options, release_directory / "connector"], check=True)
    interface_script = Path(__file__).with_name("interface.py")
    recording = json.loads(subprocess.check_output([programs / "python", "-P", interface_script]))
    with tempfile.TemporaryDirectory() as directory:
        recording |= record_backup(command, Path(directory))
    with tempfile.TemporaryDirectory() as directory:
        recording |= record_stages(command, Path(directory), recording["api_keys"])
    RECORDING_PATH.write_bytes(lzma.compress(json.dumps(recording).encode(), preset=9))


if __name__ == "__main__":
    record_release(Path(sys.argv[1]).resolve())
