"""The routes that receive envelopes, webhooks and check-ins, and read the stored log."""

from typing import Annotated

from fastapi import Query, Request

from app.auth.authorization import Ingester, IngesterOrReader, Reader, create_authenticated_router
from app.base.identifiers import ForeignId
from app.http.bodies import MB, process_body
from app.http.dependencies import CurrentService, RequestedPage, Transaction
from app.log import queries, workspaces
from app.log.batches import parse_batch, validate_batch
from app.log.followers import catch_up_follower
from app.log.indexer import INDEXER
from app.log.ingest import ingest_batch, ingest_turn
from app.log.schemas import (
    AFTER_SEQ_DESCRIPTION,
    ArtifactVersion,
    CheckIn,
    EnvelopePage,
    Receipt,
    SequenceNumber,
    StoredHeads,
    TurnEnded,
    TurnReceipt,
    WorkspaceDetails,
    WorkspacePage,
)

router = create_authenticated_router("log")

MAX_DELIVERY_BYTES = 128 * MB

_EXAMPLE_ENVELOPE = {
    "seq": 1,
    "id": "e1",
    "ts": "2026-11-30T09:00:00Z",
    "workspace_id": "first",
    "thread_id": "t1",
    "actor": {"kind": "user", "id": "u1"},
    "event": {"type": "thread_created", "thread_id": "t1", "title": "Hello"},
}
_BATCH_SCHEMA = {"type": "array", "items": {"type": "object"}, "examples": [[_EXAMPLE_ENVELOPE]]}
_BATCH_REQUEST_BODY = {
    "description": "artifactr's envelopes as a JSON array or JSON Lines, optionally gzipped",
    "required": True,
    "content": {"application/json": {"schema": _BATCH_SCHEMA}},
}


@router.post("/webhooks/turn-ended", status_code=202, max_body_size=MAX_DELIVERY_BYTES)
async def report_turn(
    turn: TurnEnded, request: Request, caller: Ingester, service: CurrentService
) -> TurnReceipt:
    """Report that a turn ended, optionally with the envelopes that the service lacks."""
    batch = await process_body(
        await request.body(), lambda _body: validate_batch(turn.envelopes or [], turn.workspace_id)
    )
    return await ingest_turn(service, caller.tenant, turn, batch)


@router.post(
    "/workspaces/{workspace_id}/events",
    max_body_size=MAX_DELIVERY_BYTES,
    openapi_extra={"requestBody": _BATCH_REQUEST_BODY},
)
async def send_events(
    workspace_id: ForeignId,
    request: Request,
    caller: Ingester,
    service: CurrentService,
    after_seq: Annotated[SequenceNumber | None, Query(description=AFTER_SEQ_DESCRIPTION)] = None,
) -> Receipt:
    """Append envelopes to a workspace's log. It is idempotent, and responds after the commit."""
    batch = await process_body(await request.body(), parse_batch, workspace_id)
    return await ingest_batch(service, caller.tenant, workspace_id, batch, after_seq)


@router.post("/check-ins")
async def check_in(body: CheckIn, caller: Ingester, conn: Transaction) -> StoredHeads:
    """Report the last `seq` of each workspace's log, and get the last `seq` that is stored.

    A connector calls this periodically. If the stored log is complete, the workspace's
    `complete_at` advances, which the measures use as the current time.
    """
    return StoredHeads(workspaces=await workspaces.record_check_in(conn, caller.tenant, body))


@router.get("/workspaces")
async def list_workspaces(
    caller: IngesterOrReader, conn: Transaction, page: RequestedPage
) -> WorkspacePage:
    """List workspaces by id."""
    return WorkspacePage.from_page(await workspaces.list_workspaces(conn, caller.tenant, page))


@router.get("/workspaces/{workspace_id}")
async def get_workspace(
    workspace_id: str, caller: IngesterOrReader, conn: Transaction
) -> WorkspaceDetails:
    """Return a workspace, with the last `seq` of its stored log."""
    return await workspaces.get_workspace_details(conn, caller.tenant, workspace_id)


@router.get("/workspaces/{workspace_id}/events")
async def list_events(
    workspace_id: str,
    caller: Reader,
    conn: Transaction,
    page: RequestedPage,
    thread_id: str | None = None,
) -> EnvelopePage:
    """List a workspace's envelopes as they were sent, in order of `seq`."""
    workspace = await workspaces.get_workspace(conn, caller.tenant, workspace_id)
    envelopes = await queries.list_envelopes(conn, workspace, page, thread_id=thread_id)
    return EnvelopePage.from_page(envelopes)


@router.get("/workspaces/{workspace_id}/artifacts/{artifact_id}/versions/{version}")
async def get_artifact_version(
    workspace_id: str,
    artifact_id: str,
    version: SequenceNumber,
    caller: Reader,
    service: CurrentService,
) -> ArtifactVersion:
    """Return the data and text of one version of an artifact."""
    async with service.db.connection() as conn:
        workspace = await workspaces.get_workspace(conn, caller.tenant, workspace_id)
    await catch_up_follower(service, INDEXER, [workspace])
    async with service.db.connection() as conn:
        return await queries.get_artifact_version(conn, workspace, artifact_id, version)
