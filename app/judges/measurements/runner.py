"""Submits and runs measurements. Items are stored as they finish, so a retry resumes the job."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from app.base.errors import InvalidRequest
from app.budgets.queries import Budget
from app.datasets.queries import (
    DatasetVersion,
    StoredExample,
    count_examples,
    get_dataset_version,
    iterate_example_pages,
)
from app.datasets.records import get_conversation_key
from app.db.pool import TRANSIENT_DATABASE_ERRORS, retry_on_outage
from app.jobs.queries import JobSubmitter
from app.jobs.runner import RunningJob
from app.jobs.schemas import Job
from app.judges.agreement.reports import LabelledVerdict, parse_feedback_value
from app.judges.costs import require_known_cost
from app.judges.examples import evaluate_example, get_compatible_dataset
from app.judges.judge import Judge
from app.judges.measurements import queries
from app.judges.measurements.queries import MEASUREMENTS, MeasurementSetup, NewItem
from app.judges.measurements.reports import build_measurement_report
from app.judges.measurements.schemas import MeasurementRequest
from app.judges.queries import load_judge, lock_and_load_judge
from app.service import Service

FLUSH_INTERVAL_SECONDS = 0.02
"""How long finished items are buffered, so that they are inserted together."""


async def submit_measurement(
    service: Service, submitter: JobSubmitter, judge_ref: str, request: MeasurementRequest
) -> Job:
    """Validate `request`, store a measurement of the judge, and return its queued job."""
    conn = submitter.conn
    judge = await lock_and_load_judge(conn, submitter.tenant, judge_ref)
    dataset = await get_compatible_dataset(service, conn, judge, request.dataset)
    if not await count_examples(conn, dataset, request.split):
        raise InvalidRequest.for_field("split" if request.split else "dataset", "has no examples")
    if request.budget and request.budget.max_cost is not None:
        require_known_cost(service.config, judge)
    measurement_id, job = await MEASUREMENTS.submit_job(submitter, judge)
    setup = MeasurementSetup(
        id=measurement_id,
        tenant=judge.tenant,
        judge=judge.name,
        version=judge.version,
        job_id=job.id,
        dataset=dataset.name,
        dataset_version=dataset.version,
        split=request.split,
        concurrency=request.concurrency,
        budget=request.budget.model_dump(exclude_none=True) if request.budget else {},
    )
    await queries.insert_measurement(conn, setup)
    return job


async def run_measurement(job: RunningJob) -> dict[str, Any]:
    """Evaluate the examples that have no item yet, then store the report and return it."""
    service = job.service
    # One snapshot, since an erasure may move the measurement to another dataset version.
    async with service.db.snapshot() as conn:
        setup = await queries.get_measurement_setup(conn, job.params)
        judge = await load_judge(conn, job.tenant, f"{setup.judge}@{setup.version}")
        dataset = await get_dataset_version(conn, job.tenant, setup.dataset, setup.dataset_version)
        example_count = await count_examples(conn, dataset, setup.split)
    attempt = _MeasurementAttempt(job, setup, judge, dataset, example_count)
    await job.report_progress(0, example_count)
    await attempt.evaluate_remaining_examples()
    await job.report_progress(example_count, example_count)
    report = await build_measurement_report(
        service, setup.id, judge, attempt.clusters, attempt.unlabelled_count
    )
    async with service.db.transaction() as conn:
        report = await queries.store_report(conn, setup.id, report)
    return {
        "id": setup.id,
        "judge": setup.judge,
        "version": setup.version,
        "dataset": setup.dataset,
        "dataset_version": setup.dataset_version,
        **report.model_dump(mode="json"),
    }


class _MeasurementAttempt:
    """The state of one attempt at a measurement's job."""

    def __init__(
        self,
        job: RunningJob,
        setup: MeasurementSetup,
        judge: Judge,
        dataset: DatasetVersion,
        example_count: int,
    ) -> None:
        self.clusters: dict[str, str] = {}
        """The conversation of each example, by id."""
        self.unlabelled_count = 0
        self._job, self._service = job, job.service
        self._setup, self._judge, self._dataset = setup, judge, dataset
        self._budget = Budget(job.tenant, setup.id, **setup.budget) if setup.budget else None
        self._example_count, self._stored_count = example_count, 0
        self._buffered_items: list[NewItem] = []

    async def evaluate_remaining_examples(self) -> None:
        """Evaluate and store each example that has no item. A failure keeps the finished items."""
        slots = asyncio.Semaphore(self._setup.concurrency)
        try:
            async with asyncio.TaskGroup() as background_tasks:
                flush_task = background_tasks.create_task(self._flush_periodically())
                async with asyncio.TaskGroup() as evaluation_tasks:
                    async for example in self._iterate_remaining_examples():
                        await slots.acquire()
                        task = evaluation_tasks.create_task(self._evaluate_example(example))
                        task.add_done_callback(lambda _: slots.release())
                flush_task.cancel()
        except BaseException:
            with suppress(*TRANSIENT_DATABASE_ERRORS):
                await self._flush_items()
            raise
        await retry_on_outage(self._flush_items)

    async def _iterate_remaining_examples(self) -> AsyncIterator[StoredExample]:
        """Yield the examples that have no item yet, and record every example's cluster."""
        async for examples in iterate_example_pages(
            self._service, self._dataset, self._setup.split
        ):
            async with self._service.db.connection() as conn:
                evaluated_ids = await queries.find_evaluated_ids(
                    conn, self._setup.id, [example.id for example in examples]
                )
            self._stored_count += len(evaluated_ids)
            for example in examples:
                self.clusters[example.id] = get_conversation_key(example.record)
                if example.id not in evaluated_ids:
                    yield example

    async def _evaluate_example(self, example: StoredExample) -> None:
        """Evaluate `example` and buffer its item, or only count it if it has no valid label."""
        verdict_type = self._judge.feedback_type.model
        label = parse_feedback_value(verdict_type, example.record["verdict"])
        if label is None:
            self.unlabelled_count += 1
            return
        evaluation = await evaluate_example(
            self._service, self._judge, self._dataset, example, self._budget
        )
        verdict = parse_feedback_value(verdict_type, evaluation.value)
        self._buffered_items.append(
            NewItem(
                measurement=self._setup.id,
                example_id=example.id,
                workspace=example.workspace,
                thread_id=example.thread_id,
                status=evaluation.status,
                agreement=LabelledVerdict(label, verdict).score if verdict else None,
                expected=label,
                evaluation=evaluation,
            )
        )

    async def _flush_periodically(self) -> None:
        """Insert the buffered items every `FLUSH_INTERVAL_SECONDS`, until cancelled."""
        while True:
            await asyncio.sleep(FLUSH_INTERVAL_SECONDS)
            await retry_on_outage(self._flush_items)

    async def _flush_items(self) -> None:
        """Insert the buffered items. They stay in the buffer until the insert has succeeded."""
        items = self._buffered_items.copy()
        if not items:
            return
        async with self._service.db.connection() as conn:
            await queries.insert_items(conn, self._setup.id, self._dataset.key, items)
        del self._buffered_items[: len(items)]
        self._stored_count += len(items)
        done_count = self._stored_count + self.unlabelled_count
        await self._job.report_progress(done_count, self._example_count)
