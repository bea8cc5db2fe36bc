"""The preview job, which counts what a rule would do with the stored turns and calls no judge."""

from collections.abc import AsyncGenerator, Sequence
from datetime import datetime
from itertools import batched

from pydantic import BaseModel

from app.base.times import MIN_TIMESTAMP
from app.config import Config
from app.db.pool import Connection
from app.inputs.built_in import InputFailed
from app.jobs.runner import JobKind, RunningJob
from app.judges.costs import estimate_cost
from app.log.followers import catch_up_follower
from app.log.indexer import INDEXER
from app.log.workspaces import get_workspaces
from app.rules.evaluations import EvaluationRequest, build_requests, load_rule_judges
from app.rules.queries import Rule, get_rule
from app.rules.schemas import RuleDefinition, RulePreview, RuleRequest
from app.rules.selection import (
    Exclusion,
    ScanPosition,
    TurnEnd,
    compile_rule_filter,
    scan_turn_ends,
    select_thread_ends,
)
from app.service import Service
from app.verdicts.queries import fetch_stored_verdicts

BATCH_SIZE = 50


class PreviewParams(BaseModel):
    """The stored parameters of a preview job."""

    name: str
    definition: RuleDefinition
    since: datetime


async def build_preview_params(
    conn: Connection, service: Service, tenant: str, name: str, request: RuleRequest | None
) -> PreviewParams:
    """Validate `request`, or the saved rule if it is `None`, and return the job's parameters."""
    if request is None:
        rule = await get_rule(conn, tenant, name)
        definition, since = rule.definition, rule.since
    else:
        definition, since = request.definition, request.since or MIN_TIMESTAMP
    await compile_rule_filter(service.cel, definition)
    await load_rule_judges(conn, service, tenant, definition)
    return PreviewParams(name=name, definition=definition, since=since)


async def _run_preview(job: RunningJob) -> RulePreview:
    """Count the stored turns by what the job's rule would do with them, and estimate the cost."""
    service, params = job.service, PreviewParams.model_validate(job.params)
    rule = Rule(key=0, tenant=job.tenant, is_paused=False, **dict(params))
    async with service.db.connection() as conn:
        judges = await load_rule_judges(conn, service, job.tenant, rule.definition)
        workspaces = await get_workspaces(conn, job.tenant, None)
    await catch_up_follower(service, INDEXER, workspaces)
    preview = RulePreview()
    async for turn_ends in _scan_batches(service, rule):
        async with service.db.connection() as conn:
            requests: list[EvaluationRequest] = []
            for match in await build_requests(conn, service.cel, rule, judges, turn_ends):
                _count_turn(preview, match)
                if not isinstance(match, Exclusion):
                    requests += match
            verdict_ids = [request.verdict_id for request in requests]
            stored_verdicts = await fetch_stored_verdicts(conn, verdict_ids)
        for request in requests:
            if request.verdict_id not in stored_verdicts:
                _count_evaluation(preview, service.config, request)
        await job.report_progress(preview.selected, None)
    await job.report_progress(preview.selected, preview.selected)
    return preview


PREVIEW_JOB = JobKind("rule_preview", _run_preview)


async def _scan_batches(service: Service, rule: Rule) -> AsyncGenerator[Sequence[TurnEnd]]:
    """Yield, in batches, one turn end for each stored turn or thread that the rule selects."""
    position: ScanPosition | None = ScanPosition()
    while position is not None:
        async with service.db.connection() as conn:
            turn_ends, position = await scan_turn_ends(conn, rule, position)
            if rule.is_on_threads:
                turn_ends = await select_thread_ends(conn, rule, turn_ends)
        for batch in batched(turn_ends, BATCH_SIZE, strict=False):
            yield batch


def _count_turn(preview: RulePreview, match: list[EvaluationRequest] | Exclusion) -> None:
    """Add one selected turn to the count for its status, and record the first error."""
    if isinstance(match, Exclusion):
        status, errors = match.status, [match.reason] if match.status == "failed" else []
    else:
        errors = [str(request.input) for request in match if isinstance(request.input, InputFailed)]
        status = "failed" if errors else "would_judge"
    preview.selected += 1
    setattr(preview, status, getattr(preview, status) + 1)
    if errors and not preview.first_error:
        preview.first_error = errors[0]


def _count_evaluation(preview: RulePreview, config: Config, request: EvaluationRequest) -> None:
    """Add one request and its estimated cost to the totals, unless its input failed."""
    if isinstance(request.input, InputFailed):
        return
    preview.evaluations += 1
    cost, total = estimate_cost(config, request.judge, request.input), preview.estimated_cost
    preview.estimated_cost = None if cost is None or total is None else total + cost
