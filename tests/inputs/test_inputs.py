"""Built-in and custom inputs."""

from contextlib import aclosing

import pytest
from artifactr import core
from artifactr.evals import target_context

from app.cel.expressions import CelRuntime
from app.inputs.built_in import InputFailed
from app.inputs.definitions import BUILT_IN_INPUTS, Input
from app.inputs.excerpts import build_context_from_log
from tests.harness.api import assert_problem
from tests.harness.chats import ScriptedThread
from tests.harness.simulation import Agenda, Note, read_wire_log, simulate_workspace


async def fetch_input(api, input_name, **target):
    return (await api.get_json("/workspaces/w/context", input=input_name, **target))["input"]


def build_note_text(artifact_id, text):
    return {"id": artifact_id, "kind": "sim_note", "text": text, "archived": False}


async def test_the_turn_input_has_the_request_and_every_action_of_the_agent(api):
    chat = await ScriptedThread.create()
    await chat.user.create(Note(text="Lisbon"), artifact_id="plan")
    await chat.user.commit(core.SetFocus(thread_id="t", artifact_ids=["plan"]))
    await chat.add_turn("r1")
    agent = await chat.start_turn("r2", "Add a city.")
    call = {**chat.run, "tool_call_id": "c"}
    question = core.DeferredRequest(
        tool_call_id="c", tool_name="ask_user", kind="question", args={"question": "Which?"}
    )
    await agent.record(core.ToolCalled(**call, tool_name="search", args_summary="cities"))
    await agent.record(core.ToolReturned(**call, status="error", summary="offline"))
    await agent.record(core.ToolCalled(**call, tool_name="ask_user"))
    await agent.record(core.RunPaused(**chat.run, requests=[question]))
    await chat.user.commit(core.AnswerDeferred(run_id="r2", tool_call_id="c", answer="Porto"))
    await agent.record(core.RunStarted(**chat.run, trigger="resume"))
    await chat.user.post_message("t", "Be brief.")
    await chat.user.post_message("t", "A notice.", kind="notice")
    await agent.commit((await agent.artifact("plan")).edit_text("Lisbon", "Lisbon, Porto"))
    await agent.create(Note(text="Unfollowed"), artifact_id="aside")
    proposed_change = core.CreateArtifact(artifact_id="costs", kind="sim_note", data={"text": "90"})
    await agent.commit(core.ProposeChange(change=proposed_change, rationale="It helps"))
    await chat.complete_turn("Added Porto.")
    await chat.user.commit((await agent.artifact("plan")).edit_text("Porto", "Faro"))
    await chat.add_turn("r3")
    await chat.send_envelopes(api)

    assert await fetch_input(api, "turn", run_id="r2") == {
        "conversation": [
            {"role": "person", "text": "Question of r1"},
            {"role": "agent", "text": "Answer of r1"},
        ],
        "request": "Add a city.",
        "artifacts_before": [build_note_text("plan", "Lisbon")],
        "tool_calls": [
            {"tool": "search", "arguments": "cities", "status": "error", "result": "offline"},
            {"tool": "ask_user", "arguments": "", "status": None, "result": None},
        ],
        "questions": [
            {
                "kind": "question",
                "tool": "ask_user",
                "asked": {"question": "Which?"},
                "answer": "Porto",
                "approved": None,
            }
        ],
        "interjections": [{"role": "person", "text": "Be brief."}],
        "proposals": [
            {
                "action": "create_artifact",
                "artifact_id": "costs",
                "change": {"text": "90"},
                "rationale": "It helps",
            }
        ],
        "artifacts_after": [
            build_note_text("plan", "Lisbon, Porto"),
            build_note_text("aside", "Unfollowed"),
        ],
        "reply": "Added Porto.",
    }
    assert await fetch_input(api, "turn", thread_id="t") == await fetch_input(
        api, "turn", run_id="r3"
    )
    assert await fetch_input(api, "turn", thread_id="t", message_id="say_r2") == await fetch_input(
        api, "turn", run_id="r2"
    )


async def test_the_artifact_input_has_the_request_that_led_to_a_proposal(api):
    chat = await ScriptedThread.create()
    agent = await chat.start_turn("r1", "Draft an agenda.")
    await agent.create(Agenda(points=["Budget"]), artifact_id="a", thread_id="t")
    await chat.complete_turn("Here.")
    await chat.user.commit(core.SetThreadMode(thread_id="t", mode="suggest"))
    agent = await chat.start_turn("r2", "Add hiring.")

    def build_edit(*points, base_version):
        patch = core.diff({}, {"points": list(points)})
        return core.EditArtifact(
            artifact_id="a", base_version=base_version, patch=patch, thread_id="t"
        )

    proposal = await agent.commit(build_edit("Budget", "Hiring", base_version=1))
    await chat.complete_turn("Proposed.")
    await chat.add_turn("r3")
    await chat.user.commit(
        core.RespondToProposal(proposal_id=proposal.proposal_id, decision="accept")
    )
    await chat.user.commit(build_edit("Mine", base_version=2))
    await chat.send_envelopes(api)

    inputs = [
        await fetch_input(api, "artifact", artifact_id="a", version=version)
        for version in (1, 2, 3)
    ]

    assert [(item["request"], item["previous_text"], item["artifact_text"]) for item in inputs] == [
        ("Draft an agenda.", None, "1. Budget"),
        ("Add hiring.", "1. Budget", "1. Budget\n2. Hiring"),
        ("", "1. Budget\n2. Hiring", "1. Mine"),
    ]


async def test_unknown_artifact_text_fails_the_input_but_not_the_context(api):
    chat = await ScriptedThread.create()
    await chat.user.create(Note(text="x"), artifact_id="a")
    wire_log = await read_wire_log(chat.user)
    wire_log[-1]["rendered"] = {"error": "it no longer validates"}
    await api.send_envelopes(wire_log)
    path = "/workspaces/w/context?artifact_id=a&version=1"

    assert (await api.get_json(path))["revision"]["text"] is None
    assert "is unknown" in assert_problem(
        await api.get(f"{path}&input=artifact"), 422, "input_failed"
    )


async def test_a_custom_input_reproduces_the_turn_input_of_the_evalr_guide(api):
    workspace = await simulate_workspace(200, seed=4)
    wire_log = await read_wire_log(workspace)
    await api.send_envelopes(wire_log)
    fields = {
        "messages": 'transcript.map(e, e.actor.kind + ": " + e.event.content)',
        "documents": "artifacts.map(a, a.text)",
    }
    await api.request_json("PUT", "/inputs/guide", {"fields": fields})

    for run_id in {envelope["run_id"] for envelope in wire_log} - {None}:
        context = await target_context(workspace, core.TurnTarget(run_id=run_id))
        assert await fetch_input(api, "guide", run_id=run_id) == {
            "messages": [
                f"{message.actor.kind}: {message.event.content}" for message in context.transcript
            ],
            "documents": [artifact.data.render_for_agent() for artifact in context.artifacts],
        }


@pytest.mark.parametrize(
    ("body", "expected_detail"),
    [
        ({"fields": {"a": "transcrip"}}, "fields.a: is not valid CEL"),
        ({"fields": {"a": "1 +"}}, "fields.a: is not valid CEL"),
        ({"fields": {"a b": "1"}}, "fields.a b: must start with a letter"),
        ({"fields": {"model_dump": "1"}}, "reserves"),
        ({"fields": {}}, "fields"),
        ({"fields": {"a": "1"}, "descriptions": {"b": "B"}}, "descriptions.b"),
    ],
)
async def test_an_input_is_validated_when_it_is_saved(api, body, expected_detail):
    assert expected_detail in assert_problem(await api.put("/inputs/custom", json=body), 422)
    assert_problem(await api.get("/inputs/custom"), 404)


async def test_inputs_are_listed_replaced_and_deleted_by_their_tenant(api, other_api):
    await api.request_json("PUT", "/inputs/custom", {"fields": {"a": "reply"}})
    body = {"fields": {"z": "request", "a": "reply"}, "descriptions": {"z": "What was asked"}}
    await api.request_json("PUT", "/inputs/custom", body)

    inputs = await api.list_items("/inputs", limit=2)

    assert [item["name"] for item in inputs] == ["artifact", "custom", "transcript", "turn"]
    assert inputs[1] == {"name": "custom", "built_in": False, **body}
    assert list(inputs[1]["fields"]) == ["z", "a"]
    assert_problem(await other_api.delete("/inputs/custom"), 404)
    assert_problem(await api.put("/inputs/turn", json=body), 409, "built_in")
    assert_problem(await api.delete("/inputs/turn"), 409, "built_in")
    await api.request_json("DELETE", "/inputs/custom")
    assert_problem(await api.get("/inputs/custom"), 404)


@pytest.mark.parametrize(
    "judge_input",
    [BUILT_IN_INPUTS["artifact"], Input("custom", {"artifact_text": "revision.text"})],
    ids=["built_in", "custom"],
)
async def test_a_batch_has_an_instance_or_a_failure_for_each_context(judge_input):
    chat = await ScriptedThread.create()
    await chat.user.create(Note(text="Lisbon"), artifact_id="plan")
    wire_log = await read_wire_log(chat.user)
    targets = [core.ThreadTarget(thread_id="t"), core.ArtifactTarget(artifact_id="plan", version=1)]
    contexts = [build_context_from_log(wire_log, target) for target in targets]

    async with aclosing(CelRuntime()) as cel:
        failure, instance = await judge_input.build_instances(cel, contexts)

    assert isinstance(failure, InputFailed)
    assert instance.artifact_text == "Lisbon"
