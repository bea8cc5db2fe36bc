"""Evaluates leased turns: prepares a batch, calls the judges, and stores their results.

Each verdict is paid for once, whichever rules need it, and is stored as soon as it arrives, so a
crash loses no completed evaluation.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Self
from uuid import UUID

from opentelemetry import trace
from opentelemetry.trace import INVALID_SPAN_CONTEXT, NonRecordingSpan, SpanContext, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from pydantic import BaseModel

from app.base.errors import InvalidRequest, NotFound
from app.base.text import sanitize_text
from app.budgets.queries import charge_evaluations
from app.catalog.feedback_types import TASK_COMPLETION
from app.cel.expressions import CelRuntime
from app.db.pool import Connection, retry_on_outage
from app.inputs.built_in import InputFailed
from app.judges.costs import require_known_cost
from app.judges.evaluation import evaluate_input
from app.judges.judge import Judge
from app.judges.queries import load_judge
from app.judges.schemas import Evaluation
from app.measures.completions import Completion, record_verdict_completions
from app.rules.leases import (
    Lease,
    lock_leased_rows,
    release_verdicts,
    reserve_verdicts,
    select_quiet_threads,
)
from app.rules.queries import Rule
from app.rules.schemas import JudgeResult, JudgeStatus, RuleDefinition, RuleStatus
from app.rules.selection import (
    Exclusion,
    TurnEnd,
    build_target,
    build_workspace,
    compile_rule_filter,
    find_early_exclusion,
    match_turn_ends,
)
from app.service import Service
from app.verdicts.identity import compute_subject_hash, compute_verdict_id
from app.verdicts.queries import NewVerdict, StoredVerdict, fetch_stored_verdicts, store_verdicts

MAX_ATTEMPTS = 5
WEBHOOK_TIMEOUT = timedelta(seconds=3)
"""How long a turn waits for its webhook, if the rule needs its labels or its span."""

RESERVATION_RETRY_SECONDS = 0.2

_STATUSES_BY_SEVERITY: tuple[JudgeStatus, ...] = ("judged", "handed_off", "over_budget", "failed")

type GetLimiter = Callable[[Judge], AbstractAsyncContextManager[object]]
"""Returns the concurrency limit under which a judge is called."""


@dataclass(slots=True)
class EvaluationRequest:
    """One judge version to run on one turn or thread."""

    judge: Judge
    verdict_id: UUID
    input: BaseModel | InputFailed
    is_ready: bool = False
    """The verdict is stored, or reserved for this request. The fields below are then valid."""
    stored_verdict: StoredVerdict | None = None
    is_charged: bool = False
    """The rule's budget has been charged for the evaluation."""


@dataclass(frozen=True, slots=True)
class Decision:
    """The final status of a row of `rule_outcomes`, and what explains it."""

    status: RuleStatus
    reason: str
    judge_refs: Sequence[str] = ()
    results: Sequence[JudgeResult] | None = None

    @classmethod
    def from_results(cls, results: Sequence[JudgeResult]) -> Self:
        """Combine the judges' `results` for one turn into a decision with the most severe status.

        A verdict therefore never hides another judge's failure.
        """
        judge_refs = [f"{result.judge}@{result.version}" for result in results]
        statuses: list[JudgeStatus] = [result.status for result in results]
        reasons = [f"{result.judge}: {result.reason}" for result in results if result.reason]
        reason = " ".join(reasons) or f"Judged by {', '.join(judge_refs)}."
        return cls(max(statuses, key=_STATUSES_BY_SEVERITY.index), reason, judge_refs, results)


@dataclass(frozen=True, slots=True)
class PreparedTurn:
    """A leased turn that has either a decision already, or one request for each judge."""

    lease: Lease
    decision: Decision | None = None
    requests: Sequence[EvaluationRequest] = ()


@dataclass(frozen=True, slots=True)
class TurnUpdate:
    """A result to store for a leased turn. The turn's last update has its `decision`."""

    lease: Lease
    decision: Decision | None = None
    verdict: NewVerdict | None = None
    reserved_verdict_id: UUID | None = None
    """The reservation to release."""
    evaluation_count: int = 0
    cost: float = 0


async def load_rule_judges(
    conn: Connection, service: Service, tenant: str, definition: RuleDefinition
) -> list[Judge]:
    """Return the distinct judge versions that the rule's `judges` resolve to now.

    Raises:
        InvalidRequest: A judge is missing, cannot judge what the rule is `on`, or has an unknown
            cost while the rule has a `max_cost`.
    """
    judges: dict[str, Judge] = {}
    for index, ref in enumerate(definition.judges):
        field = f"judges[{index}]"
        try:
            judge = await load_judge(conn, tenant, ref)
        except NotFound as error:
            raise InvalidRequest.for_field(field, error.detail) from None
        if incompatibility := _describe_incompatibility(judge, definition.on):
            raise InvalidRequest.for_field(field, f"`{ref}` {incompatibility}")
        if definition.budget and definition.budget.max_cost is not None:
            require_known_cost(service.config, judge)
        judges[judge.ref] = judge
    return list(judges.values())


async def build_requests(
    conn: Connection,
    cel: CelRuntime,
    rule: Rule,
    judges: Sequence[Judge],
    turn_ends: Sequence[TurnEnd],
) -> list[list[EvaluationRequest] | Exclusion]:
    """Return for each of `turn_ends`, in order, one request per judge or the turn's exclusion."""
    matches = await match_turn_ends(conn, cel, rule, turn_ends)
    contexts = {
        index: match for index, match in enumerate(matches) if not isinstance(match, Exclusion)
    }
    requests: dict[int, list[EvaluationRequest]] = {index: [] for index in contexts}
    for judge in judges:
        assert judge.input is not None
        inputs = await judge.input.build_instances(cel, list(contexts.values()))
        for index, judge_input in zip(contexts, inputs, strict=True):
            verdict_id = _compute_request_verdict_id(rule, turn_ends[index], judge)
            requests[index].append(EvaluationRequest(judge, verdict_id, judge_input))
    return [
        match if isinstance(match, Exclusion) else requests[index]
        for index, match in enumerate(matches)
    ]


async def prepare_turns(
    conn: Connection, service: Service, rule: Rule, leases: Sequence[Lease], *, is_live: bool
) -> list[PreparedTurn]:
    """Match a batch of leased turns, build their inputs, and charge the rule's budget for them.

    Omits a turn that is still waiting for its webhook, and a thread that is not quiet.
    """
    crash_reason = f"A worker crashed in each of {MAX_ATTEMPTS} attempts, perhaps out of memory."
    turns = [
        PreparedTurn(lease, Decision("failed", crash_reason))
        for lease in leases
        if lease.attempts > MAX_ATTEMPTS
    ]
    expression = await compile_rule_filter(service.cel, rule.definition)
    needs_labels = expression is not None and "labels" in expression.variables
    ready_leases = [
        lease
        for lease in leases
        if lease.attempts <= MAX_ATTEMPTS
        and not _is_awaiting_webhook(rule, lease, needs_labels=needs_labels, is_live=is_live)
    ]
    if ready_leases and rule.is_on_threads:
        ready_leases = await select_quiet_threads(conn, rule, ready_leases)
    if not ready_leases:
        return turns

    judges, judge_failure = [], None
    try:
        judges = await load_rule_judges(conn, service, rule.tenant, rule.definition)
    except InvalidRequest as error:
        judge_failure = Decision("failed", f"The rule cannot use its judges: {error.detail}")
    judge_refs = [judge.ref for judge in judges]
    turn_ends = [lease.turn_end for lease in ready_leases]
    matches = await build_requests(conn, service.cel, rule, judges, turn_ends)
    for lease, match in zip(ready_leases, matches, strict=True):
        if isinstance(match, Exclusion):
            turns.append(PreparedTurn(lease, Decision(match.status, match.reason, judge_refs)))
        else:
            turns.append(PreparedTurn(lease, judge_failure, match))
    valid_requests = [
        (turn.lease, request)
        for turn in turns
        for request in turn.requests
        if not isinstance(request.input, InputFailed)
    ]
    if valid_requests:
        await _reserve_and_charge(conn, rule, valid_requests)
    return turns


async def evaluate_turn(
    service: Service,
    rule: Rule,
    turn: PreparedTurn,
    report_update: Callable[[TurnUpdate], None],
    get_limiter: GetLimiter,
) -> None:
    """Run a turn's requests concurrently, and pass each result to `report_update` as it arrives."""
    if turn.decision:
        report_update(TurnUpdate(turn.lease, turn.decision))
        return
    results: dict[str, JudgeResult] = {}

    async def run_and_report(request: EvaluationRequest) -> None:
        result, update = await _run_request(service, rule, turn.lease, request, get_limiter)
        results[request.judge.ref] = result
        if len(results) == len(turn.requests):
            ordered_results = [results[request.judge.ref] for request in turn.requests]
            update = replace(update, decision=Decision.from_results(ordered_results))
        report_update(update)

    async with asyncio.TaskGroup() as task_group:
        for request in turn.requests:
            task_group.create_task(run_and_report(request))


async def store_updates(conn: Connection, rule_key: int, updates: Sequence[TurnUpdate]) -> None:
    """Store a batch of one rule's decisions and verdicts, in the caller's transaction.

    An update whose lease has been lost only adds to the rule's totals and ends its reservation.
    """
    await conn.execute(
        "UPDATE rules SET evaluations = evaluations + $2, cost = cost + $3 WHERE key = $1",
        rule_key,
        sum(update.evaluation_count for update in updates),
        sum(update.cost for update in updates),
    )
    leases = [update.lease for update in updates]
    tokens = await lock_leased_rows(conn, leases)
    valid_updates = [
        update for update in updates if tokens.get(update.lease.outcome_id) == update.lease.token
    ]
    await _store_decisions(conn, valid_updates)
    reserved_ids = [update.reserved_verdict_id for update in updates if update.reserved_verdict_id]
    await release_verdicts(conn, reserved_ids, leases)
    verdicts = [update.verdict for update in valid_updates if update.verdict]
    if verdicts:
        await record_verdict_completions(conn, _extract_completions(verdicts))
        await store_verdicts(conn, verdicts)


def _describe_incompatibility(judge: Judge, on: str) -> str | None:
    """Return why `judge` cannot serve a rule that is `on` turns or threads, if it cannot."""
    if judge.input is None or not judge.input.is_buildable:
        return f"reads a dataset's inputs, which no {on} has. Give it an `input`, such as `turn`"
    if judge.input.name == "artifact":
        return f"reads an artifact version, and the rule is on {on}s. Give it another `input`"
    feedback_type = judge.feedback_type
    if on not in feedback_type.targets:
        other_target = "thread" if on == "turn" else "turn"
        hint = f'. Use "on": "{other_target}"' if other_target in feedback_type.targets else ""
        return f"gives `{feedback_type.name}`, which cannot be given on a {on}{hint}"
    return None


def _compute_request_verdict_id(rule: Rule, turn_end: TurnEnd, judge: Judge) -> UUID:
    """Return the id that the verdict of `judge` on the rule's target at `turn_end` has."""
    workspace, target = build_workspace(rule, turn_end), build_target(rule, turn_end)
    subject_hash = compute_subject_hash(workspace, target, judge.name, judge.version)
    return compute_verdict_id(subject_hash, turn_end.seq)


def _is_awaiting_webhook(rule: Rule, lease: Lease, *, needs_labels: bool, is_live: bool) -> bool:
    """Return whether the turn should wait for the labels or the span in its webhook."""
    if lease.turn_end.labels is not None or lease.queued_for >= WEBHOOK_TIMEOUT:
        return False
    needs_span = is_live and lease.trace_id is not None
    return (needs_labels or needs_span) and not find_early_exclusion(rule, lease.turn_end)


async def _reserve_and_charge(
    conn: Connection, rule: Rule, leased_requests: Sequence[tuple[Lease, EvaluationRequest]]
) -> None:
    """Reserve the requests' verdict ids, and charge the rule's budget for the new evaluations.

    A request gets `is_ready` if its verdict is stored or was reserved. Those without a stored
    verdict get `is_charged`, in order, as far as the budget allows.
    """
    leases = {request.verdict_id: lease for lease, request in leased_requests}
    reserved_ids = await reserve_verdicts(conn, leases)
    stored_verdicts = await fetch_stored_verdicts(conn, list(leases))
    ready_requests = [
        request
        for _, request in leased_requests
        if request.verdict_id in reserved_ids or request.verdict_id in stored_verdicts
    ]
    new_requests = [
        request for request in ready_requests if request.verdict_id not in stored_verdicts
    ]
    charged_count = (
        await charge_evaluations(conn, rule.budget, len(new_requests)) if new_requests else 0
    )
    for request in ready_requests:
        request.is_ready = True
        request.stored_verdict = stored_verdicts.get(request.verdict_id)
    for request in new_requests[:charged_count]:
        request.is_charged = True


async def _run_request(
    service: Service, rule: Rule, lease: Lease, request: EvaluationRequest, get_limiter: GetLimiter
) -> tuple[JudgeResult, TurnUpdate]:
    """Get one judge's verdict on a turn, and return the result and the update to store.

    It waits while another lease has reserved the verdict. It then reuses the stored verdict, or
    calls the judge if the budget was charged.
    """
    judge, judge_input = request.judge, request.input
    if isinstance(judge_input, InputFailed):
        reason = f"Its input cannot be built: {judge_input}."
        return _build_result(request, "failed", reason), TurnUpdate(lease)

    async def retry_reservation() -> None:
        async with service.db.connection() as conn:
            await _reserve_and_charge(conn, rule, [(lease, request)])

    while not request.is_ready:
        await asyncio.sleep(RESERVATION_RETRY_SECONDS)
        await retry_on_outage(retry_reservation)
    update = TurnUpdate(lease, reserved_verdict_id=request.verdict_id)
    if request.stored_verdict:  # Storing it again turns its write-back on, if this rule's is.
        verdict = replace(request.stored_verdict, write_back=rule.definition.write_back)
        return _build_result(request, "judged"), replace(update, verdict=verdict)
    if not request.is_charged:
        reason = "The budget's `max_evaluations` is spent."
        return _build_result(request, "over_budget", reason), update

    async with get_limiter(judge):
        with trace.use_span(NonRecordingSpan(_get_parent_span(lease))):
            evaluation = await retry_on_outage(
                lambda: evaluate_input(
                    service, judge, judge_input, budget=rule.budget, is_charged=True
                )
            )
    has_started = evaluation.status != "over_budget" or bool(evaluation.cost)
    update = replace(update, evaluation_count=int(has_started), cost=evaluation.cost or 0)
    if error := evaluation.error:
        return _build_result(request, evaluation.status, error.detail, error.raw), update
    verdict = _build_verdict(rule, lease, judge, evaluation)
    return _build_result(request, "judged"), replace(update, verdict=verdict)


def _build_result(
    request: EvaluationRequest,
    status: JudgeStatus,
    reason: str | None = None,
    raw: str | None = None,
) -> JudgeResult:
    """Build one judge's `JudgeResult`, which has the verdict's id only if `status` is `judged`."""
    return JudgeResult(
        judge=request.judge.name,
        version=request.judge.version,
        status=status,
        verdict_id=request.verdict_id if status == "judged" else None,
        reason=reason,
        raw=raw,
    )


def _build_verdict(rule: Rule, lease: Lease, judge: Judge, evaluation: Evaluation) -> NewVerdict:
    """Build the verdict to store from a judge's successful `evaluation` of the leased turn."""
    turn_end, span = lease.turn_end, _parse_webhook_span(lease)
    copied_fields = {"value", "confidence", "truncated", "answered_by"}
    usage_fields = {"cost", "latency", "input_tokens", "output_tokens"}
    return NewVerdict(
        workspace=turn_end.workspace,
        target=build_target(rule, turn_end),
        seq=turn_end.seq,
        thread_id=turn_end.thread_id,
        run_id=None if rule.is_on_threads else turn_end.run_id,
        evaluator=judge.name,
        version=judge.version,
        feedback_type=judge.feedback_type.name,
        trace_id=trace.format_trace_id(span.trace_id) if span.is_valid else lease.trace_id,
        span_id=trace.format_span_id(span.span_id) if span.is_valid else None,
        write_back=rule.definition.write_back,
        **evaluation.model_dump(include=copied_fields | usage_fields),
    )


def _parse_webhook_span(lease: Lease) -> SpanContext:
    """Return the span in the webhook's `traceparent`, or an invalid one if there is none."""
    if lease.traceparent is None:
        return INVALID_SPAN_CONTEXT
    context = TraceContextTextMapPropagator().extract({"traceparent": lease.traceparent})
    return trace.get_current_span(context).get_span_context()


def _get_parent_span(lease: Lease) -> SpanContext:
    """Return the parent of an evaluation's spans.

    The log has a turn's trace id but no span id, so without a webhook one is derived from it.
    """
    span = _parse_webhook_span(lease)
    if span.is_valid or lease.trace_id is None:
        return span
    trace_id = int(lease.trace_id, 16)
    span_id = trace_id % 2**64 or 1
    return SpanContext(
        trace_id, span_id, is_remote=True, trace_flags=TraceFlags(TraceFlags.SAMPLED)
    )


async def _store_decisions(conn: Connection, updates: Sequence[TurnUpdate]) -> None:
    """Write the decisions among `updates` to `rule_outcomes`, which ends their leases."""
    rows = [
        {
            "id": update.lease.outcome_id,
            "status": update.decision.status,
            "reason": sanitize_text(update.decision.reason),
            "versions": update.decision.judge_refs,
            "results": update.decision.results,
        }
        for update in updates
        if update.decision
    ]
    await conn.execute(
        """UPDATE rule_outcomes
           SET status = decision.status, reason = decision.reason, versions = decision.versions,
               results = decision.results, updated_at = now(), claim = NULL, claimed_until = NULL
           FROM json_populate_recordset(NULL::rule_outcomes, $1) decision
           WHERE rule_outcomes.id = decision.id AND rule_outcomes.id = ANY($2)""",
        rows,
        [row["id"] for row in rows],
    )


def _extract_completions(verdicts: Sequence[NewVerdict]) -> list[Completion]:
    """Return the `task_completion` verdicts on threads, which the measures count."""
    return [
        Completion(
            workspace=verdict.workspace,
            thread_id=verdict.target.thread_id,
            evaluator=verdict.evaluator,
            version=verdict.version,
            seq=verdict.seq,
            completed=verdict.value["completed"],
        )
        for verdict in verdicts
        if verdict.feedback_type == TASK_COMPLETION.name and verdict.target.kind == "thread"
    ]
