"""The `/inputs` routes, and the route that returns a target's context."""

from typing import Annotated

from fastapi import Query

from app.auth.authorization import Admin, Reader, create_authenticated_router
from app.base.identifiers import Name
from app.db.pagination import paginate_by_name
from app.http.dependencies import CurrentService, RequestedPage, Transaction
from app.inputs import queries
from app.inputs.definitions import Input
from app.inputs.inspection import inspect_context
from app.inputs.schemas import ContextQuery, InputDetails, InputPage, InputRequest, TargetContext

router = create_authenticated_router("inputs")


@router.put("/inputs/{name}")
async def put_input(
    name: Name, body: InputRequest, caller: Admin, service: CurrentService
) -> InputDetails:
    """Define an input, or replace it. Existing judges and datasets keep their copy of it."""
    custom_input = Input(name, body.fields, body.descriptions)
    await queries.save_input(service, caller.tenant, custom_input)
    return InputDetails.from_input(custom_input)


@router.get("/inputs")
async def list_inputs(caller: Reader, conn: Transaction, page: RequestedPage) -> InputPage:
    """List built-in and custom inputs by name."""
    inputs = await queries.list_inputs(conn, caller.tenant)
    result = paginate_by_name(inputs, page, lambda judge_input: judge_input.name or "")
    items = [InputDetails.from_input(judge_input) for judge_input in result.items]
    return InputPage(items=items, next_cursor=result.next_cursor)


@router.get("/inputs/{name}")
async def get_input(name: str, caller: Reader, conn: Transaction) -> InputDetails:
    """Return a built-in or custom input."""
    return InputDetails.from_input(await queries.get_input(conn, caller.tenant, name))


@router.delete("/inputs/{name}", status_code=204)
async def delete_input(name: str, caller: Admin, conn: Transaction) -> None:
    """Delete a custom input. Existing judges and datasets keep their copy of it."""
    await queries.delete_input(conn, caller.tenant, name)


@router.get("/workspaces/{workspace_id}/context")
async def get_context(
    workspace_id: str,
    query: Annotated[ContextQuery, Query()],
    caller: Reader,
    service: CurrentService,
) -> TargetContext:
    """Return a target's context as of its end. With `input`, also build what a judge reads."""
    return await inspect_context(service, caller.tenant, workspace_id, query)
