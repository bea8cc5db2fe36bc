"""Random workspaces, generated with artifactr so that it can be the test oracle.

The users, their messages and their ratings are simulated.
"""

import random
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from artifactr import core
from artifactr.evals import TaskCompletion
from artifactr.workspace import InMemoryStorage, Workspace, Workspaces
from pydantic import Field

from evalr_connector.serialization import serialize_envelopes

START_TIME = datetime(2026, 3, 1, tzinfo=UTC)
VOCABULARY = [
    *("river", "stone", "lantern", "orchard", "harbour", "meadow", "copper", "violet", "ferry"),
    *(
        "when",
        "under",
        "with",
        "and",
        "is",
        "no",
        "we",
        "near",
        "17",
        "O'Neill",
        "über",
        "東京",
        "🌧",
    ),
    *('"so"', "<i>", "-2+3", "a\\b", "100%"),
]


class Note(core.MarkdownArtifact, name="sim_note"):
    pass


class Agenda(core.Artifact, name="sim_agenda"):
    """Rendered in a way that only the application knows."""

    points: list[str] = Field(default_factory=list)

    def render_for_agent(self):
        return "\n".join(f"{number}. {point}" for number, point in enumerate(self.points, 1))


class Rating(core.Feedback, name="rating", targets={"turn", "message", "artifact", "thread"}):
    """How good it was."""

    stars: Annotated[int, Field(ge=1, le=5, description="From 1 (bad) to 5 (good)")]
    flaw: Literal["wrong", "long"] | None = None
    comment: str | None = None


class Clock:
    """A manual clock: it returns `now`, which the test sets."""

    def __init__(self, now=START_TIME):
        self.now = now

    def __call__(self):
        return self.now


async def open_workspace(workspace_id="w", clock=None) -> Workspace:
    """Open an empty in-memory workspace as the user `user_1`."""
    workspaces = Workspaces(InMemoryStorage(clock=clock or Clock()))
    return await workspaces.open("default", workspace_id, actor=core.UserActor(id="user_1"))


async def read_wire_log(workspace, after_seq=0):
    """Return the envelopes after `after_seq`, serialized as a connector sends them."""
    log = await workspace.read(after_seq=after_seq)
    return [envelope async for envelope in serialize_envelopes(workspace, log)]


async def simulate_workspace(
    envelope_count, *, seed, workspace_id="w", skew=False, time_scale=1.0
) -> Workspace:
    """Return a random workspace with at least `envelope_count` envelopes.

    A thread has about 25 envelopes, about 100 seconds times `time_scale` apart.
    With `skew`, the clock sometimes moves backwards.
    """
    clock = Clock()
    workspace = await open_workspace(workspace_id, clock)
    simulation = _Simulation(workspace, clock, random.Random(seed), skew, time_scale)
    while await workspace.head_seq() < envelope_count:
        await simulation.run_step()
    return workspace


@dataclass
class _Thread:
    id: str
    runs: list = field(default_factory=list)
    messages: list = field(default_factory=list)
    artifacts: list = field(default_factory=list)
    proposals: list = field(default_factory=list)
    paused_run_id: str | None = None


class _Simulation:
    """A generator of activity. Each step performs one random action in an open thread."""

    def __init__(self, workspace, clock, rng, skew, time_scale):
        self.workspace, self.clock, self.rng, self.time_scale = workspace, clock, rng, time_scale
        self.intervals_seconds = [0, 0, 1, 30, 60, 60, 600, *([-1, -60, -300] if skew else [])]
        self.open_threads, self.id_count = [], 0

    async def run_step(self):
        rng = self.rng
        if len(self.open_threads) < 6:
            self.open_threads.append(thread := _Thread(self.generate_id("thread")))
            await self.pick_user().commit(
                core.CreateThread(thread_id=thread.id, title=self.generate_text(3))
            )
        thread = rng.choice(self.open_threads)
        weights = {
            self.run_turn: 9,
            self.edit_artifact: 4,
            self.review_proposal: 4,
            self.give_feedback: 4,
            self.emit_rare_event: 2,
        }
        [action] = rng.choices([*weights, self.close_thread], [*weights.values(), 3])
        self.advance_clock()
        with suppress(core.Rejection):  # For example, an edit of an archived artifact.
            await action(thread)

    async def close_thread(self, thread):
        self.open_threads.remove(thread)

    async def run_turn(self, thread):
        rng, resumed_run_id = self.rng, thread.paused_run_id
        run_id, thread.paused_run_id = resumed_run_id or self.generate_id("run"), None
        ids = {"thread_id": thread.id, "run_id": run_id}
        agent = self.workspace.as_actor(core.AgentActor(**ids, name=rng.choice(["ada", "bo"])))
        trace_id = rng.choice([None, f"{rng.getrandbits(128):032x}"])
        if resumed_run_id:
            await self.pick_user().commit(core.AnswerDeferred(run_id=run_id, tool_call_id="ask"))
            await agent.record(core.RunStarted(**ids, trigger="resume", trace_id=trace_id))
        else:
            message_id = await self.post_message(self.pick_user(), thread, None)
            await agent.record(core.RunStarted(**ids, trace_id=trace_id, message_ids=(message_id,)))
            thread.runs.append(run_id)
        if rng.random() < 0.7:
            await agent.record(core.ToolCalled(**ids, tool_call_id="call", tool_name="write"))
            with suppress(core.Rejection):
                await self.write_artifact(agent, thread, thread.id)
            await agent.record(core.ToolReturned(**ids, tool_call_id="call", status="ok"))
        self.advance_clock()
        [status] = rng.choices(["completed", "paused", "failed", "stopped", None], [30, 3, 1, 1, 1])
        if status == "paused":
            question = core.DeferredRequest(tool_call_id="ask", tool_name="ask", kind="question")
            await agent.record(core.RunPaused(**ids, requests=(question,)))
            thread.paused_run_id = run_id
        elif status:
            if status == "completed":
                await self.post_message(agent, thread, run_id)
            await agent.record(core.RunEnded(**ids, status=status))

    async def post_message(self, author, thread, run_id):
        message_id = self.generate_id("message")
        await author.post_message(thread.id, self.generate_text(30), message_id=message_id)
        thread.messages.append((message_id, run_id))
        return message_id

    async def write_artifact(self, writer, thread, thread_id):
        if thread.artifacts and self.rng.random() < 0.85:
            current = await writer.artifact(self.rng.choice(thread.artifacts))
            patch = self.build_patch(current.data.to_json())
            outcome = await writer.commit(
                core.EditArtifact(
                    artifact_id=current.id,
                    base_version=current.version,
                    patch=patch,
                    thread_id=thread_id,
                )
            )
        else:
            lines = [self.generate_text(10) for _ in range(self.rng.randint(1, 14))]
            draft = self.rng.choice([Note(text="\n".join(lines)), Agenda(points=lines)])
            artifact_id = self.generate_id("artifact")
            outcome = await writer.create(draft, artifact_id=artifact_id, thread_id=thread_id)
        if isinstance(outcome, core.Proposed):
            thread.proposals.append(outcome.proposal_id)
        else:
            await self.focus_artifact(writer, thread, outcome.artifact_id)

    async def focus_artifact(self, actor, thread, artifact_id):
        if artifact_id not in thread.artifacts:
            thread.artifacts.append(artifact_id)
            await actor.commit(core.SetFocus(thread_id=thread.id, artifact_ids=thread.artifacts))

    def build_patch(self, data):
        change_probability = self.rng.choice([0.0, 0.1, 0.3, 1.0])
        lines = data["text"].split("\n") if "text" in data else data["points"]
        lines = [
            self.generate_text(10) if self.rng.random() < change_probability else line
            for line in lines
        ]
        lines.append(self.generate_text(3))
        return core.diff(data, {"text": "\n".join(lines)} if "text" in data else {"points": lines})

    async def edit_artifact(self, thread):
        await self.write_artifact(self.pick_actor(), thread, self.rng.choice([thread.id, None]))

    async def review_proposal(self, thread):
        if not thread.proposals:
            return
        proposal = await self.workspace.proposal(thread.proposals.pop(0))
        decision, changes = self.rng.choice(["accept", "accept", "accept", "reject"]), None
        if decision == "accept" and self.rng.random() < 0.5:
            change = proposal.change
            if isinstance(change, core.CreateArtifact):
                changes = self.build_patch(change.data)
            else:
                current = await self.workspace.artifact(change.artifact_id)
                changes = self.build_patch(core.apply_patch(current.data.to_json(), change.patch))
        reviewer = self.pick_actor()
        await reviewer.commit(
            core.RespondToProposal(proposal_id=proposal.id, decision=decision, changes=changes)
        )
        if decision == "accept":
            await self.focus_artifact(reviewer, thread, proposal.artifact_id)

    async def give_feedback(self, thread):
        rng, thread_target = self.rng, core.ThreadTarget(thread_id=thread.id)
        targets = [
            thread_target,
            *(core.TurnTarget(run_id=run_id) for run_id in thread.runs[-2:] * 2),
        ]
        for message_id, run_id in thread.messages[-1:]:
            targets.append(
                core.MessageTarget(message_id=message_id, thread_id=thread.id, run_id=run_id)
            )
        for artifact_id in thread.artifacts[-1:]:
            version = rng.randint(1, (await self.workspace.artifact(artifact_id)).version)
            targets.append(core.ArtifactTarget(artifact_id=artifact_id, version=version))
        comment, flaw = (
            rng.choice([None, self.generate_text(5)]),
            rng.choice([None, "wrong", "long"]),
        )
        target, feedback = (
            rng.choice(targets),
            Rating(stars=rng.randint(1, 5), flaw=flaw, comment=comment),
        )
        if rng.random() < 0.3:
            target, feedback = (
                thread_target,
                TaskCompletion(completed=rng.random() < 0.6, quality=3),
            )
        judge = core.EvaluatorActor(name="in-process", version=rng.choice("12"))
        author = self.workspace.as_actor(judge) if rng.random() < 0.2 else self.pick_user()
        value = feedback.model_dump(mode="json")
        await author.commit(
            core.GiveFeedback(feedback_type=feedback.feedback_type, target=target, value=value)
        )

    async def emit_rare_event(self, thread):
        system = self.workspace.as_actor(core.SystemActor())
        match self.rng.randrange(7):
            case 0:
                await system.post_message(thread.id, self.generate_text(4), kind="notice")
            case 1:
                await system.record(core.AppEvent(name="ping", thread_id=thread.id))
            case 2 if thread.artifacts:
                await self.pick_actor().commit(
                    (await system.artifact(thread.artifacts[0])).archive()
                )
            case 3 if shared := self.rng.choice(self.open_threads).artifacts:
                await self.focus_artifact(self.pick_user(), thread, shared[-1])
            case _:
                mode = self.rng.choice(["suggest", "suggest", "edit"])
                await self.pick_user().commit(core.SetThreadMode(thread_id=thread.id, mode=mode))

    def pick_user(self):
        return self.workspace.as_actor(core.UserActor(id=f"user_{self.rng.randint(1, 3)}"))

    def pick_actor(self):
        other_actors = [core.SystemActor(), core.ExternalAgentActor(client_id="editor")]
        is_other_actor = self.rng.random() < 0.15
        return (
            self.workspace.as_actor(self.rng.choice(other_actors))
            if is_other_actor
            else self.pick_user()
        )

    def advance_clock(self):
        self.clock.now += timedelta(
            seconds=self.rng.choice(self.intervals_seconds) * self.time_scale
        )

    def generate_text(self, max_words):
        return " ".join(
            self.rng.choices(VOCABULARY, k=self.rng.randint(max_words // 3 + 1, max_words))
        )

    def generate_id(self, prefix):
        self.id_count += 1
        return f"{prefix}_{self.id_count}"
