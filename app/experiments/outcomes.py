"""Converts recorded turns, replays and failures to one type of outcome."""

from dataclasses import dataclass, field
from typing import Self

from artifactr import core

from app.base.errors import InvalidRequest, Problem
from app.base.text import sanitize_text
from app.experiments.schemas import ItemError, ItemOutput, ItemUsage
from app.inputs.built_in import InputFailed, build_turn_input
from app.inputs.context import ARTIFACT_CHANGE_EVENTS, Context, filter_events
from app.inputs.excerpts import build_context_from_log
from app.integrations.errors import CallFailed
from evalr_connector.protocol import ReplayReply, ReplaySeed, ReplayStatus


@dataclass(frozen=True)
class TurnOutcome:
    """How an item's turn ended, before any judge has read it."""

    status: ReplayStatus
    context: Context | None = None
    output: ItemOutput | None = None
    error: ItemError | None = None
    usage: ItemUsage = field(default_factory=ItemUsage)

    @classmethod
    def from_problem(cls, problem: Problem) -> Self:
        """Build the outcome of a turn that failed, or timed out, with `problem`."""
        status = "timed_out" if problem.code == "timed_out" else "failed"
        return cls(status, error=build_item_error(problem))


def build_item_error(problem: Problem) -> ItemError:
    """Convert `problem` to an item's error, whose text Postgres can store."""
    raw = problem.raw if isinstance(problem, CallFailed) else None
    return ItemError(code=problem.code, detail=sanitize_text(problem.detail), raw=raw)


def build_recorded_outcome(context: Context) -> TurnOutcome:
    """Return the outcome that a turn had in production."""
    end_events = filter_events(context.events, core.RunPaused, core.RunEnded)
    run_usages = [event.usage for event in end_events if event.usage]
    usage = ItemUsage(
        latency=_compute_active_seconds(context),
        input_tokens=sum(usage.input_tokens for usage in run_usages) if run_usages else None,
        output_tokens=sum(usage.output_tokens for usage in run_usages) if run_usages else None,
    )
    status, output = context.status, _build_output(context)
    if status == "completed" or status == "paused":
        return TurnOutcome(status, context, output, usage=usage)
    run_errors = [
        event.error for event in filter_events(context.events, core.RunEnded) if event.error
    ]
    cause = f": {run_errors[0]}" if run_errors else "."
    error = ItemError(
        code="run_failed", detail=f"In production, the run's status was `{status}`{cause}"
    )
    return TurnOutcome("failed", context, output, error, usage)


def build_replayed_outcome(seed: ReplaySeed, reply: ReplayReply) -> TurnOutcome:
    """Return a replay's outcome, or raise `CallFailed` if its log is invalid or contradicts it."""
    context = _build_replay_context(reply)
    usage = ItemUsage(latency=reply.latency, **reply.usage.model_dump())
    output = _build_output(context) if context else ItemOutput(request=seed.prompt, message=None)
    if reply.status in ("failed", "timed_out"):
        code = "run_failed" if reply.status == "failed" else "timed_out"
        error = ItemError(code=code, detail=sanitize_text(reply.error or "No reason was given."))
        return TurnOutcome(reply.status, context, output, error, usage)
    if context is None or context.status != reply.status:
        raise CallFailed(
            "unreadable",
            f"The replay's `status` is `{reply.status}`, but its log has no run with that status.",
        )
    return TurnOutcome(reply.status, context, output, usage=usage)


def _build_replay_context(reply: ReplayReply) -> Context | None:
    """Return the replayed turn's context, if it has a run. An invalid log raises `CallFailed`."""
    if not reply.run_id:
        return None
    try:
        return build_context_from_log(reply.envelopes, core.TurnTarget(run_id=reply.run_id))
    except InvalidRequest as error:
        raise CallFailed("unreadable", f"The replay's log is not valid: {error.detail}") from None


def _build_output(context: Context) -> ItemOutput:
    """Summarize a turn: its request, last agent message, tool calls, proposals and changes."""
    agent_messages = [message.text for message in context.later_messages if message.role == "agent"]
    last_message = agent_messages[-1] if agent_messages else None
    try:
        turn = build_turn_input(context)
    except InputFailed:  # Each judge that needs the artifacts' text reports this itself.
        return ItemOutput(request=context.request, message=last_message)
    changed_ids = {
        event.artifact_id for event in filter_events(context.events, *ARTIFACT_CHANGE_EVENTS)
    }
    return ItemOutput(
        request=turn.request,
        message=last_message,
        tool_calls=turn.tool_calls,
        questions=turn.questions,
        proposals=turn.proposals,
        changes=[artifact for artifact in turn.artifacts_after if artifact.id in changed_ids],
    )


def _compute_active_seconds(context: Context) -> float:
    """Return the run's duration, excluding the time that it was paused."""
    total_seconds, started_at = 0.0, None
    for envelope in context.events:
        if type(envelope.event) is core.RunStarted:
            started_at = envelope.ts
        elif started_at and type(envelope.event) in (core.RunPaused, core.RunEnded):
            total_seconds += max(envelope.ts.timestamp() - started_at.timestamp(), 0)
            started_at = None
    return total_seconds
