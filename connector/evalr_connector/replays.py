"""Replay of one turn against a candidate agent. Failures and timeouts are returned as results."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

from artifactr.agent import Session
from artifactr.core import Artifact, Rejection, RunStarted, load_artifact
from artifactr.evals import Seed, replay_task
from evalr.core import Example
from evalr.measures import Turn
from pydantic import BaseModel
from pydantic_ai import Agent, AgentRunResult, RunUsage

from evalr_connector.protocol import ReplayCall, ReplayReply, ReplaySeed, ReplayStatus, ReplayUsage
from evalr_connector.serialization import JsonObject, sanitize_json, serialize_envelopes

CANCEL_TIMEOUT_SECONDS = 2.0
"""How long a cancelled run has to log its end. A run that ignores cancellation is abandoned."""


@dataclass(frozen=True)
class Candidate[AppT]:
    """An agent that experiments replay turns against.

    Attributes:
        agent: An agent with the `ArtifactWorkspace` capability, as in production.
        app: The agent's dependencies. Its tools are executed, so pass fakes of what they modify.
        types: The artifact types that its workspace accepts. Defaults to all registered types.
        agent_name: The agent's name in the workspace.
        version: A label that experiments record, such as a prompt version or a commit hash.
    """

    agent: Agent[Session[AppT], Any]
    _: KW_ONLY
    app: AppT
    types: Sequence[type[Artifact]] | None = None
    agent_name: str = "assistant"
    version: str | None = None


class _RunOutcome(BaseModel):
    status: ReplayStatus
    error: str | None = None


class _AgentRecorder:
    """Wraps an agent for one run, and records its session and usage.

    `replay_task` returns neither when a run fails or is cancelled.
    """

    def __init__(self, agent: Agent[Any, Any]) -> None:
        self._agent = agent
        self.session: Session[Any] | None = None
        self.usage = RunUsage()

    async def run(self, prompt: Any, *, deps: Session[Any], **options: Any) -> AgentRunResult[Any]:
        """Call `Agent.run` on the wrapped agent, or raise if it has already been called."""
        if self.session is not None:  # The `Runner` restarts a turn that was stopped early.
            raise RuntimeError("the replay has ended")
        self.session = deps
        return await self._agent.run(prompt, deps=deps, usage=self.usage, **options)


async def replay(candidate: Candidate[Any], call: ReplayCall) -> ReplayReply:
    """Run one turn in an isolated workspace until it ends, pauses or exceeds `call.timeout`.

    An error in the agent or the seed is returned as the status `failed`, never raised.
    Cancelling this coroutine cancels the run.
    """
    recorder = _AgentRecorder(candidate.agent)
    start_time = time.perf_counter()
    run_task = asyncio.create_task(_run_turn(candidate, recorder, call))
    try:
        done_tasks, _ = await asyncio.wait([run_task], timeout=call.timeout)
        latency = time.perf_counter() - start_time
    finally:
        if run_task.cancel():
            await asyncio.wait([run_task], timeout=CANCEL_TIMEOUT_SECONDS)
    if not done_tasks:
        error = f"the turn took more than {call.timeout:g} s"
        outcome = _RunOutcome(status="timed_out", error=error)
    elif run_task.cancelled():
        error = "CancelledError: the agent cancelled its own run"
        outcome = _RunOutcome(status="failed", error=error)
    else:
        outcome = run_task.result()
    run_id, envelopes = await _read_run_log(recorder.session)
    return ReplayReply(
        status=outcome.status,
        run_id=run_id,
        error=outcome.error,
        usage=ReplayUsage.model_validate(recorder.usage, from_attributes=True),
        latency=latency,
        envelopes=envelopes,
    )


async def _run_turn(
    candidate: Candidate[Any], recorder: _AgentRecorder, call: ReplayCall
) -> _RunOutcome:
    """Seed a workspace and run the turn in it, converting any exception to a `failed` outcome."""
    run_example = replay_task(
        cast("Agent[Any, Any]", recorder),
        app=candidate.app,
        seed=lambda _: _load_seed(call.seed),
        output=lambda result: _RunOutcome(
            status="paused" if result.run.status == "paused" else "completed"
        ),
        types=candidate.types,
        agent_name=candidate.agent_name,
    )
    try:
        example = Example[ReplaySeed, BaseModel](id=call.example_id, input=call.seed)
        return await run_example(example)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        if isinstance(error, Rejection) and recorder.session is None:
            reason = f"the application cannot load the seed: {error.payload()}"
        return _RunOutcome(status="failed", error=sanitize_json(reason))


def _load_seed(seed: ReplaySeed) -> Seed:
    """Convert `seed` to artifactr's `Seed`, validating each artifact with its registered type."""
    return Seed(
        prompt=seed.prompt,
        messages=[Turn(role=message.role, text=message.text) for message in seed.messages],
        artifacts={
            artifact.id: load_artifact(artifact.kind, artifact.data) for artifact in seed.artifacts
        },
        title=seed.title,
        mode=seed.mode,
    )


async def _read_run_log(session: Session[Any] | None) -> tuple[str | None, list[JsonObject]]:
    """Return the run's id (`None` if it never started) and its workspace's serialized log."""
    if session is None:
        return None, []
    log = await session.workspace.read()
    has_started = any(isinstance(envelope.event, RunStarted) for envelope in log)
    envelopes = [envelope async for envelope in serialize_envelopes(session.workspace, log)]
    return session.run_id if has_started else None, envelopes
