"""The `/rules` routes."""

from app.auth.authorization import Admin, Reader, create_authenticated_router
from app.base.identifiers import Name
from app.http.dependencies import CurrentService, RequestedPage, Transaction
from app.jobs.dependencies import CurrentJobSubmitter
from app.jobs.schemas import Job
from app.rules import changes, queries, reports
from app.rules.previews import PREVIEW_JOB, build_preview_params
from app.rules.queue import wait_until_enqueued
from app.rules.schemas import (
    RuleDetails,
    RuleOutcomePage,
    RulePage,
    RuleRequest,
    RuleRetried,
    RuleRetry,
    RuleStatus,
)
from app.service import Service

router = create_authenticated_router("rules")


@router.put("/rules/{name}")
async def put_rule(
    name: Name, body: RuleRequest, caller: Admin, service: CurrentService
) -> RuleDetails:
    """Create or replace a rule. A replacement keeps the queue, and judges no turn again."""
    # Turns that arrived under the old definition are selected by it.
    await wait_until_enqueued(service, caller.tenant)
    async with service.db.transaction() as conn:
        await changes.save_rule(conn, service, caller.tenant, name, body)
    return await _get_rule_details(service, caller.tenant, name)


@router.get("/rules")
async def list_rules(caller: Reader, service: CurrentService, page: RequestedPage) -> RulePage:
    """List rules, in order of name."""
    is_settled = await wait_until_enqueued(service, caller.tenant)
    async with service.db.snapshot() as conn:
        rules = await queries.list_rules(conn, caller.tenant, page)
        items = [
            await reports.describe_rule(conn, rule, is_settled=is_settled) for rule in rules.items
        ]
    return RulePage(items=items, next_cursor=rules.next_cursor)


@router.get("/rules/{name}")
async def get_rule(name: str, caller: Reader, service: CurrentService) -> RuleDetails:
    """Return a rule, with its counts, its spending, its lag and its last error."""
    return await _get_rule_details(service, caller.tenant, name)


@router.delete("/rules/{name}", status_code=204)
async def delete_rule(name: str, caller: Admin, conn: Transaction) -> None:
    """Delete a rule, with its queue and its outcomes. Its verdicts remain."""
    await queries.delete_rule(conn, await queries.get_rule(conn, caller.tenant, name))


@router.post("/rules/{name}/pause")
async def pause_rule(name: str, caller: Admin, service: CurrentService) -> RuleDetails:
    """Pause a rule. Turns are still queued, and those that a worker has claimed are judged."""
    return await _set_paused(service, caller.tenant, name, is_paused=True)


@router.post("/rules/{name}/resume")
async def resume_rule(name: str, caller: Admin, service: CurrentService) -> RuleDetails:
    """Resume a rule, which then judges the turns that were queued while it was paused."""
    return await _set_paused(service, caller.tenant, name, is_paused=False)


@router.post("/rules/{name}/retry")
async def retry_rule(
    name: str, caller: Admin, conn: Transaction, body: RuleRetry | None = None
) -> RuleRetried:
    """Requeue turns, by default those `failed` or `over_budget`. Existing verdicts are reused."""
    rule = await queries.get_rule(conn, caller.tenant, name)
    return RuleRetried(queued=await changes.retry_outcomes(conn, rule, body or RuleRetry()))


@router.post("/rules/{name}/preview", status_code=202)
async def preview_rule(
    name: Name,
    submitter: CurrentJobSubmitter,
    service: CurrentService,
    body: RuleRequest | None = None,
) -> Job:
    """Start a job that counts the stored turns that a rule would judge, and estimates the cost.

    It previews the rule in the body, which need not be saved, or without a body the saved rule.
    If the body has no `since`, all stored turns count. The result is a `RulePreview`.
    """
    params = await build_preview_params(submitter.conn, service, submitter.tenant, name, body)
    return await submitter.submit_job(PREVIEW_JOB.name, params)


@router.get("/rules/{name}/outcomes")
async def list_rule_outcomes(
    name: str,
    caller: Reader,
    conn: Transaction,
    page: RequestedPage,
    status: RuleStatus | None = None,
) -> RuleOutcomePage:
    """List the outcome of each turn or thread that the rule selects, the latest first."""
    rule = await queries.get_rule(conn, caller.tenant, name)
    return RuleOutcomePage.from_page(await reports.list_outcomes(conn, rule, page, status=status))


async def _set_paused(service: Service, tenant: str, name: str, *, is_paused: bool) -> RuleDetails:
    """Pause or resume the rule `name`, and return its details, or raise `NotFound`."""
    async with service.db.transaction() as conn:
        rule = await queries.get_rule(conn, tenant, name)
        await changes.set_paused(conn, rule, is_paused=is_paused)
    return await _get_rule_details(service, tenant, name)


async def _get_rule_details(service: Service, tenant: str, name: str) -> RuleDetails:
    """Wait for the stored turns to be enqueued, then return the details of the rule `name`."""
    is_settled = await wait_until_enqueued(service, tenant)
    async with service.db.snapshot() as conn:
        rule = await queries.get_rule(conn, tenant, name)
        return await reports.describe_rule(conn, rule, is_settled=is_settled)
