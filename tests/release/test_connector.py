"""The released connector works with the current service, and the current one keeps its API."""

from pathlib import Path

import pytest

from evalr_connector import Judge
from tests.release.application import rate_reply
from tests.release.deployment import wait_until
from tests.release.interface import describe_connector
from tests.release.recording import assert_no_differences, find_differences, find_wheel


@pytest.fixture(scope="module")
def connected_client(deployment, application, drained_responses):
    """A client of the application's tenant, which has one live turn and a remote judge."""
    assert Path(application.get_json("/connector-path")).is_relative_to(find_wheel())
    application.request_json("POST", "/turns?thread_id=connected")
    application.request_json("POST", "/flush")
    client = deployment.clients["connected"]
    judge = {"kind": "remote", "endpoint": "chat-app", "name": "rate_reply"}
    client.request_json(
        "PUT", "/judges/brief", judge | {"feedback_type": "brevity", "input": "turn"}
    )
    return client


def test_released_connector_sends_types_history_and_turns(application, connected_client):
    connected_client.get_json("/artifact-types/release_memo")
    application.request_json("POST", "/flush")
    stored_log = connected_client.list_items("/workspaces/live/events")
    assert_no_differences(find_differences(application.get_json("/log"), stored_log))
    turns = connected_client.list_items("/workspaces/live/turns")
    labels_by_thread = {turn["thread_id"]: turn["labels"] for turn in turns}
    assert labels_by_thread == {"history": {}, "connected": {"prompt": "v1"}}
    memo = connected_client.get_json("/workspaces/live/artifacts/memo/versions/1")
    assert memo["text"] == "Pack boots"


def test_released_connector_writes_back_a_remote_judges_verdicts(application, connected_client):
    rule = {"judges": ["brief"], "since": "2000-01-01"}
    connected_client.request_json("PUT", "/rules/brief", rule)
    wait_until(
        lambda: len(connected_client.list_items("/verdicts?write_back=written")) == 2,
        "both verdicts to be written back",
    )
    feedback = [
        (envelope["actor"]["name"], envelope["event"]["value"])
        for envelope in application.get_json("/log")
        if envelope["event"]["type"] == "feedback_given"
    ]
    assert feedback == [("brief", {"rating": 5})] * 2


def test_released_connector_replays_turns_on_a_remote_candidate(connected_client):
    connected_client.run_job("/datasets", {"name": "turns", "input": "turn"})
    candidate = {"kind": "remote", "endpoint": "chat-app", "name": "verbose"}
    experiment = {"name": "replay", "dataset": "turns", "candidate": candidate, "judges": ["brief"]}
    job = connected_client.run_job("/experiments", experiment)
    expected_item = {
        "status": "completed",
        "output": {"message": "Here is the plan, with far more detail than was requested."},
        "verdicts": [{"value": {"rating": 1}}],
    }
    items = connected_client.list_items(f"{job['resource']}/items")
    assert_no_differences(find_differences([expected_item] * 2, items))


def test_current_connector_keeps_the_released_names_and_signatures(recording):
    released, current = recording["connector"], describe_connector()
    assert_no_differences(find_differences(released, current))
    new_required_parameters = [
        f"{name}({parameter})"
        for name, signature in released.items()
        for parameter, description in current[name]["parameters"].items()
        if parameter not in signature["parameters"] and "default" not in description
    ]
    assert new_required_parameters == []


def test_current_connector_gives_a_function_the_released_version(recording):
    [judge] = recording["restored"]["default /judges/remote/versions?limit=1000"]["body"]["items"]
    assert Judge(rate_reply).version == judge["pins"]["remote_version"]
