"""Unmeasurable revisions, the clock, `settled` and tenant isolation."""

from datetime import timedelta

import pytest
from artifactr import core

from app.measures.text_difference import compute_share_changed
from tests.harness.api import assert_problem
from tests.harness.simulation import START_TIME, Agenda, Clock, Note, open_workspace, read_wire_log

AGENT = core.AgentActor(thread_id="t", run_id="r")


async def build_rewrite_log(*pairs):
    """Return a log in which, for worker pair, an agent writes `before` and a person `after`."""
    workspace = await open_workspace()
    await workspace.commit(core.CreateThread(thread_id="t"))
    for before, after in pairs:
        created = await workspace.as_actor(AGENT).create(before)
        patch = core.diff(before.to_json(), after.to_json())
        await workspace.commit(
            core.EditArtifact(artifact_id=created.artifact_id, base_version=1, patch=patch)
        )
    return await read_wire_log(workspace)


async def measure_rewrites(api, log, **params):
    """Send `log`, and return the numbers of measured, rewritten and unmeasured revisions."""
    await api.send_envelopes(log)
    rewrites = (await api.get_json("/measures", wait=90, **params))["rewrites"]
    return rewrites["agent_revisions"], rewrites["rewritten"], rewrites["unmeasured"]


SIMPLE_REWRITE = (Note(text="one"), Note(text="something else"))


async def test_empty_tenant_has_null_rates(api):
    measures = await api.get_json("/measures")
    assert (measures["settled"], measures["as_of"]) == (True, None)
    assert measures["drop_off"]["rate"] is measures["rewrites"]["interval"] is None


@pytest.mark.parametrize(
    "ops",
    [
        [{"op": "replace", "path": "/nowhere/0", "value": 1}],
        [{"op": "replace", "path": "", "value": 1}],
        [{"op": 5}],
        [{"op": "copy", "from": "", "path": f"/{number}"} for number in range(60)],
    ],
)
async def test_invalid_patch_is_unmeasured_and_later_revisions_are_measured(api, ops):
    log = await build_rewrite_log(SIMPLE_REWRITE, SIMPLE_REWRITE)
    log[2] |= {
        "rendered": None,
        "event": log[2]["event"] | {"patch": {"kind": "json_patch", "ops": ops}},
    }
    assert await measure_rewrites(api, log) == (1, 1, 1)


async def test_version_with_a_rendering_error_is_unmeasured(api):
    log = await build_rewrite_log(SIMPLE_REWRITE, SIMPLE_REWRITE)
    log[1]["rendered"] = {"error": "It no longer validates"}
    assert await measure_rewrites(api, log) == (1, 1, 1)


@pytest.mark.parametrize("unrendered_index", [1, 2])
async def test_custom_rendering_is_not_compared_with_an_assumed_one(api, unrendered_index):
    log = await build_rewrite_log((Agenda(points=["a" * 50]), Agenda(points=["a" * 51])))
    del log[unrendered_index]["rendered"]
    assert await measure_rewrites(api, log) == (0, 0, 1)


async def test_pathological_text_is_unmeasured(api):
    log = await build_rewrite_log(
        (Note(text="a" * 50_000), Note(text="ab" * 25_000)), SIMPLE_REWRITE
    )
    assert await measure_rewrites(api, log) == (1, 1, 1)


def test_comparison_limits_allow_realistic_documents():
    before, after = (
        " ".join(str(index * step % 9973) for index in range(16_000)) for step in (7, 11)
    )
    assert 0.2 < compute_share_changed(before, after) < 1
    assert compute_share_changed(r"x\index" * 5000, r"x\index" * 5001) is None
    assert compute_share_changed("x" * 1_000_001, "") is None


async def test_clock_is_when_the_log_was_last_complete(api, server):
    clock = Clock()
    workspace = await open_workspace(clock=clock)
    await workspace.commit(core.CreateThread(thread_id="t"))
    await workspace.as_actor(AGENT).post_message("t", "Anything else?")
    await api.send_envelopes(await read_wire_log(workspace))
    delivered_at = START_TIME + timedelta(minutes=1)
    await server.fetch_rows(
        "UPDATE workspaces SET complete_at = $2 WHERE tenant = $1", api.tenant, delivered_at
    )
    measures = await api.get_json("/measures", wait=90)
    assert (measures["drop_off"]["pending"], measures["as_of"]) == (1, "2026-03-01T00:01:00Z")

    await api.request_json("POST", "/check-ins", {"workspaces": [{"id": "w", "head_seq": 2}]})
    assert (await api.get_json("/measures"))["drop_off"]["dropped"] == 1
    assert "newest envelope" in assert_problem(await api.get("/measures?now=2026-02-28"), 422)


async def test_measures_are_not_settled_until_a_worker_has_processed_the_log(launch_server):
    with launch_server(with_worker=False) as server:
        async with server.create_client() as api:
            await api.send_envelopes(await build_rewrite_log(SIMPLE_REWRITE))
            assert not (await api.get_json("/measures", wait=0.1))["settled"]
            status = await api.get_json("/status")
            assert status["workers"] == []
            assert {"name": "measures", "envelopes": 3, "workspaces": 1} in status["followers"]
            server.start_worker()
            measures = await api.get_json("/measures", wait=90)
            assert (measures["settled"], measures["rewrites"]["rewritten"]) == (True, 1)
            assert [worker["alive"] for worker in (await api.get_json("/readyz"))["workers"]] == [
                True
            ]


async def test_measures_exclude_other_tenants(api, other_api):
    await measure_rewrites(api, await build_rewrite_log(SIMPLE_REWRITE))
    assert (await other_api.get_json("/measures"))["rewrites"]["agent_revisions"] == 0
    assert_problem(await other_api.get("/measures?workspace=w"), 404)
