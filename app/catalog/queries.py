"""Saves, reads and deletes each tenant's feedback types and artifact types."""

import asyncio

from app.base.errors import Conflict, NotFound
from app.catalog.feedback_types import TASK_COMPLETION, FeedbackType
from app.catalog.schemas import ArtifactType, ArtifactTypeRequest
from app.db.notifications import send_notification
from app.db.pool import Connection

FEEDBACK_TYPE_SAVED_TOPIC = "feedback-types"
"""Notified with a tenant's name when it registers or replaces a feedback type."""


async def save_feedback_type(
    conn: Connection, tenant: str, feedback_type: FeedbackType
) -> FeedbackType:
    """Validate and store a feedback type, replacing any with its name, and return it.

    Existing feedback is unchanged. The built-in type is accepted only if it is equivalent.
    """
    await asyncio.to_thread(feedback_type.validate_schema)
    if feedback_type.name == TASK_COMPLETION.name:
        if not feedback_type.is_equivalent_to(TASK_COMPLETION):
            raise _build_read_only_type_error()
        return TASK_COMPLETION
    await conn.execute(
        """INSERT INTO feedback_types (tenant, name, targets, schema) VALUES ($1, $2, $3, $4)
           ON CONFLICT (tenant, name) DO UPDATE SET targets = $3, schema = $4""",
        tenant,
        feedback_type.name,
        feedback_type.targets,
        feedback_type.schema,
    )
    await send_notification(conn, FEEDBACK_TYPE_SAVED_TOPIC, tenant)
    return feedback_type


async def get_feedback_type(conn: Connection, tenant: str, name: str) -> FeedbackType:
    """Return a tenant's feedback type, which may be the built-in one, or raise `NotFound`."""
    if name == TASK_COMPLETION.name:
        return TASK_COMPLETION
    row = await conn.fetchrow(
        "SELECT name, targets, schema FROM feedback_types WHERE tenant = $1 AND name = $2",
        tenant,
        name,
    )
    if row is None:
        raise NotFound(
            f"There is no feedback type `{name}`. The connector registers an application's "
            f"types; without it, PUT /feedback-types/{name}."
        )
    return FeedbackType(**row)


async def list_feedback_types(conn: Connection, tenant: str) -> list[FeedbackType]:
    """Return all of a tenant's feedback types, including the built-in one, ordered by name."""
    rows = await conn.fetch(
        "SELECT name, targets, schema FROM feedback_types WHERE tenant = $1", tenant
    )
    feedback_types = [TASK_COMPLETION, *(FeedbackType(**row) for row in rows)]
    return sorted(feedback_types, key=lambda feedback_type: feedback_type.name)


async def delete_feedback_type(conn: Connection, tenant: str, name: str) -> None:
    """Delete a feedback type. Raise `NotFound` if it is unknown, or `Conflict` if built in."""
    if await get_feedback_type(conn, tenant, name) is TASK_COMPLETION:
        raise _build_read_only_type_error()
    await conn.execute("DELETE FROM feedback_types WHERE tenant = $1 AND name = $2", tenant, name)


async def save_artifact_type(
    conn: Connection, tenant: str, kind: str, request: ArtifactTypeRequest
) -> ArtifactType:
    """Store an artifact type, replacing any of the same `kind`, and return it."""
    [row] = await conn.fetch(
        """INSERT INTO artifact_types (tenant, kind, schema, write_policy) VALUES ($1, $2, $3, $4)
           ON CONFLICT (tenant, kind) DO UPDATE SET schema = $3, write_policy = $4 RETURNING *""",
        tenant,
        kind,
        request.json_schema,
        request.write_policy,
    )
    return ArtifactType(**row)


async def get_artifact_type(conn: Connection, tenant: str, kind: str) -> ArtifactType:
    """Return a tenant's artifact type, or raise `NotFound`."""
    row = await conn.fetchrow(
        "SELECT * FROM artifact_types WHERE tenant = $1 AND kind = $2", tenant, kind
    )
    if row is None:
        raise NotFound(f"There is no artifact type `{kind}`. GET /artifact-types lists them.")
    return ArtifactType(**row)


async def list_artifact_types(conn: Connection, tenant: str) -> list[ArtifactType]:
    """Return all of a tenant's artifact types, ordered by kind."""
    rows = await conn.fetch("SELECT * FROM artifact_types WHERE tenant = $1 ORDER BY kind", tenant)
    return [ArtifactType(**row) for row in rows]


async def delete_artifact_type(conn: Connection, tenant: str, kind: str) -> None:
    """Delete an artifact type, or raise `NotFound`."""
    await get_artifact_type(conn, tenant, kind)
    await conn.execute("DELETE FROM artifact_types WHERE tenant = $1 AND kind = $2", tenant, kind)


def _build_read_only_type_error() -> Conflict:
    """Build the `Conflict` for an attempt to change or delete the built-in `task_completion`."""
    return Conflict(
        "`task_completion` is built in and cannot change. Give your own type another name.",
        code="built_in",
    )
