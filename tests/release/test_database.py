"""A database that the release wrote gives the release's responses at every stage."""

import re
from datetime import datetime

from tests.release.recording import BACKUP_PATH, assert_no_differences, find_differences

UNUSED_TABLES = {"pgqueuer_schedules"}
"""pgqueuer creates it for a feature that the release never calls."""

JOB_KINDS = {
    "dataset_build",
    "dataset_import",
    "dataset_sync",
    "erasure",
    "experiment",
    "experiment publication",
    "measurement",
    "resend_scores",
    "reset",
    "rule_preview",
    "training",
}
MESSAGE_KEYS = {"description", "detail", "langfuse_error", "last_error", "note", "notes", "reason"}
"""Sentences under these keys are for people, and may be reworded."""
STATUS_KEYS = {"followers", "lag", "live_lag", "migration", "oldest_queued_age", "workers"}
"""Their values depend on the time of the request, or on the running version."""
TIMING_KEYS = {"latency", "mean_latency", "mean_latency_interval", "p50_latency", "p95_latency"}
"""Their values differ between any two runs of a worker."""
COMPLETION_ORDERED_LIST = re.compile(r"/(verdicts|scores|outcomes)\?")
"""Lists whose order depends on which of a worker's concurrent evaluations ends first."""
TURN_REQUEST = re.compile(r"/workspaces/\w+/turns/")
TIMESTAMP_PATTERN = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)")


def mask_values(value, masked_keys, backup_time, key=None):
    """Return `value` with `...` for `masked_keys`, messages and timestamps after `backup_time`."""
    if key in masked_keys:
        return ...
    if isinstance(value, dict):
        return {
            name: mask_values(item, masked_keys, backup_time, name) for name, item in value.items()
        }
    if isinstance(value, list):
        return [mask_values(item, masked_keys, backup_time, key) for item in value]
    if isinstance(value, str):
        if key in MESSAGE_KEYS and " " in value:
            return ...
        if TIMESTAMP_PATTERN.fullmatch(value) and datetime.fromisoformat(value) > backup_time:
            return ...
    return value


def sort_items(items):
    """Return `items` sorted by their ids, and without their positions in the verdict feed."""
    id_keys = ("id", "workspace_id", "thread_id", "run_id")
    items = sorted(items, key=lambda item: [str(item.get(key)) for key in id_keys])
    return [item | {"position": None} for item in items]


def normalize_order(responses):
    """Return `responses` with every completion-ordered list sorted."""
    normalized = {}
    for request, response in responses.items():
        body = response["body"]
        if response["status"] == 200 and COMPLETION_ORDERED_LIST.search(request):
            body = {"items": sort_items(body["items"])}
        elif response["status"] == 200 and TURN_REQUEST.search(request):
            body = body | {"verdicts": sort_items(body["verdicts"])}
        normalized[request] = response | {"body": body}
    return normalized


def assert_same_responses(recording, stage, responses):
    """Compare `responses` with those recorded for `stage`, apart from the masked values."""
    expected, masked_keys = recording[stage], STATUS_KEYS
    if stage != "restored":
        expected, responses = normalize_order(expected), normalize_order(responses)
        masked_keys = STATUS_KEYS | TIMING_KEYS
    expected = mask_values(expected, masked_keys, datetime.fromisoformat(recording["backup_time"]))
    assert_no_differences(find_differences(expected, responses))


def test_backup_has_rows_in_every_table(deployment):
    script = deployment.run_postgres_program("pg_restore", "--file=-", BACKUP_PATH)
    tables = set(re.findall(r"^CREATE (?:UNLOGGED )?TABLE \w+\.(\w+)", script, re.MULTILINE))
    filled_tables = set(re.findall(r"^COPY \w+\.(\w+) .*\n(?!\\\.)", script, re.MULTILINE))
    assert tables - filled_tables == UNUSED_TABLES


def test_backup_has_queued_turns_and_a_queued_job_of_every_kind(recording):
    responses = recording["restored"]
    jobs = [
        job
        for tenant in ("default", "acme")
        for job in responses[f"{tenant} /jobs?limit=1000"]["body"]["items"]
    ]
    assert {job["kind"] for job in jobs if job["status"] == "queued"} == JOB_KINDS
    running_kinds = {job["kind"] for job in jobs if job["status"] == "running"}
    assert running_kinds == {"erasure", "experiment", "measurement"}
    assert responses["default /rules/interrupted"]["body"]["counts"]["queued"] > 0


def test_recording_covers_every_read_route(recording):
    successful_paths = [
        request.split(" ")[1].partition("?")[0]
        for request, response in recording["restored"].items()
        if response["status"] == 200
    ]
    uncovered_routes = [
        route
        for route, operations in recording["openapi"]["paths"].items()
        if "get" in operations
        and not any(re.fullmatch(re.sub(r"{\w+}", "[^/]+", route), p) for p in successful_paths)
    ]
    assert uncovered_routes == []


def test_restored_backup_gives_the_released_responses(recording, restored_responses):
    assert_same_responses(recording, "restored", restored_responses)


def test_queued_jobs_and_turns_give_the_released_results(recording, drained_responses):
    assert_same_responses(recording, "drained", drained_responses)


def test_rebuild_gives_the_released_responses(recording, rebuilt_responses):
    assert_same_responses(recording, "rebuilt", rebuilt_responses)


def test_erasure_gives_the_released_result_and_responses(recording, erasure):
    expected_result = recording["erasure_result"] | {"note": ...}
    assert_no_differences(find_differences(expected_result, erasure["result"]))
    assert_same_responses(recording, "erased", erasure["responses"])


def test_erasure_removes_the_text_from_every_table(deployment, recording, erasure):
    private_text = recording["private_text"]
    backup = deployment.run_postgres_program("pg_restore", "--file=-", BACKUP_PATH)
    assert backup.count(private_text) > 0
    database = deployment.run_postgres_program("pg_dump", deployment.database_url)
    assert database.count(private_text) == 0
    assert database.count(private_text.encode().hex()) == 0  # In a `bytea` column.
