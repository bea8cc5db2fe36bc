"""Contexts, compared with artifactr's own `target_context`."""

import pytest
from artifactr import core
from artifactr.evals import completion_transcript, target_context

from app.inputs.context import build_context_variables
from app.inputs.excerpts import build_context_from_log
from tests.harness.api import assert_problem
from tests.harness.simulation import read_wire_log, simulate_workspace


def iterate_targets(log):
    for envelope in log:
        match event := envelope.event:
            case core.ThreadCreated():
                yield core.ThreadTarget(thread_id=event.thread_id)
            case core.RunStarted(trigger="message"):
                yield core.TurnTarget(run_id=event.run_id)
            case core.MessagePosted(kind="message"):
                ids = event.model_dump(include={"message_id", "thread_id", "run_id"})
                yield core.MessageTarget(**ids)
            case core.ArtifactCreated() | core.ArtifactChanged() | core.ArtifactArchived():
                yield core.ArtifactTarget(artifact_id=event.artifact_id, version=event.version)


def build_query(target):
    return target.model_dump(exclude={"kind"}, exclude_none=True)


def dump_envelopes(envelopes):
    return [envelope.model_dump(mode="json") for envelope in envelopes]


@pytest.mark.parametrize("seed", range(3))
async def test_every_context_equals_the_context_from_artifactr(api, seed):
    workspace = await simulate_workspace(300, seed=seed, skew=True)
    await api.send_envelopes(await read_wire_log(workspace))

    for target in iterate_targets(await workspace.read()):
        actual = await api.get_json(
            "/workspaces/w/context", **build_query(target), input="transcript"
        )
        expected = await target_context(workspace, target)

        assert (actual["seq"], actual["trace_id"]) == (expected.seq, expected.trace_id)
        assert actual["transcript"] == dump_envelopes(expected.transcript)
        assert actual["events"] == dump_envelopes(expected.events)
        assert (actual["thread"] or {}).get("title") == (expected.thread and expected.thread.title)
        assert [
            [artifact[name] for name in ("id", "version", "data", "archived", "actor")]
            for artifact in actual["artifacts"]
        ] == [
            [
                artifact.id,
                artifact.version,
                artifact.data.to_json(),
                artifact.archived,
                artifact.updated_by.model_dump(),
            ]
            for artifact in expected.artifacts
        ]
        assert actual["input"] == completion_transcript(expected).model_dump()
        if revision := expected.revision:
            defaults = {"artifact_id": actual["revision"]["id"], "patch": None}
            actual_revision = defaults | actual["change"]["event"] | actual["revision"]
            assert revision.model_dump(mode="json").items() <= actual_revision.items()
        else:
            assert actual["revision"] is None


async def test_a_log_in_memory_gives_the_same_contexts_as_a_stored_one(api):
    workspace = await simulate_workspace(150, seed=7)
    wire_log = await read_wire_log(workspace)
    await api.send_envelopes(wire_log)

    for target in iterate_targets(await workspace.read()):
        stored_context = await api.get_json("/workspaces/w/context", **build_query(target))
        assert (
            build_context_variables(build_context_from_log(wire_log, target)) | {"input": None}
            == stored_context
        )


async def test_a_context_can_be_read_as_of_an_earlier_seq(api):
    wire_log = await read_wire_log(await simulate_workspace(150, seed=1))
    await api.send_envelopes(wire_log)
    target = core.ThreadTarget(thread_id=wire_log[60]["thread_id"])

    stored_context = await api.get_json("/workspaces/w/context", thread_id=target.thread_id, seq=61)

    assert stored_context == build_context_variables(
        build_context_from_log(wire_log[:61], target)
    ) | {"input": None}


@pytest.mark.parametrize(
    "query",
    [
        {"run_id": "x"},
        {"thread_id": "x"},
        {"thread_id": "thread_1", "message_id": "x"},
        {"artifact_id": "x", "version": 1},
    ],
)
async def test_a_target_that_is_not_in_the_log_is_not_found(api, query):
    await api.send_envelopes(await read_wire_log(await simulate_workspace(20, seed=1)))

    assert "no such" in assert_problem(await api.get("/workspaces/w/context", params=query), 404)


async def test_a_query_must_identify_one_target_of_the_callers_tenant(api, other_api):
    await api.send_envelopes(await read_wire_log(await simulate_workspace(20, seed=1)))

    for query in ("", "artifact_id=a", "run_id=r&artifact_id=a&version=1"):
        assert "name one target" in assert_problem(
            await api.get(f"/workspaces/w/context?{query}"), 422
        )
    assert_problem(await other_api.get("/workspaces/w/context?thread_id=thread_1"), 404)
