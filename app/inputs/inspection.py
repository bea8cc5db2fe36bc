"""Builds the API's view of a target's context, and of the input that a judge would read."""

import asyncio

from artifactr import core
from pydantic import BaseModel

from app.base.errors import InvalidRequest, NotFound
from app.db.pool import Connection
from app.inputs.built_in import InputFailed
from app.inputs.context import Context, Target, build_context_variables
from app.inputs.queries import fetch_contexts, get_input
from app.inputs.schemas import ContextQuery, TargetContext
from app.log.followers import catch_up_follower
from app.log.indexer import INDEXER
from app.log.workspaces import Workspace, get_workspace
from app.service import Service


async def inspect_context(
    service: Service, tenant: str, workspace_id: str, query: ContextQuery
) -> TargetContext:
    """Return the context of the target in `query`, with the input that `query` names, if any.

    Raises:
        NotFound: The workspace, the input or the target does not exist.
        InvalidRequest: The input cannot be built from this context.
    """
    async with service.db.connection() as conn:
        workspace = await get_workspace(conn, tenant, workspace_id)
        judge_input = None if query.input is None else await get_input(conn, tenant, query.input)
    await catch_up_follower(service, INDEXER, [workspace])
    target = query.build_target()
    max_seq = min(query.seq or workspace.head_seq, workspace.head_seq)
    async with service.db.snapshot() as conn:
        context = await _find_context(conn, workspace, target, max_seq)
    if context is None:
        raise NotFound(
            f"The log of `{workspace_id}` has no such {target.kind}. Check its id, and `seq` if "
            "it is set."
        )
    instance = None
    if judge_input is not None:
        [instance] = await judge_input.build_instances(service.cel, [context])
        if isinstance(instance, InputFailed):
            raise InvalidRequest(f"The input cannot be built: {instance}.", code="input_failed")
    return await asyncio.to_thread(_build_response, context, instance)


async def _find_context(
    conn: Connection, workspace: Workspace, target: Target, max_seq: int
) -> Context | None:
    """Return the context of `target`, or `None`. A message must be in its thread's transcript.

    Feedback on an agent's message names the message's run. A query may omit it, so it is added.
    """
    [context] = await fetch_contexts(conn, workspace, [(target, max_seq)])
    if context is None or not isinstance(target, core.MessageTarget):
        return context
    message = context.transcript[-1] if context.transcript else None
    if message is None or getattr(message.event, "message_id", None) != target.message_id:
        return None
    target_with_run = target.model_copy(update={"run_id": target.run_id or message.run_id})
    [context] = await fetch_contexts(conn, workspace, [(target_with_run, max_seq)])
    return context


def _build_response(context: Context, instance: BaseModel | None) -> TargetContext:
    """Build the API's `TargetContext` from a context and the judge's input `instance`, if any."""
    input_json = None if instance is None else instance.model_dump(mode="json")
    return TargetContext(**build_context_variables(context), input=input_json)
