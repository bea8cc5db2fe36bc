"""Erases the scores of artifacts, which belong to no thread, and restores scores in a rebuild."""

from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import asynccontextmanager
from uuid import UUID

from app.db.lifecycles import Lifecycle, TablePolicy
from app.db.pool import Connection, Row
from app.jobs.erasure import JobPolicy
from app.log.erasure import ArtifactVersionId, list_artifact_feedback
from app.log.workspaces import Workspace
from app.scores.feedback import build_envelope_feedback, build_verdict_feedback
from app.scores.scorer import SCORING_BATCH_SIZE, score_verdicts
from app.scores.tables import (
    score_cursors,
    score_mirrors,
    score_outbox,
    score_series,
    scores,
    untyped_feedback,
)
from app.verdicts.queries import StoredVerdict

TABLE_POLICIES = [
    TablePolicy(untyped_feedback, Lifecycle.DERIVED),
    TablePolicy(scores, Lifecycle.DERIVED),
    TablePolicy(score_outbox, Lifecycle.CASCADED),
    TablePolicy(score_series, Lifecycle.TENANT),
    TablePolicy(score_cursors, Lifecycle.TENANT),
    TablePolicy(score_mirrors, Lifecycle.TENANT),
]
JOB_POLICIES = [JobPolicy("resend_scores", quotes="nothing")]


async def detach_version_scores(
    conn: Connection, workspace: Workspace, versions: Collection[ArtifactVersionId]
) -> None:
    """Remove the thread and the trace from the scores of artifact `versions`.

    They leave the outbox too, since a mirror has nothing to attach them to.
    """
    artifact_ids = {version.artifact_id for version in versions}
    opinions = await _map_opinions_to_versions(conn, workspace, artifact_ids)
    await conn.execute(
        """WITH detached AS (
               UPDATE scores SET thread_id = NULL, trace_id = NULL WHERE opinion = ANY($2)
               RETURNING id
           )
           DELETE FROM score_outbox WHERE workspace = $1 AND score_id = ANY(ARRAY(TABLE detached))
        """,
        workspace.key,
        [opinion for opinion, version in opinions.items() if version in versions],
    )


async def delete_artifact_scores(
    conn: Connection, workspace: Workspace, artifact_ids: Collection[str]
) -> None:
    """Delete the scores of feedback on artifacts. Call it before their envelopes are deleted."""
    await _delete_opinions(
        conn, list(await _map_opinions_to_versions(conn, workspace, artifact_ids))
    )


async def delete_verdict_scores(conn: Connection, verdicts: Sequence[Row]) -> None:
    """Delete the scores of `verdicts`."""
    opinions = [build_verdict_feedback(StoredVerdict.from_row(row)).opinion for row in verdicts]
    await _delete_opinions(conn, opinions)


@asynccontextmanager
async def preserve_outbox(conn: Connection, workspace: Workspace) -> AsyncGenerator[None]:
    """Keep a block that recreates a workspace's scores from sending them to the mirrors again.

    Afterwards, a score that existed before is in the outbox only if it was there before.
    """
    key = workspace.key
    await conn.execute(
        """CREATE TEMP TABLE old_scores ON COMMIT DROP AS
           SELECT id FROM scores WHERE NOT awaiting AND workspace = $1""",
        key,
    )
    await conn.execute(
        """CREATE TEMP TABLE old_outbox ON COMMIT DROP AS
           SELECT * FROM score_outbox WHERE workspace = $1""",
        key,
    )
    await conn.execute("ANALYZE old_scores, old_outbox")
    yield
    await conn.execute(
        "DELETE FROM score_outbox WHERE workspace = $1 AND score_id IN (TABLE old_scores)", key
    )
    await conn.execute(
        """INSERT INTO score_outbox SELECT old_outbox.* FROM old_outbox
           JOIN scores ON scores.id = score_id AND scores.workspace = $1""",
        key,
    )


async def rescore_verdicts(conn: Connection, workspace: Workspace) -> None:
    """Score a workspace's verdicts again, except those that are scored from their envelope."""
    position = 0
    while verdicts := await conn.fetch(
        """SELECT id, position FROM verdicts WHERE workspace = $1 AND position > $2
           ORDER BY position LIMIT $3""",
        workspace.key,
        position,
        SCORING_BATCH_SIZE,
    ):
        await score_verdicts(conn, [verdict["id"] for verdict in verdicts])
        position = verdicts[-1]["position"]


async def _map_opinions_to_versions(
    conn: Connection, workspace: Workspace, artifact_ids: Collection[str]
) -> dict[UUID, ArtifactVersionId]:
    """Map the `Feedback.opinion` key of all feedback on the artifacts to the rated version."""
    envelopes = await list_artifact_feedback(conn, workspace, artifact_ids)
    return {
        feedback.opinion: ArtifactVersionId(feedback.target.artifact_id, feedback.target.version)
        for feedback in (build_envelope_feedback(workspace, envelope) for envelope in envelopes)
        if feedback.target.kind == "artifact"
    }


async def _delete_opinions(conn: Connection, opinions: list[UUID]) -> None:
    """Delete the scores and the `untyped_feedback` rows of these `Feedback.opinion` keys."""
    await conn.execute("DELETE FROM scores WHERE opinion = ANY($1)", opinions)
    await conn.execute("DELETE FROM untyped_feedback WHERE opinion = ANY($1)", opinions)
