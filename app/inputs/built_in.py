"""The inputs that every tenant has: `transcript`, `turn` and `artifact`.

The models' names, docstrings, fields and descriptions reach judges' prompts, and a built-in input
is versioned by its name alone. Changing or adding any of them would change a judge's behaviour
under the same version.
"""

from typing import Any, Literal

from artifactr import core
from evalr.measures import Transcript, Turn
from pydantic import BaseModel, Field

from app.inputs.context import ArtifactSnapshot, Context, convert_to_turns, filter_events


class InputFailed(Exception):
    """An input cannot be built from a context. The message gives the cause."""


class ToolUse(BaseModel):
    tool: str
    arguments: str
    status: str | None = None
    result: str | None = None


class Question(BaseModel):
    kind: Literal["question", "approval"]
    tool: str
    asked: dict[str, Any]
    answer: Any = None
    approved: bool | None = None


class Proposal(BaseModel):
    action: str
    artifact_id: str
    change: dict[str, Any] | None
    rationale: str | None


class ArtifactText(BaseModel):
    """It has no version, since a replay numbers them afresh and must read like production."""

    id: str
    kind: str
    text: str
    archived: bool


class AgentTurn(BaseModel):
    """One turn of an agent: what it was asked, and all that it did."""

    conversation: list[Turn] = Field(description="The conversation before it, oldest first")
    request: str = Field(description="What the agent was asked to do in this turn")
    artifacts_before: list[ArtifactText] = Field(description="The artifacts before the turn")
    tool_calls: list[ToolUse] = Field(description="The tools that the agent called, in order")
    questions: list[Question] = Field(description="What the agent asked people, and their answers")
    interjections: list[Turn] = Field(description="What others said while the agent worked")
    proposals: list[Proposal] = Field(description="The changes that it proposed for review")
    artifacts_after: list[ArtifactText] = Field(description="The artifacts after the turn")
    reply: str = Field(description="What the agent answered")


class ArtifactRevision(BaseModel):
    """One version of an artifact, with the one before it and what was asked for."""

    request: str = Field(description="The request that led to this version, if one did")
    artifact_kind: str = Field(description="What kind of artifact it is")
    previous_text: str | None = Field(description="The version before; null for the first")
    artifact_text: str = Field(description="The version to judge")


def build_transcript_input(context: Context) -> Transcript:
    """Build the `transcript` input: the conversation, and the artifacts that the thread follows.

    The result equals artifactr's `completion_transcript`, which needs the application's classes.
    """
    turns = convert_to_turns(context.transcript)
    result = "\n\n".join(
        f'<artifact id="{artifact.id}" kind="{artifact.kind}" version="{artifact.version}">\n'
        f"{_require_text(artifact)}\n</artifact>"
        for artifact in context.artifacts
    )
    request = next((turn.text for turn in turns if turn.role == "person"), "")
    return Transcript(request=request, turns=turns, result=result or None)


def build_turn_input(context: Context) -> AgentTurn:
    """Build the `turn` input. A target without a run, such as a thread, gives its last exchange."""
    proposal_events = filter_events(context.events, core.ProposalCreated)
    return AgentTurn(
        conversation=context.earlier_messages,
        request=context.request,
        artifacts_before=_build_artifact_texts(context.artifacts_before),
        tool_calls=_collect_tool_calls(context),
        questions=_collect_questions(context),
        interjections=[turn for turn in context.later_messages if turn.role != "agent"],
        proposals=[_build_proposal(event) for event in proposal_events],
        artifacts_after=_build_artifact_texts([*context.artifacts, *context.also_written]),
        reply=context.reply,
    )


def build_artifact_input(context: Context) -> ArtifactRevision:
    """Build the `artifact` input, or raise `InputFailed` if the target is not an artifact."""
    if context.revision is None:
        raise InputFailed(f"`artifact` reads an artifact version, not a {context.target.kind}")
    return ArtifactRevision(
        request=context.request,
        artifact_kind=context.revision.kind,
        previous_text=_require_text(context.previous) if context.previous else None,
        artifact_text=_require_text(context.revision),
    )


def _require_text(artifact: ArtifactSnapshot) -> str:
    """Return the artifact's text, or raise `InputFailed` if it is unknown."""
    if artifact.text is None:
        raise InputFailed(
            f"the text of the artifact `{artifact.id}` at version {artifact.version} is unknown: "
            "the application could not render it, or the log lacks an earlier version"
        )
    return artifact.text


def _build_artifact_texts(artifacts: list[ArtifactSnapshot]) -> list[ArtifactText]:
    """Convert `artifacts` to `ArtifactText`s, or raise `InputFailed` if a text is unknown."""
    return [
        ArtifactText(
            id=artifact.id,
            kind=artifact.kind,
            text=_require_text(artifact),
            archived=artifact.archived,
        )
        for artifact in artifacts
    ]


def _collect_tool_calls(context: Context) -> list[ToolUse]:
    """Return the run's tool calls, with their results.

    Models reuse call ids, so a result belongs to the latest call with its id.
    """
    calls: list[ToolUse] = []
    calls_by_id: dict[str, ToolUse] = {}
    for event in filter_events(context.events, core.ToolCalled, core.ToolReturned):
        if isinstance(event, core.ToolCalled):
            calls.append(ToolUse(tool=event.tool_name, arguments=event.args_summary))
            calls_by_id[event.tool_call_id] = calls[-1]
        elif call := calls_by_id.get(event.tool_call_id):
            call.status, call.result = event.status, event.summary
    return calls


def _collect_questions(context: Context) -> list[Question]:
    """Return the questions and approval requests for which the run paused, with their answers."""
    questions: list[Question] = []
    questions_by_id: dict[str, Question] = {}
    for event in filter_events(context.events, core.RunPaused, core.DeferredAnswered):
        if isinstance(event, core.RunPaused):
            for request in event.requests:
                question = Question(kind=request.kind, tool=request.tool_name, asked=request.args)
                questions.append(question)
                questions_by_id[request.tool_call_id] = question
        elif question := questions_by_id.get(event.tool_call_id):
            question.answer, question.approved = event.answer, event.approved
    return questions


def _build_proposal(event: core.ProposalCreated) -> Proposal:
    """Convert a `proposal_created` event to the `Proposal` that a judge reads."""
    change = event.change.model_dump(mode="json")
    return Proposal(
        action=event.change.type,
        artifact_id=event.change.artifact_id,
        change=change.get("data", change.get("patch")),
        rationale=event.rationale,
    )
