"""The input of scoring: a piece of feedback, from an envelope or a verdict, and its trace."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple
from uuid import UUID, uuid5

from artifactr.core import (
    ArtifactTarget,
    EvaluatorActor,
    FeedbackGiven,
    FeedbackTarget,
    MessageTarget,
    ThreadTarget,
    TurnTarget,
)
from evalr.core import SCORE_NAMESPACE
from pydantic import AwareDatetime, BaseModel

from app.base.identifiers import MAX_BIGINT, MAX_ID_BYTES
from app.db.pool import Connection
from app.integrations.feedback_mirror import compute_mirror_score_id
from app.log.envelopes import SentEnvelope
from app.log.workspaces import Workspace
from app.verdicts.queries import StoredVerdict


class Feedback(BaseModel):
    """A piece of feedback to score. `untyped_feedback` stores it as JSON, with these names."""

    tenant: str
    workspace: int
    feedback_type: str
    target: FeedbackTarget
    value: dict[str, Any]
    thread_id: str | None
    at: AwareDatetime
    actor: str
    actor_kind: str
    judge: EvaluatorActor | None
    rank: int
    """Orders feedback with the same `opinion`: the envelope's `seq` or, for a verdict, the `seq` at
    which its target was read, however late it was recorded."""
    envelope_id: str | None = None
    seq: int | None = None
    verdict_id: UUID | None = None
    confidence: dict[str, float | None] = {}
    awaiting: bool = False
    """Whether it is a verdict that awaits write-back, so that its scores are provisional."""

    @cached_property
    def opinion(self) -> UUID:
        """The key that all feedback of one type, from one actor and on one target, shares."""
        parts = [self.workspace, self.feedback_type, vars(self.target), self.actor]
        return uuid5(SCORE_NAMESPACE, json.dumps(parts))

    def compute_score_id(self, score_name: str) -> UUID:
        """Return a score's id: evalr's for a verdict, and `FeedbackMirror`'s for an envelope."""
        if self.envelope_id is None and self.judge:
            key = f"{self.verdict_id}|{self.judge.name}|{self.judge.version}|{score_name}"
            return uuid5(SCORE_NAMESPACE, key)
        return compute_mirror_score_id(self.envelope_id, score_name)


class WrittenVerdict(NamedTuple):
    """The fields that a written-back verdict contributes to its envelope's scores."""

    id: UUID
    seq: int
    confidence: dict[str, float | None]


class Attachment(NamedTuple):
    """Where a score belongs: on the trace if there is one, and else on the thread's session."""

    trace_id: str | None
    thread_id: str | None
    run_id: str | None


class _TargetIds(NamedTuple):
    thread_id: str | None = None
    run_id: str | None = None
    artifact_id: str | None = None
    version: int | None = None


def build_envelope_feedback(
    workspace: Workspace, envelope: SentEnvelope, verdict: WrittenVerdict | None = None
) -> Feedback:
    """Convert a `feedback_given` envelope, which may be the write-back of `verdict`."""
    event, actor = envelope.event, envelope.actor
    assert isinstance(event, FeedbackGiven)
    return Feedback(
        tenant=workspace.tenant,
        workspace=workspace.key,
        feedback_type=event.feedback_type,
        target=event.target,
        value=event.value,
        thread_id=envelope.thread_id or event.thread_id,
        at=envelope.occurred_at,
        actor=actor.participant,
        actor_kind=actor.kind,
        judge=actor if isinstance(actor, EvaluatorActor) else None,
        rank=verdict.seq if verdict else envelope.seq,
        envelope_id=envelope.id,
        seq=envelope.seq,
        verdict_id=verdict.id if verdict else None,
        confidence=verdict.confidence if verdict else {},
    )


def build_verdict_feedback(verdict: StoredVerdict) -> Feedback:
    """Convert a verdict that is scored from its row, and not from an envelope."""
    judge = EvaluatorActor(name=verdict.evaluator, version=verdict.version)
    return Feedback(
        tenant=verdict.tenant,
        workspace=verdict.workspace,
        feedback_type=verdict.feedback_type,
        target=verdict.target,
        value=dict(verdict.value),
        thread_id=verdict.thread_id,
        at=verdict.created_at,
        actor=judge.participant,
        actor_kind=judge.kind,
        judge=judge,
        rank=verdict.seq,
        verdict_id=verdict.id,
        confidence=dict(verdict.confidence),
        awaiting=verdict.direct_position is None,
    )


async def fetch_attachments(conn: Connection, batch: Sequence[Feedback]) -> list[Attachment]:
    """Return the attachment of each piece of feedback, in order, as `FeedbackMirror` finds it.

    A run or an artifact version that is not in the log has no trace.
    """
    targets = [_get_target_ids(feedback) for feedback in batch]
    rows = await conn.fetch(
        """SELECT coalesce(turn.trace_id, revision.trace_id) AS trace_id,
                  coalesce(target.thread_id, turn.thread_id, revision.thread_id) AS thread_id,
                  target.run_id
           FROM unnest($1::bigint[], $2::text[], $3::text[], $4::text[], $5::bigint[])
               WITH ORDINALITY
               AS target (workspace, thread_id, run_id, artifact_id, version, batch_index)
           LEFT JOIN LATERAL (
               SELECT trace_id, thread_id FROM turns
               WHERE workspace = target.workspace AND run_id = target.run_id LIMIT 1
           ) turn ON true
           LEFT JOIN LATERAL (
               SELECT trace_id,
                      CASE WHEN actor ->> 'kind' = 'agent' THEN actor ->> 'thread_id' END
               FROM revisions WHERE workspace = target.workspace
                 AND artifact_id = target.artifact_id AND version = target.version LIMIT 1
           ) revision (trace_id, thread_id) ON true
           ORDER BY batch_index""",
        [feedback.workspace for feedback in batch],
        [target.thread_id for target in targets],
        [target.run_id for target in targets],
        [target.artifact_id for target in targets],
        [target.version for target in targets],
    )
    return [
        Attachment(
            trace_id=row["trace_id"],
            thread_id=_discard_oversized_id(row["thread_id"]),
            run_id=row["run_id"],
        )
        for row in rows
    ]


def _get_target_ids(feedback: Feedback) -> _TargetIds:
    """Return the thread, run or artifact version ids by which to find the feedback's trace."""
    match target := feedback.target:
        case ThreadTarget():
            return _TargetIds(thread_id=target.thread_id)
        case TurnTarget():
            return _TargetIds(thread_id=feedback.thread_id, run_id=target.run_id)
        case MessageTarget():
            return _TargetIds(thread_id=target.thread_id, run_id=target.run_id)
        case ArtifactTarget():
            version = target.version if abs(target.version) <= MAX_BIGINT else None
            return _TargetIds(artifact_id=target.artifact_id, version=version)


def _discard_oversized_id(thread_id: str | None) -> str | None:
    """Return `thread_id`, or `None` if it exceeds `MAX_ID_BYTES`, which ingest does not check."""
    return thread_id if thread_id and len(thread_id.encode()) <= MAX_ID_BYTES else None
