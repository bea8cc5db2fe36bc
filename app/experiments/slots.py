"""The queue task of one concurrency slot, which runs and judges an experiment's items in turn."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Concatenate, TypedDict

from app.base.errors import NotFound, Problem
from app.budgets.queries import charge_evaluations
from app.datasets.queries import get_dataset_version
from app.datasets.records import Record
from app.datasets.replays import parse_recorded_context
from app.db.notifications import send_notification
from app.db.pool import TRANSIENT_DATABASE_ERRORS, Connection, retry_on_outage
from app.experiments.candidates import run_turn
from app.experiments.claims import (
    ClaimedItem,
    SlotLease,
    claim_items,
    delete_slot,
    lease_slot,
    save_results,
)
from app.experiments.judges import ItemJudge, load_item_judges
from app.experiments.outcomes import TurnOutcome, build_item_error
from app.experiments.queries import get_experiment, halt_experiment
from app.experiments.schemas import ItemError, ItemVerdict
from app.integrations.errors import OverBudget
from app.jobs.queue import enqueue_items
from app.jobs.runner import run_until_job_ends
from app.service import Service

logger = logging.getLogger(__name__)

SLOT_TASK_NAME = "experiment lane"

SLOT_ENDED_TOPIC = "experiment-lane-ended"
"""Notified with an experiment's key when one of its slots has no more work."""

TIME_SLICE_SECONDS = 3.0
"""How long a slot claims items before it is requeued, so that the least busy worker gets it."""

FREE_BATCH_SIZE = 50
"""How many items are claimed at once if neither the candidate nor a judge makes a call."""

_OVER_BUDGET_ERROR = ItemError(
    code="over_budget", detail="The budget ran out. Retry with a larger one."
)


class SlotPayload(TypedDict):
    """The stored payload of a slot's queue item."""

    tenant: str
    job: str
    experiment: str
    judges: list[str]
    lane: int
    """The slot's number."""


async def run_slot(service: Service, payload: SlotPayload) -> None:
    """Run a slot for one time slice, then requeue it, or delete it if no items remain."""
    async with service.db.connection() as conn:
        try:
            experiment = await get_experiment(conn, payload["tenant"], payload["experiment"])
        except NotFound:
            return
        if experiment.setup.job_id != payload["job"] or not experiment.is_running:
            return
        lease = await lease_slot(conn, experiment, payload["lane"])
    try:
        runner = _SlotRunner(service, lease, await _load_judges(service, payload))
        has_more_items = await run_until_job_ends(service, payload["job"], runner.run_time_slice())
    except TRANSIENT_DATABASE_ERRORS:
        raise
    except Exception as error:  # The queue would retry it forever, and the job would never end.
        async with service.db.connection() as conn:
            await halt_experiment(conn, experiment, build_item_error(_convert_to_problem(error)))
        has_more_items = False
    async with service.db.transaction() as conn:
        if has_more_items:
            await enqueue_items(conn, SLOT_TASK_NAME, [payload])
        else:
            await delete_slot(conn, lease)
            await send_notification(conn, SLOT_ENDED_TOPIC, experiment.key)


async def _load_judges(service: Service, payload: SlotPayload) -> list[ItemJudge]:
    """Load the judges that `payload` names, bound to the experiment's current dataset version."""
    # One snapshot, since an erasure may replace the experiment's dataset version.
    async with service.db.snapshot() as conn:
        experiment = await get_experiment(conn, payload["tenant"], payload["experiment"])
        dataset = await get_dataset_version(conn, experiment.tenant, experiment.dataset_reference)
        return await load_item_judges(
            conn, dataset, payload["judges"], is_replayed=experiment.is_replayed
        )


@dataclass(frozen=True)
class _SlotRunner:
    """Claims, runs, judges and saves items under one lease."""

    service: Service
    lease: SlotLease
    judges: Sequence[ItemJudge]

    async def run_time_slice(self) -> bool:
        """Process items for `TIME_SLICE_SECONDS`, and return whether any may remain.

        A replayed item is judged while the next one is being replayed.
        """
        is_replayed = self.lease.experiment.is_replayed
        is_free = not is_replayed and all(judge.is_free for judge in self.judges)
        batch_size = FREE_BATCH_SIZE if is_free else 1
        deadline = time.monotonic() + TIME_SLICE_SECONDS
        last_position, previous_task = 0, None
        async with asyncio.TaskGroup() as task_group:
            while time.monotonic() < deadline:
                items = await self._run_query(
                    claim_items, self.lease, after_position=last_position, limit=batch_size
                )
                if not items:
                    return False
                last_position = items[-1].position
                for item in items:
                    await self._prepare_item(item)
                    await asyncio.sleep(0)  # A batch must not block the event loop.
                task = task_group.create_task(self._finish_items(items, previous_task))
                if not is_replayed:
                    await task
                elif previous_task:
                    await previous_task
                previous_task = task
        return True

    async def _prepare_item(self, item: ClaimedItem) -> None:
        """Run the item's turn. If it has already run, only load the context that judges need."""
        needs_context = not all(judge.uses_stored_input for judge in self.judges)
        if item.status is None:
            outcome = await self._compute_outcome(item.record, needs_context=needs_context)
            item.set_outcome(outcome)
            await self._halt_if_over_budget(outcome.error)
        elif item.record and needs_context and not self.lease.experiment.is_replayed:
            item.context = parse_recorded_context(item.record)

    async def _compute_outcome(self, record: Record | None, *, needs_context: bool) -> TurnOutcome:
        """Run an example's turn. Any error but a database outage becomes a failed outcome."""
        try:
            if record is None:
                raise NotFound("The example has been deleted.", code="example_deleted")
            experiment = self.lease.experiment
            return await run_turn(self.service, experiment, record, needs_context=needs_context)
        except TRANSIENT_DATABASE_ERRORS:
            raise
        except Exception as error:
            return TurnOutcome.from_problem(_convert_to_problem(error))

    async def _finish_items(
        self, items: Sequence[ClaimedItem], previous_task: asyncio.Task[None] | None
    ) -> None:
        """Judge and save `items`. An unexpected error fails only the item that causes it."""
        try:
            await self._judge_and_save_items(items, previous_task)
        except TRANSIENT_DATABASE_ERRORS:
            raise
        except Exception as error:
            if len(items) > 1:
                for item in items:
                    await self._finish_items([item], previous_task)
            else:
                self._fail_item(items[0], _convert_to_problem(error))
                await self._run_query(save_results, self.lease, items, is_final=True)

    def _fail_item(self, item: ClaimedItem, problem: Problem) -> None:
        """Replace the item's unsaved and missing results with `problem`. Stored results remain."""
        item.unsaved_verdicts.clear()
        if item.unsaved_outcome:
            item.set_outcome(TurnOutcome.from_problem(problem))
        for judge in self.judges:
            if item.is_awaiting_judge(judge.pinned):
                item.add_judge_result(judge.pinned, judge.build_error(problem.code, problem.detail))

    async def _judge_and_save_items(
        self, items: Sequence[ClaimedItem], previous_task: asyncio.Task[None] | None
    ) -> None:
        """Run each judge once `previous_task` has ended, and save the results.

        Results are also saved before each slow judge, so that a crash repeats few paid calls.
        """
        for judge in self.judges:
            if not judge.is_free and any(item.has_unsaved_results for item in items):
                await self._run_query(save_results, self.lease, items, is_final=False)
            if previous_task:
                await previous_task
            await self._judge_items(judge, items)
        await self._run_query(save_results, self.lease, items, is_final=True)

    async def _judge_items(self, judge: ItemJudge, items: Sequence[ClaimedItem]) -> None:
        """Add the judge's result to each item that awaits it, within the experiment's budget."""
        item_inputs = []
        for item in items:
            if item.record and item.is_awaiting_judge(judge.pinned):
                input = await judge.build_input(self.service.cel, item.record, item.context)
                if isinstance(input, ItemError):
                    item.add_judge_result(judge.pinned, input)
                else:
                    item_inputs.append((item, input))
        if not item_inputs:
            return
        budget = self.lease.experiment.budget
        charged_count = await self._run_query(charge_evaluations, budget, len(item_inputs))
        for index, (item, input) in enumerate(item_inputs):
            if index < charged_count:
                result = await judge.evaluate_input(self.service, budget, input)
            else:
                problem = OverBudget("max_evaluations")
                result = judge.build_error(problem.code, problem.detail)
            item.add_judge_result(judge.pinned, result)
            await self._halt_if_over_budget(result)
            await asyncio.sleep(0)

    async def _halt_if_over_budget(self, result: ItemVerdict | ItemError | None) -> None:
        """Stop further replays after `over_budget`: they cost money, and could not be judged."""
        experiment = self.lease.experiment
        is_over_budget = isinstance(result, ItemError) and result.code == "over_budget"
        if is_over_budget and experiment.is_replayed:
            await self._run_query(halt_experiment, experiment, _OVER_BUDGET_ERROR)

    async def _run_query[T, **P](
        self,
        query: Callable[Concatenate[Connection, P], Awaitable[T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Run `query` on a connection, retrying through outages so that no paid result is lost."""

        async def run_attempt() -> T:
            async with self.service.db.connection() as conn:
                return await query(conn, *args, **kwargs)

        return await retry_on_outage(run_attempt)


def _convert_to_problem(error: Exception) -> Problem:
    """Return `error` if it is a `Problem`. Otherwise log it, and return an `internal` one."""
    if isinstance(error, Problem):
        return error
    logger.error("An experiment's item failed", exc_info=error)
    return Problem("The item failed. The worker's log says why.", code="internal")
