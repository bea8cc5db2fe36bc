"""Builds what a reviewer is shown: the judge's context, without any verdict."""

from uuid import UUID

from artifactr import core
from pydantic import TypeAdapter

from app.db.pool import Connection
from app.inputs.built_in import build_turn_input
from app.inputs.context import Context, convert_to_turns
from app.inputs.queries import fetch_contexts
from app.labels.items import LeasedItem
from app.labels.reviews import StoredReview
from app.log.workspaces import Workspace
from app.reviews.queries import count_items
from app.reviews.schemas import Exhibit, Handout, HeldItem, ShownArtifact, ShownMessage

_TARGET_ADAPTER = TypeAdapter[core.FeedbackTarget](core.FeedbackTarget)


async def build_handout(conn: Connection, review: StoredReview, item: LeasedItem | None) -> Handout:
    """Return the response to taking an item: the item with its exhibit, and the review's counts."""
    held_item = item and HeldItem(
        position=item.hold.position,
        hold=item.hold.token,
        held_until=item.held_until,
        value=item.label,
        exhibit=_build_exhibit(await _fetch_verdict_context(conn, item.verdict_id)),
    )
    return Handout(item=held_item, counts=await count_items(conn, review))


async def _fetch_verdict_context(conn: Connection, verdict_id: UUID) -> Context:
    """Return the context at the verdict's `seq`, ignoring later envelopes."""
    [row] = await conn.fetch(
        """SELECT target, seq, key, workspaces.tenant, workspaces.id, head_seq
           FROM verdicts JOIN workspaces ON key = workspace WHERE verdicts.id = $1""",
        verdict_id,
    )
    target, seq = _TARGET_ADAPTER.validate_python(row["target"]), row["seq"]
    [context] = await fetch_contexts(conn, Workspace.from_row(row), [(target, seq)])
    return context or Context(target=target, seq=seq, start_seq=seq)


def _build_exhibit(context: Context) -> Exhibit:
    """Build what a reviewer is shown of `context`, omitting the envelopes of evaluators."""
    # A context has no feedback, but an application's evaluator can also post messages.
    transcript = [envelope for envelope in context.transcript if envelope.actor.kind != "evaluator"]
    events = [envelope for envelope in context.events if envelope.actor.kind != "evaluator"]
    is_turn = context.target.kind == "turn"
    first_seq = min(context.request_seqs, default=context.start_seq) if is_turn else 0
    turn_input = build_turn_input(
        Context(target=context.target, seq=context.seq, start_seq=context.start_seq, events=events)
    )
    return Exhibit(
        title=context.thread.title if context.thread else "",
        messages=[
            ShownMessage(
                role=message.role, text=message.text, in_question=envelope.seq >= first_seq
            )
            for envelope, message in zip(transcript, convert_to_turns(transcript), strict=True)
        ],
        artifacts=_build_shown_artifacts(context),
        status=context.status,
        **turn_input.model_dump(include={"tool_calls", "questions", "proposals"}),
    )


def _build_shown_artifacts(context: Context) -> list[ShownArtifact]:
    """Return the context's artifacts, including those that a turn only read or proposed to edit."""
    artifacts_before = context.artifacts_before if context.target.kind == "turn" else []
    texts_before = {artifact.id: artifact.text for artifact in artifacts_before}
    latest_artifacts = {
        artifact.id: artifact
        for artifact in [*artifacts_before, *context.artifacts, *context.also_written]
    }
    return [
        ShownArtifact(**dict(artifact), text_before=texts_before.get(artifact.id))
        for artifact in latest_artifacts.values()
    ]
