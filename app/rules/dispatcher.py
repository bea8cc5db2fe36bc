"""The dispatcher, which claims queued turns for one worker and schedules their evaluations.

The live queue and the backfill queue have separate concurrency limits, so neither waits for the
other. Each is served round-robin by tenant, and within a tenant by rule. Turns are claimed,
prepared and stored in batches, but each is evaluated in its own task, so a slow call delays no
other.
"""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import count

from app.base.concurrency import run_in_background
from app.base.errors import InvalidRequest
from app.config import Callee, Config
from app.db.notifications import Subscription
from app.db.pool import TRANSIENT_DATABASE_ERRORS, retry_on_outage
from app.judges.definitions import RemoteJudgeRequest
from app.judges.evaluators import get_pinned_model
from app.judges.judge import Judge
from app.rules.evaluations import (
    Decision,
    PreparedTurn,
    TurnUpdate,
    evaluate_turn,
    prepare_turns,
    store_updates,
)
from app.rules.leases import (
    Lease,
    claim_turns,
    fetch_rules_with_due_turns,
    release_leases,
    renew_leases,
)
from app.rules.queries import Rule
from app.rules.queue import QUEUE_TOPIC
from app.service import Service

logger = logging.getLogger(__name__)

CLAIM_BATCH_SIZE = 32
MAX_LIVE_LEASES_PER_RULE = 64
MAX_BACKFILL_LEASES_PER_RULE = 32
TENANT_LIMIT_FACTOR = 4
"""A tenant's limit on leases in a queue, as a multiple of a rule's."""

MAX_CONCURRENT_WRITES = 3
RENEWALS_PER_LEASE = 4
DRAIN_TIMEOUT_SECONDS = 3.0
DRAIN_POLL_SECONDS = 0.05

_INTERNAL_ERROR = Decision("failed", "The service failed. The worker's log says why.")


async def run_dispatcher(service: Service) -> None:
    """Judge queued turns until cancelled."""
    await Dispatcher(service).run()


@dataclass(slots=True)
class _ActiveTurn:
    """A turn that this worker has claimed and not yet stored or released."""

    lease: Lease
    rule: Rule
    is_live: bool
    evaluation_task: asyncio.Task[None] | None = None


class Dispatcher:
    """One worker's leases, evaluation tasks and unwritten results."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._lease_duration = timedelta(seconds=service.settings.lease_duration)
        # By outcome id:
        self._active_turns: dict[int, _ActiveTurn] = {}
        # By rule key:
        self._pending_updates = defaultdict[int, list[TurnUpdate]](list)
        self._writer_tasks: dict[int, asyncio.Task[None]] = {}
        # By `is_live`:
        self._subscriptions: dict[bool, Subscription] = {}
        self._has_due_turns: dict[bool, bool] = {}

        self._write_limiter = asyncio.Semaphore(MAX_CONCURRENT_WRITES)
        self._backfill_limiters: dict[Callee, asyncio.Semaphore] = {}

    async def run(self) -> None:
        """Serve both queues until cancelled, then drain the active turns."""
        async with run_in_background(self._renew_periodically()):
            try:
                async with asyncio.TaskGroup() as task_group:
                    for is_live in (True, False):
                        task_group.create_task(retry_on_outage(partial(self._serve_queue, is_live)))
            finally:
                await self._drain_turns()

    async def _serve_queue(self, is_live: bool) -> None:
        """Repeatedly claim a batch for each tenant, from its least recently served rule."""
        claim_numbers = count(1)
        last_claim_numbers = Counter[int]()
        with self._service.notifier.subscribe(QUEUE_TOPIC) as subscription:
            self._subscriptions[is_live] = subscription
            while True:
                async with self._service.db.connection() as conn:
                    rules = await fetch_rules_with_due_turns(conn, is_live=is_live)
                self._has_due_turns[is_live] = bool(rules)
                rules = [rule for rule in rules if self._get_claim_limit(rule, is_live) > 0]
                rules.sort(key=lambda rule: last_claim_numbers[rule.key], reverse=True)
                next_rule_by_tenant = {rule.tenant: rule for rule in rules}
                claimed_count = 0
                for rule in next_rule_by_tenant.values():
                    last_claim_numbers[rule.key] = next(claim_numbers)
                    claimed_count += await self._claim_batch(rule, is_live)
                if not claimed_count:
                    await subscription.wait_for_keys()

    def _get_claim_limit(self, rule: Rule, is_live: bool) -> int:
        """Return how many turns of `rule` this worker may claim from the live or backfill queue."""
        rule_limit = MAX_LIVE_LEASES_PER_RULE if is_live else MAX_BACKFILL_LEASES_PER_RULE
        tenant_turns = [
            turn
            for turn in self._active_turns.values()
            if turn.is_live == is_live and turn.rule.tenant == rule.tenant
        ]
        return min(
            CLAIM_BATCH_SIZE,
            rule_limit - sum(turn.rule.key == rule.key for turn in tenant_turns),
            rule_limit * TENANT_LIMIT_FACTOR - len(tenant_turns),
        )

    async def _claim_batch(self, rule: Rule, is_live: bool) -> int:
        """Claim a batch of the rule's turns, start their evaluations, and return their number."""
        async with self._service.db.connection() as conn:
            leases = await claim_turns(
                conn,
                rule,
                is_live=is_live,
                limit=self._get_claim_limit(rule, is_live),
                excluded_ids=list(self._active_turns),
                duration=self._lease_duration,
            )
        for lease in leases:
            self._active_turns[lease.outcome_id] = _ActiveTurn(lease, rule, is_live)
        for lease in await _process_batch(partial(self._start_evaluations, rule, is_live), leases):
            self._buffer_update(rule, TurnUpdate(lease, _INTERNAL_ERROR))
        return len(leases)

    async def _start_evaluations(self, rule: Rule, is_live: bool, leases: Sequence[Lease]) -> None:
        """Start a task for each turn that is ready, and return the others to the queue."""
        async with self._service.db.connection() as conn:
            turns = await prepare_turns(conn, self._service, rule, leases, is_live=is_live)
            ready_ids = {turn.lease.outcome_id for turn in turns}
            deferred_leases = [lease for lease in leases if lease.outcome_id not in ready_ids]
            if deferred_leases:
                delay = await release_leases(conn, deferred_leases)
                self._remove_active_turns(deferred_leases)
                wake_queue = self._subscriptions[is_live].add_key
                asyncio.get_running_loop().call_later(delay.total_seconds(), wake_queue)
        for turn in turns:
            task = asyncio.create_task(self._run_evaluation(rule, is_live, turn))
            self._active_turns[turn.lease.outcome_id].evaluation_task = task

    async def _run_evaluation(self, rule: Rule, is_live: bool, turn: PreparedTurn) -> None:
        """Evaluate one turn. An unexpected error is logged, and the turn fails."""
        report_update = partial(self._buffer_update, rule)
        get_limiter = partial(self._get_limiter, is_live)
        try:
            await evaluate_turn(self._service, rule, turn, report_update, get_limiter)
        except Exception:
            logger.exception("Evaluating a turn failed", extra={"rule": rule.key})
            report_update(TurnUpdate(turn.lease, _INTERNAL_ERROR))

    def _get_limiter(self, is_live: bool, judge: Judge) -> AbstractAsyncContextManager[object]:
        """Return a limit that keeps backfills to 3/4 of a model's or an endpoint's concurrency."""
        callee = None if is_live else _find_first_callee(self._service.config, judge)
        if callee is None:
            return nullcontext()
        limit = max(callee.max_concurrency * 3 // 4, 1)
        return self._backfill_limiters.setdefault(callee, asyncio.Semaphore(limit))

    def _buffer_update(self, rule: Rule, update: TurnUpdate) -> None:
        """Add `update` to the rule's next write, and start the rule's writer if it has none."""
        self._pending_updates[rule.key].append(update)
        if rule.key not in self._writer_tasks:
            self._writer_tasks[rule.key] = asyncio.create_task(self._flush_updates(rule.key))

    async def _flush_updates(self, rule_key: int) -> None:
        """Write a rule's updates until none is pending. Its locked rows delay no other rule."""

        async def write_updates(updates: Sequence[TurnUpdate]) -> None:
            async with self._service.db.transaction() as conn:
                await store_updates(conn, rule_key, updates)

        while self._pending_updates[rule_key]:
            async with self._write_limiter:
                updates = self._pending_updates.pop(rule_key)
                failed_updates = await _process_batch(write_updates, updates)
                failures = [TurnUpdate(update.lease, _INTERNAL_ERROR) for update in failed_updates]
                await _process_batch(write_updates, failures)
            self._remove_active_turns([update.lease for update in updates if update.decision])
        del self._pending_updates[rule_key], self._writer_tasks[rule_key]

    def _remove_active_turns(self, leases: Sequence[Lease]) -> None:
        """Stop tracking `leases`, and wake each queue that has due turns for the freed capacity."""
        for lease in leases:
            turn = self._active_turns.get(lease.outcome_id)
            if turn and turn.lease.token == lease.token:
                del self._active_turns[lease.outcome_id]
                if self._has_due_turns[turn.is_live]:
                    self._subscriptions[turn.is_live].add_key()

    async def _renew_periodically(self) -> None:
        """Renew the leases until cancelled. Unlike a `PeriodicTask`, it runs during the drain."""
        while True:
            await asyncio.sleep(self._lease_duration.total_seconds() / RENEWALS_PER_LEASE)
            if self._active_turns:
                await retry_on_outage(self._renew_active_leases)

    async def _renew_active_leases(self) -> None:
        """Renew every lease, and cancel the evaluation of a turn whose lease has been lost."""
        turns = dict(self._active_turns)
        leases = [turn.lease for turn in turns.values()]
        async with self._service.db.connection() as conn:
            lost_leases = await renew_leases(conn, leases, self._lease_duration)
        for lease in lost_leases:
            task = turns[lease.outcome_id].evaluation_task
            if task and task.cancel():
                self._remove_active_turns([lease])

    async def _drain_turns(self) -> None:
        """Wait `DRAIN_TIMEOUT_SECONDS` for the active turns, then cancel and release the rest."""
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_TIMEOUT_SECONDS):
                while self._active_turns:  # noqa: ASYNC110
                    await asyncio.sleep(DRAIN_POLL_SECONDS)
        turns = self._active_turns.values()
        tasks = [turn.evaluation_task for turn in turns if turn.evaluation_task]
        tasks += self._writer_tasks.values()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if leases := [turn.lease for turn in self._active_turns.values()]:
            with suppress(*TRANSIENT_DATABASE_ERRORS):
                async with self._service.db.connection() as conn:
                    await release_leases(conn, leases)


def _find_first_callee(config: Config, judge: Judge) -> Callee | None:
    """Return the first model or endpoint that `judge` calls, if it is still configured."""
    with suppress(InvalidRequest):
        for leaf in judge.leaves:
            if isinstance(leaf.definition, RemoteJudgeRequest):
                return config.get_endpoint(leaf.tenant, leaf.definition.endpoint)
            if leaf.pins.model:
                return get_pinned_model(config, leaf)
    return None


async def _process_batch[T](
    operation: Callable[[Sequence[T]], Awaitable[None]], items: Sequence[T]
) -> list[T]:
    """Apply `operation` to `items`, retrying through outages, and return those that it fails on.

    If the batch fails, each item is tried alone, so that one bad item fails no other.
    """
    try:
        if items:
            await retry_on_outage(lambda: operation(items))
    except Exception:
        if len(items) > 1:
            return [item for item in items if await _process_batch(operation, [item])]
        logger.exception("Preparing or storing a rule's turn failed")
        return list(items)
    return []
