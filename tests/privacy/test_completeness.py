"""A marker string is written to every kind of field and copied by every feature, then erased."""

import json
import secrets

import pytest
from artifactr import core

from tests.harness.api import assert_problem
from tests.harness.chats import ScriptedThread
from tests.harness.concurrency import wait_until
from tests.harness.datasets import build_dataset, export_dataset, import_file, list_examples
from tests.harness.rules import DISTANT_PAST, put_rule, wait_for_rule
from tests.harness.simulation import Note, Rating, read_wire_log
from tests.privacy.helpers import find_columns_containing, run_command, run_erasure
from tests.stubs.models import Reply

QUOTING_FILTER = "{'a': true}[request]"
"""A CEL filter that fails with an error that quotes the request."""

EXPECTED_COLUMNS = {
    *("envelopes.body", "webhooks.labels", "revisions.data", "revisions.text", "scores.value"),
    *("revisions.proposed_text", "untyped_feedback.feedback", "verdicts.value", "examples.record"),
    *("rule_outcomes.reason", "rule_outcomes.results", "measurement_items.evaluation"),
    *("measurement_items.expected", "measurements.report", "experiment_items.output"),
    *("experiment_items.context", "experiment_verdicts.outcome", "jobs.result", "jobs.error"),
    *("jobs.params", "review_items.value"),
}


async def build_conversation(secret):
    """Build a log in which `secret` is in thread `t` and in an artifact that only `t` follows."""
    chat = await ScriptedThread.create()
    user = chat.user
    await user.create(Note(text=secret), artifact_id="own")
    await user.create(Note(text="For all"), artifact_id="shared")
    await user.commit(core.SetFocus(thread_id="t", artifact_ids=["own", "shared"]))
    await user.commit(core.SetThreadMode(thread_id="t", mode="suggest"))
    agent = await chat.start_turn("run", secret)
    call = {**chat.run, "tool_call_id": "call"}
    await agent.record(core.ToolCalled(**call, tool_name="write", args_summary=secret))
    await agent.record(core.ToolReturned(**call, status="ok", summary=secret))
    await agent.record(core.AppEvent(name="noted", thread_id="t", data=secret))
    for decision in ("accept", "reject"):
        proposal = await agent.create(Note(text=secret), artifact_id=decision, thread_id="t")
        changes = (
            core.diff({"text": secret}, {"text": f"{secret}!"}) if decision == "accept" else None
        )
        response = {"decision": decision, "changes": changes, "reason": secret}
        await user.commit(core.RespondToProposal(proposal_id=proposal.proposal_id, **response))
    await chat.complete_turn(secret)
    for target in (
        core.TurnTarget(run_id="run"),
        core.ThreadTarget(thread_id="t"),
        core.ArtifactTarget(artifact_id="own", version=1),
    ):
        await chat.add_rating(target, 1, comment=secret)
        judge = user.as_actor(core.EvaluatorActor(name="theirs", version="1"))
        value = {"stars": 2, "comment": secret}
        await judge.commit(core.GiveFeedback(feedback_type="rating", target=target, value=value))
    await user.commit(core.CreateThread(thread_id="other"))
    await user.commit(core.SetFocus(thread_id="other", artifact_ids=["shared"]))
    await chat.add_rating(core.ThreadTarget(thread_id="other"), 5, comment="Innocent")
    log = await read_wire_log(user)
    log[0]["event"]["title"] = secret
    unregistered_feedback = {
        "type": "feedback_given",
        "feedback_type": "unregistered",
        "value": {"x": secret},
    }
    unregistered_feedback |= {"target": {"kind": "thread", "thread_id": "t"}, "thread_id": "t"}
    return chat, [
        *log,
        log[0] | {"seq": len(log) + 1, "id": "last", "event": unregistered_feedback},
    ]


async def use_every_feature(api, stub, secret):
    def build_example_line(thread, **metadata):
        record = {"id": thread + str(len(metadata)), "verdict": {"stars": 1}}
        text = secret if thread == "t" else "Innocent"
        return json.dumps(
            record | {"input": {"request": text}, "metadata": {"thread_id": thread, **metadata}}
        )

    def echo_secret(call):
        text = secret if secret in json.dumps(call.body) else "Innocent"
        if "garble" in call.system:
            return f"No JSON for {text}"
        return {"stars": 3, "flaw": None, "comment": text} if call.schema else Reply(text)

    stub.script = echo_secret
    chat, log = await build_conversation(secret)
    await api.register_feedback_types(Rating)
    lines = [
        build_example_line("t", workspace_id="w"),
        build_example_line("t"),
        build_example_line("elsewhere"),
    ]
    await import_file(api, "\n".join(lines), "imported", feedback_type="rating")
    turn = {"workspace_id": "w", **chat.run, "outcome": "completed", "labels": {"said": secret}}
    await api.request_json("POST", "/webhooks/turn-ended", turn | {"envelopes": log})
    judge = {"kind": "llm", "feedback_type": "rating", "model": "wide", "input": "transcript"}
    await api.request_json("PUT", "/judges/echo", judge)
    await api.request_json("PUT", "/judges/garbled", judge | {"instructions": "garble"})
    await api.request_json("PUT", "/judges/columns", judge | {"input": None})
    await put_rule(api, judges=["echo", "garbled"], since=DISTANT_PAST)
    await put_rule(api, "quoting", judges=["echo"], since=DISTANT_PAST, filter=QUOTING_FILTER)
    await api.run_job("/rules/quoting/preview")
    version = (await build_dataset(api, include_evaluators=True))["version"]
    await build_dataset(api, name="skipping", filter=f"thread.id == 'other' || {QUOTING_FILTER}")
    await build_dataset(api, name="turns", feedback_type=None, input="turn")
    request_body = {
        "name": "none",
        "input": "turn",
        "filter": f"{QUOTING_FILTER} && reply == '{secret}'",
    }
    await api.wait_for_job(await api.request_json("POST", "/datasets", request_body))
    for name, dataset in (("echo", "d"), ("garbled", "d"), ("columns", "imported")):
        await api.wait_for_job(
            await api.request_json("POST", f"/judges/{name}/measurements", {"dataset": dataset})
        )
    candidate = {"kind": "model", "model": "wide", "instructions": "Be brief."}
    request_body = {"name": "e", "dataset": "turns", "candidate": candidate, "judges": ["echo"]}
    experiment = (await api.run_job("/experiments", request_body))["resource"]
    assert [await wait_for_rule(api), await wait_for_rule(api, "quoting")] == [{"failed": 1}] * 2
    review = await api.request_json("POST", "/reviews", {"judge": "echo", "size": 1})
    item = (await api.request_json("POST", f"/reviews/{review['id']}/next"))["item"]
    label = {"hold": item["hold"], "value": {"stars": 1, "comment": secret}}
    await api.request_json("PUT", f"/reviews/{review['id']}/items/{item['position']}/label", label)
    assert (await api.get_json("/scores/aggregates", wait=90))["settled"]
    return version, experiment


@pytest.mark.parametrize("scope", ["thread", "workspace", "tenant"])
async def test_no_column_contains_erased_text(server, api, other_api, stub, scope):
    secret, other_secret = f"zq{secrets.token_hex(8)}", f"zq{secrets.token_hex(8)}"
    await other_api.send_envelopes((await build_conversation(other_secret))[1])
    version, experiment = await use_every_feature(api, stub, secret)
    old_export = await export_dataset(api)
    assert EXPECTED_COLUMNS - await find_columns_containing(server, secret) == set()
    other_tenant_columns = await wait_until(
        lambda: find_columns_containing(server, other_secret), lambda columns: len(columns) > 4
    )

    if scope == "tenant":
        status, text = await run_command(server, "tenants", "delete", api.tenant, "--yes")
        assert (status, "Langfuse" in text) == (0, True), text
    else:
        result = await run_erasure(api, "t" if scope == "thread" else None)

    assert await find_columns_containing(server, secret) == set()
    assert await find_columns_containing(server, other_secret) >= other_tenant_columns
    assert secret not in server.log
    if scope == "tenant":
        assert_problem(await api.get("/workspaces"), 401)
        assert await find_columns_containing(server, api.tenant) == set()
        return
    changed = {dataset["name"]: dataset for dataset in result["datasets"]}
    assert changed.keys() >= {"d", "turns", "imported"}
    assert (changed["d"]["version"], "Langfuse" in result["note"]) == (version, True)
    assert result["experiments"] == [experiment.rpartition("/")[2]]
    erased_version_response = await api.get(f"/datasets/d/versions/{version}")
    assert (successor := changed["d"]["successor"]) in assert_problem(
        erased_version_response, 410, "erased"
    )
    assert (
        erased_version_response.json()["successor"]
        == (await api.get_json("/datasets/d"))["version"]
        == successor
    )
    remaining_comments = [example["verdict"]["comment"] for example in await list_examples(api)]
    assert remaining_comments == (["Innocent"] if scope == "thread" else [])
    assert [example["id"] for example in await list_examples(api, "imported")] == ["elsewhere0"]
    assert await api.list_items(f"{experiment}/items") == []
    assert (await api.get_json(experiment))["counts"]["completed"] == 0
    assert await api.list_items("/jobs")
    assert await api.list_items("/reviews")
    await api.post("/datasets/back/import?feedback_type=rating", content=old_export)
    assert await find_columns_containing(server, secret) == set()
