"""The `/verdicts` routes: the feed that connectors follow, and rejections."""

from typing import Annotated
from uuid import UUID

from fastapi import Query

from app.auth.authorization import Ingester, IngesterOrReader, create_authenticated_router
from app.http.dependencies import CurrentService, Transaction
from app.log.workspaces import Workspace, get_workspace
from app.service import Service
from app.verdicts import queries, write_back
from app.verdicts.schemas import RecordedVerdict, VerdictPage, VerdictQuery, VerdictRejection

router = create_authenticated_router("verdicts")

FeedQuery = Annotated[VerdictQuery, Query()]


@router.get("/workspaces/{workspace_id}/verdicts")
async def list_workspace_verdicts(
    workspace_id: str, query: FeedQuery, caller: IngesterOrReader, service: CurrentService
) -> VerdictPage:
    """List a workspace's verdicts, oldest first. A reader that pages by `position` misses none."""
    async with service.db.connection() as conn:
        workspace = await get_workspace(conn, caller.tenant, workspace_id)
    return await _wait_for_page(service, caller.tenant, workspace, query)


@router.get("/verdicts")
async def list_verdicts(
    query: FeedQuery, caller: IngesterOrReader, service: CurrentService
) -> VerdictPage:
    """List the verdicts of all workspaces, oldest first. Connectors poll `write_back=awaiting`."""
    return await _wait_for_page(service, caller.tenant, None, query)


@router.get("/verdicts/{verdict_id}")
async def get_verdict(
    verdict_id: UUID, caller: IngesterOrReader, conn: Transaction
) -> RecordedVerdict:
    """Return a verdict."""
    return await queries.get_verdict(conn, caller.tenant, verdict_id)


@router.post("/verdicts/{verdict_id}/rejection")
async def reject_verdict(
    verdict_id: UUID, body: VerdictRejection, caller: Ingester, conn: Transaction
) -> RecordedVerdict:
    """Report that the application rejected a verdict as feedback. The verdict is still scored."""
    await write_back.reject_verdict(conn, caller.tenant, verdict_id, body.reason)
    return await queries.get_verdict(conn, caller.tenant, verdict_id)


async def _wait_for_page(
    service: Service, tenant: str, workspace: Workspace | None, query: VerdictQuery
) -> VerdictPage:
    """Return the requested page, waiting up to `query.wait` seconds for it to have an item."""

    async def read_page() -> VerdictPage:
        async with service.db.connection() as conn:
            return await queries.list_verdicts(conn, tenant, workspace, query)

    return await service.notifier.poll_until(
        write_back.VERDICTS_TOPIC,
        tenant,
        read_page,
        timeout=query.wait,
        is_done=lambda page: page.items,
    )
