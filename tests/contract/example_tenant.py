"""A tenant with one resource of each kind, named as in the OpenAPI examples and the manual."""

import asyncio
from datetime import UTC, datetime
from typing import Annotated

from artifactr import core
from artifactr.agent import ArtifactWorkspace, Session, function_model
from artifactr.evals import TaskCompletion
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, Field
from pydantic_ai import Agent, ModelResponse, TextPart

from evalr_connector import Candidate
from tests.harness.concurrency import wait_until
from tests.harness.endpoints import create_endpoint_app
from tests.harness.simulation import Clock, Note, open_workspace, read_wire_log

WORKSPACE_ID = "trips"
THREAD_COUNT = 24
PRIVATE_TEXT = "a trip to Ouagadougou"
"""Part of every user message. No response to another tenant may contain it."""

TURN_FEEDBACK = {"feedback_type": "helpfulness", "input": "turn"}
THREAD_FEEDBACK = {"feedback_type": "task_completion", "input": "transcript"}


class Helpfulness(core.Feedback, name="helpfulness", targets={"turn"}):
    """A rating of one turn."""

    rating: Annotated[int, Field(ge=1, le=5)]


class ReplyInput(BaseModel):
    """The input of the remote judge."""

    reply: str | None


def rate_brevity(turn: ReplyInput) -> Helpfulness:
    """Rate a reply 5 if it has fewer than 100 characters, and otherwise 1."""
    return Helpfulness(rating=5 if len(turn.reply or "") < 100 else 1)


def create_chat_app():
    """Return the endpoint `chat-app`: a remote judge, two candidates and a redirect to them."""

    def generate_response(*_):
        return ModelResponse(parts=[TextPart("Here is a plan for the three days.")])

    tools = ArtifactWorkspace([Note])
    agent = Agent(function_model(generate_response), deps_type=Session[None], capabilities=[tools])
    candidate = Candidate(agent, app=None, types=[Note])
    app = create_endpoint_app(
        judges=[rate_brevity], candidates={"current": candidate, "new-prompt": candidate}
    )
    app.get("/moved/")(lambda: RedirectResponse("/evaluation/"))
    return app


async def build_example_log(thread_count=THREAD_COUNT):
    """Return the envelopes of simulated threads. The thread `tN` has one rated turn, `run_N`."""
    workspace = await open_workspace(WORKSPACE_ID, Clock(datetime(2026, 11, 30, tzinfo=UTC)))
    await workspace.commit(core.CreateArtifact(artifact_id="plan", kind="sim_note", data={}))
    for number in range(1, thread_count + 1):
        thread_id, run_id = f"t{number}", f"run_{number}"
        ids = {"thread_id": thread_id, "run_id": run_id}
        await workspace.commit(core.CreateThread(thread_id=thread_id, title="A trip"))
        await workspace.post_message(thread_id, f"Plan {PRIVATE_TEXT}", message_id=f"m{number}")
        agent = workspace.as_actor(core.AgentActor(**ids, name="planner"))
        await agent.record(core.RunStarted(**ids, message_ids=(f"m{number}",)))
        await agent.post_message(thread_id, "Here you are." * number)
        await agent.record(core.RunEnded(**ids, status="completed"))
        rating = Helpfulness(rating=number % 5 + 1)
        await _give_feedback(workspace, rating, core.TurnTarget(run_id=run_id))
        completion = TaskCompletion(completed=number % 2 == 0, quality=3)
        await _give_feedback(workspace, completion, core.ThreadTarget(thread_id=thread_id))
    return await read_wire_log(workspace)


async def _give_feedback(workspace, feedback, target):
    value = feedback.model_dump(mode="json")
    await workspace.commit(
        core.GiveFeedback(feedback_type=feedback.feedback_type, target=target, value=value)
    )


async def populate_tenant(api, thread_count=THREAD_COUNT):
    """Create the resources, and return an existing value for each parameter that identifies one.

    A key is the parameter's name. If several resources use that name, the first segment of the
    path precedes it, as in `judges name`.
    """
    await api.register_feedback_types(Helpfulness)
    await api.request_json("PUT", "/artifact-types/sim_note", {"schema": Note.model_json_schema()})
    await api.request_json("PUT", "/inputs/prompt", {"fields": {"prompt": "request"}})
    await api.send_envelopes(await build_example_log(thread_count))
    length_judge = {"kind": "expression", "fields": {"rating": "size(reply) > 20 ? 5 : 2"}}
    for name in ("helpfulness", "helpful", "quick", "careful"):
        await api.request_json("PUT", f"/judges/{name}", TURN_FEEDBACK | length_judge)
    llm_judge = {"kind": "llm", "model": "small"}
    await api.request_json("PUT", "/judges/completion", THREAD_FEEDBACK | llm_judge)
    backfill = {"since": "2000-01-01", "write_back": False}
    await api.request_json("PUT", "/rules/helpful", backfill | {"judges": ["helpfulness"]})
    thread_rule = {"judges": ["completion"], "on": "thread", "quiet_for": 0}
    await api.request_json("PUT", "/rules/completion", backfill | thread_rule)
    dataset_job, *_ = await asyncio.gather(
        api.run_job("/datasets", TURN_FEEDBACK | {"name": "rated-turns"}),
        api.run_job("/datasets", THREAD_FEEDBACK | {"name": "rated-threads"}),
        api.run_job("/datasets", {"name": "turns", "input": "turn"}),
    )
    experiment = {"name": "production", "dataset": "turns", "candidate": {"kind": "recorded"}}
    baseline_job, experiment_job, measurement_job = await asyncio.gather(
        api.run_job("/experiments", experiment | {"judges": ["helpful"]}),
        api.run_job("/experiments", experiment | {"judges": ["helpful"]}),
        api.run_job("/judges/helpfulness/measurements", {"dataset": "rated-turns"}),
    )
    verdicts = await wait_until(
        lambda: api.list_items("/verdicts"), lambda verdicts: len(verdicts) == 2 * thread_count
    )
    review = await api.request_json("POST", "/reviews", {"judge": "completion", "size": 10})
    return {
        "workspace_id": WORKSPACE_ID,
        "workspace": WORKSPACE_ID,
        "thread_id": "t1",
        "run_id": "run_1",
        "artifact_id": "plan",
        "workspaces version": 1,
        "position": 1,
        "feedback-types name": "helpfulness",
        "kind": "sim_note",
        "inputs name": "prompt",
        "datasets name": "rated-turns",
        "datasets version": dataset_job["result"]["version"],
        "example_id": (await api.list_items("/datasets/rated-turns/examples"))[0]["id"],
        "judges name": "helpfulness",
        "measurement_id": _get_resource_id(measurement_job),
        "rules name": "helpful",
        "verdict_id": verdicts[0]["id"],
        "score_id": (await api.list_items("/scores"))[0]["id"],
        "experiment_id": _get_resource_id(experiment_job),
        "baseline": _get_resource_id(baseline_job),
        "judge": "completion",
        "review_id": review["id"],
        "job_id": dataset_job["id"],
        "key_id": (await api.request_json("POST", "/keys", {"scopes": ["read"]}))["id"],
    }


async def populate_tenant_with_training(api):
    """Call `populate_tenant` and add a training, which is slower since it starts a process."""
    resource_ids = await populate_tenant(api)
    decision_judge = TURN_FEEDBACK | {"kind": "decision", "model": "jev"}
    await api.request_json("PUT", "/judges/helpfulness", decision_judge)
    training_job = await api.run_job("/judges/helpfulness/trainings", {"dataset": "rated-turns"})
    return resource_ids | {"training_id": _get_resource_id(training_job)}


def _get_resource_id(job):
    return job["resource"].rpartition("/")[2]
