"""The job that publishes a finished experiment to Langfuse, through evalr's experiment tracker.

The tracker is given the stored outputs and verdicts, so no candidate or judge runs again.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from evalr.core import Dataset, Example, Score, Verdict, scores
from opentelemetry import context, trace
from pydantic import BaseModel

from app.base.errors import Problem
from app.db.pagination import PageRequest, encode_cursor
from app.experiments.judges import PinnedJudge
from app.experiments.queries import Experiment, lock_idle_experiment, require_ended_items
from app.experiments.results import list_items
from app.experiments.schemas import ExperimentItem, ItemOutput
from app.integrations.langfuse.clients import get_score_sink, get_sdk_client
from app.integrations.langfuse.errors import LANGFUSE_RETRY_POLICY, LangfuseError
from app.integrations.langfuse.scores import ConfirmedScoreSink
from app.jobs.queries import JobSubmitter, get_job
from app.jobs.runner import RunningJob
from app.jobs.schemas import Job

if TYPE_CHECKING:
    from app.integrations.langfuse.sdk import SdkClient

PUBLICATION_JOB_KIND = "experiment publication"

ITEM_BATCH_SIZE = 50
"""The number of items between two flushes. The SDK drops spans when its queue is full."""


class PublishedInput(BaseModel):
    """An item's input in Langfuse, which pairs the items of two runs by their input."""

    example_id: str


class PublishedOutput(ItemOutput):
    """An item's output in Langfuse."""

    position: int
    status: str


class MissingResultError(Exception):
    """An item has no output or no verdict. The SDK logs the message, so it is only a code."""


@dataclass(frozen=True)
class StoredVerdictEvaluator:
    """An evalr evaluator that returns a judge's stored verdicts."""

    judge: PinnedJudge
    items_by_position: dict[int, ExperimentItem]

    @property
    def name(self) -> str:
        """The judge's name."""
        return self.judge.name

    async def evaluate(self, output: PublishedOutput) -> Verdict[BaseModel]:
        """Return the judge's stored verdict on `output`, or raise `MissingResultError`."""
        for verdict in self.items_by_position[output.position].verdicts:
            if (verdict.judge, verdict.version) == (self.judge.name, self.judge.version):
                return Verdict(
                    value=self.judge.feedback_type.model.model_validate(verdict.value),
                    evaluator=self.name,
                    latency=verdict.latency or 0,
                    **verdict.model_dump(include={"version", "confidence", "cost"}),
                )
        raise MissingResultError("no_verdict")


async def submit_publication(submitter: JobSubmitter, experiment_id: str) -> Job:
    """Submit the publication of an experiment, which must have ended, and return the job."""
    experiment = await lock_idle_experiment(submitter.conn, submitter.tenant, experiment_id)
    await require_ended_items(submitter.conn, experiment)
    return await submitter.submit_job(
        PUBLICATION_JOB_KIND,
        {"experiment": experiment_id},
        resource=f"/experiments/{experiment_id}",
    )


async def publish_experiment(job: RunningJob) -> dict[str, Any]:
    """Send an experiment's items to Langfuse as one run, and return the job's result.

    After a crash it resumes from the job's recorded progress, in the same run.
    """
    shared_client = await get_sdk_client(job.service, job.tenant)
    client = shared_client.copy_for_experiment(hashlib.sha256(job.id.encode()).hexdigest()[:16])
    sink = get_score_sink(job.service, job.tenant)
    async with job.service.db.transaction() as conn:
        experiment = await lock_idle_experiment(conn, job.tenant, job.params["experiment"])
        published_count = (await get_job(conn, job.tenant, job.id)).progress.done
        [(item_count, last_position)] = await conn.fetch(
            """SELECT (SELECT count(*) FROM experiment_items WHERE experiment = $1),
                      (SELECT coalesce(max(position), 0) FROM (
                           SELECT position FROM experiment_items WHERE experiment = $1
                           ORDER BY position LIMIT $2) published_items)""",
            experiment.key,
            published_count,
        )
    run_name = f"{experiment.setup.name} - {experiment.setup.id}"
    context.attach(context.Context())  # Otherwise every item would join the job's own trace.
    while True:
        page = PageRequest(ITEM_BATCH_SIZE, encode_cursor(last_position))
        async with job.service.db.connection() as conn:
            items = (await list_items(conn, experiment, page)).items
        if not items:
            return {"run_name": run_name, "items": published_count}
        try:
            await _publish_items(client, sink, experiment, run_name, items)
        except LangfuseError as error:
            detail = f"{error} {published_count} of {item_count} items were published before that."
            raise Problem(detail, code="langfuse_failed") from None
        published_count += len(items)
        last_position = items[-1].position
        await job.report_progress(published_count, item_count)


async def _publish_items(
    client: SdkClient,
    sink: ConfirmedScoreSink,
    experiment: Experiment,
    run_name: str,
    items: Sequence[ExperimentItem],
) -> None:
    """Send the traces and scores of `items`, and return once Langfuse has confirmed them.

    Only the span exporter retries traces: running the tracker again would duplicate them.
    """
    previous_failure_count = client.failed_export_count
    item_scores = await _export_traces(client, experiment, run_name, items)
    if client.failed_export_count > previous_failure_count:
        raise LangfuseError("Langfuse did not accept the traces. Check its keys and `base_url`.")
    await LANGFUSE_RETRY_POLICY.call(lambda: sink.record(item_scores))


async def _export_traces(
    client: SdkClient, experiment: Experiment, run_name: str, items: Sequence[ExperimentItem]
) -> list[Score]:
    """Export a trace for each of `items`, and return the scores to attach to those traces."""
    from evalr.langfuse import LangfuseExperimentTracker

    setup = experiment.setup
    items_by_position = {item.position: item for item in items}
    task_span_ids: dict[str, str] = {}

    async def get_stored_output(example: Example[PublishedInput, BaseModel]) -> PublishedOutput:
        item = items_by_position[int(example.id)]
        span_id = trace.get_current_span().get_span_context().span_id
        task_span_ids[example.id] = trace.format_span_id(span_id)
        if item.output is None or item.status in ("failed", "timed_out"):
            raise MissingResultError(item.errors[0].code if item.errors else item.status)
        return PublishedOutput(**dict(item.output), position=item.position, status=item.status)

    examples = [
        Example[PublishedInput, BaseModel](
            id=str(item.position),
            input=PublishedInput(example_id=item.example_id),
            metadata=item.model_dump(mode="json", include={"repetition", "usage", "errors"}),
        )
        for item in items
    ]
    evaluators: Any = [
        StoredVerdictEvaluator(judge, items_by_position) for judge in experiment.judges
    ]
    result = await LangfuseExperimentTracker(client).run_experiment(
        setup.name,
        dataset=Dataset(setup.dataset, examples, input_type=PublishedInput, verdict_type=BaseModel),
        task=get_stored_output,
        evaluators=evaluators,
        run_name=run_name,
        metadata=setup.labels
        | {"dataset": experiment.dataset_reference, "candidate": setup.candidate.kind},
    )
    type_names = {
        (judge.name, judge.version): judge.feedback_type.name for judge in experiment.judges
    }
    return [
        score
        for item_result in result.items
        for verdict in item_result.verdicts
        for score in scores(
            verdict,
            type_name=type_names[verdict.evaluator, verdict.version],
            trace_id=item_result.trace_id,
            span_id=task_span_ids[item_result.example_id],
        )
    ]
