"""The `/workspaces/{workspace_id}/turns` routes."""

from app.auth.authorization import Reader, create_authenticated_router
from app.http.dependencies import CurrentService, RequestedPage
from app.log.followers import catch_up_follower
from app.log.workspaces import get_workspace
from app.rules.queue import wait_until_enqueued
from app.turns import queries
from app.turns.schemas import TurnDetails, TurnPage, TurnStatus
from app.verdicts.write_back import WRITE_BACK_FOLLOWER

router = create_authenticated_router("turns")


@router.get("/workspaces/{workspace_id}/turns")
async def list_turns(
    workspace_id: str,
    caller: Reader,
    service: CurrentService,
    page: RequestedPage,
    thread_id: str | None = None,
    status: TurnStatus | None = None,
) -> TurnPage:
    """List a workspace's turns, the latest first, each with every rule's outcome."""
    async with service.db.connection() as conn:
        workspace = await get_workspace(conn, caller.tenant, workspace_id)
    await wait_until_enqueued(service, caller.tenant, [workspace])
    async with service.db.snapshot() as conn:
        turns = await queries.list_turns(conn, workspace, page, thread_id=thread_id, status=status)
    return TurnPage.from_page(turns)


@router.get("/workspaces/{workspace_id}/turns/{run_id}")
async def get_turn(
    workspace_id: str, run_id: str, caller: Reader, service: CurrentService
) -> TurnDetails:
    """Return a turn, with its feedback, its verdicts, and every rule's outcome and reason."""
    async with service.db.connection() as conn:
        workspace = await get_workspace(conn, caller.tenant, workspace_id)
    if await wait_until_enqueued(service, caller.tenant, [workspace]):
        await catch_up_follower(service, WRITE_BACK_FOLLOWER, [workspace])
    async with service.db.snapshot() as conn:
        workspace = await get_workspace(
            conn, caller.tenant, workspace_id
        )  # Its log may have grown.
        return await queries.get_turn(conn, workspace, run_id)
