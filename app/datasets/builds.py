"""The job that builds a dataset version from the logs of a tenant's workspaces."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from app.base.errors import (
    InvalidRequest,
    Problem,
    convert_validation_errors,
    summarize_field_errors,
)
from app.catalog.feedback_types import FeedbackType
from app.catalog.queries import get_feedback_type
from app.cel.expressions import CelRuntime, Expression, ExpressionFailed
from app.datasets.publication import (
    ExampleWriter,
    NewExample,
    create_unpublished_version,
    discard_version,
    find_version_by_job,
    publish_version,
    summarize_version,
)
from app.datasets.queries import DatasetVersion, count_examples
from app.datasets.records import Record, get_verdict_type
from app.datasets.replays import build_replay_metadata
from app.datasets.schemas import DatasetRequest
from app.datasets.sources import (
    ExampleSource,
    count_sources,
    describe_logged_feedback,
    iterate_source_pages,
)
from app.db.locks import Lock, acquire_lock
from app.db.pool import Connection
from app.inputs.built_in import InputFailed
from app.inputs.context import CONTEXT_VARIABLES, Context, build_context_variables
from app.inputs.definitions import Input
from app.inputs.queries import fetch_contexts, get_input
from app.jobs.runner import RunningJob
from app.log.followers import catch_up_follower
from app.log.indexer import INDEXER
from app.log.workspaces import Workspace, get_workspaces
from app.service import Service

MAX_CONCURRENT_PAGES = 2
"""Postgres stores one page while Python builds the next."""
MAX_SKIP_DETAIL_LENGTH = 500
FILTER_VARIABLES = (*CONTEXT_VARIABLES, "feedback", "given_by", "workspace_id")

type SkipReason = Literal[
    "type_changed", "target_missing", "input_failed", "filter_failed", "repeated_id"
]


class Omission(NamedTuple):
    """Why one source did not become an example."""

    reason: SkipReason | Literal["superseded", "filtered"]
    detail: str = ""


class SkipSummary(BaseModel):
    """How many sources were skipped for one reason."""

    reason: SkipReason
    count: int
    first: str
    """The first such source, and its error."""


class OmissionCounts(BaseModel):
    """The fields of a build's result that count the sources that did not become examples."""

    superseded: int = 0
    filtered: int = 0
    skipped: int = 0
    skips: list[SkipSummary] = []

    def add_omissions(self, omissions: Iterable[Omission]) -> None:
        """Count `omissions`, and keep the detail of the first skip of each reason."""
        for reason, detail in omissions:
            if reason == "superseded":
                self.superseded += 1
            elif reason == "filtered":
                self.filtered += 1
            else:
                self._add_skip(reason, detail)

    def _add_skip(self, reason: SkipReason, detail: str) -> None:
        """Count one skipped source under `reason`, and keep `detail` if it is the first."""
        self.skipped += 1
        for summary in self.skips:
            if summary.reason == reason:
                summary.count += 1
                return
        first = detail[:MAX_SKIP_DETAIL_LENGTH]
        self.skips.append(SkipSummary(reason=reason, count=1, first=first))


@dataclass(frozen=True)
class RecordBuilder:
    """Converts sources to example records, with one build's feedback type, input and filter."""

    cel: CelRuntime
    feedback_type: FeedbackType | None
    input: Input
    filter: Expression | None = None

    async def build_records(
        self, conn: Connection, workspace: Workspace, sources: Sequence[ExampleSource]
    ) -> AsyncIterator[Record | Omission]:
        """Yield a record or an omission for each source, in order.

        Each record repeats its thread, so it is built only when it is consumed. The indexer must
        have reached the sources' `seq`.
        """
        contexts = await fetch_contexts(
            conn, workspace, [(source.target, source.max_context_seq) for source in sources]
        )
        for source, context in zip(sources, contexts, strict=True):
            # Without CEL nothing below suspends, so let other tasks run between two records.
            await asyncio.sleep(0)
            result = await self._build_record(workspace, source, context)
            if isinstance(result, Omission):
                result = Omission(result.reason, f"`{source.id}`: {result.detail}")
            yield result

    async def _build_record(
        self, workspace: Workspace, source: ExampleSource, context: Context | None
    ) -> Record | Omission:
        """Return the example record of `source`, or an `Omission` with why it has none."""
        if source.is_superseded:
            return Omission("superseded")
        try:
            verdict = self._validate_feedback(source)
        except ValidationError as error:
            field_errors = convert_validation_errors(error.errors())
            return Omission("type_changed", summarize_field_errors(field_errors))
        if context is None or not source.id:
            return Omission("target_missing", f"its {source.target.kind} is not in the log here")
        try:
            if not await self._matches_filter(workspace, source, verdict, context):
                return Omission("filtered")
            input_instance = await self.input.build_instance(self.cel, context)
        except ExpressionFailed as error:
            return Omission("filter_failed", str(error))
        except InputFailed as error:
            return Omission("input_failed", str(error))
        return {
            "id": source.id,
            "input": input_instance.model_dump(mode="json"),
            "verdict": verdict,
            "reference": None,
            "trace_id": context.trace_id,
            "metadata": _build_metadata(workspace, source, context),
        }

    def _validate_feedback(self, source: ExampleSource) -> dict[str, Any] | None:
        """Return the source's feedback, if any, in its type's form, or raise `ValidationError`."""
        if source.feedback is None:
            return None
        verdict = get_verdict_type(self.feedback_type).model_validate(source.feedback)
        return verdict.model_dump(mode="json")

    async def _matches_filter(
        self,
        workspace: Workspace,
        source: ExampleSource,
        verdict: dict[str, Any] | None,
        context: Context,
    ) -> bool:
        """Return whether `source` passes the build's CEL filter, or `True` without a filter."""
        if self.filter is None:
            return True
        variables = build_context_variables(context, self.filter.variables) | {
            "feedback": verdict,
            "given_by": source.given_by and source.given_by.model_dump(),
            "workspace_id": workspace.id,
        }
        return await self.filter.matches(variables)


async def plan_build(
    service: Service, conn: Connection, tenant: str, recipe: DatasetRequest
) -> dict[str, Any]:
    """Validate `recipe`, and return the job's parameters, with copies of its type and input."""
    await _compile_filter(service, recipe)
    await get_workspaces(conn, tenant, recipe.workspaces)
    feedback_type = None
    if recipe.feedback_type:
        feedback_type = asdict(await get_feedback_type(conn, tenant, recipe.feedback_type))
    input = await get_input(conn, tenant, recipe.input)
    return {"recipe": recipe, "feedback_type": feedback_type, "input": input.definition}


async def run_build(job: RunningJob) -> dict[str, Any]:
    """Build and publish the version that `plan_build` planned, and return the job's result."""
    service = job.service
    recipe = DatasetRequest(**job.params["recipe"])
    feedback_type = job.params["feedback_type"] and FeedbackType(**job.params["feedback_type"])
    input = Input(**job.params["input"])
    async with service.db.connection() as conn:
        workspaces = await get_workspaces(conn, job.tenant, recipe.workspaces)
        interrupted_version = await find_version_by_job(conn, job.tenant, job.id)
    if interrupted_version and not interrupted_version.is_published:
        await discard_version(service, interrupted_version)
    await catch_up_follower(service, INDEXER, workspaces)
    filter_expression = await _compile_filter(service, recipe)
    builder = RecordBuilder(service.cel, feedback_type, input, filter_expression)
    async with service.db.connection() as conn:
        version = await create_unpublished_version(
            conn,
            job.tenant,
            recipe.name,
            job_id=job.id,
            feedback_type=feedback_type,
            input=input,
            recipe=recipe,
        )
    try:
        omission_counts = await _store_examples(job, version, builder, recipe, workspaces)
        version = await publish_version(service, version)
    except Problem:
        await discard_version(service, version)
        raise
    return await summarize_version(service, version) | omission_counts.model_dump()


async def _compile_filter(service: Service, recipe: DatasetRequest) -> Expression | None:
    """Compile the recipe's CEL `filter`, if it has one, or raise `InvalidRequest`."""
    if not recipe.filter:
        return None
    return await service.cel.compile_filter(recipe.filter, FILTER_VARIABLES)


async def _store_examples(
    job: RunningJob,
    version: DatasetVersion,
    builder: RecordBuilder,
    recipe: DatasetRequest,
    workspaces: Sequence[Workspace],
) -> OmissionCounts:
    """Add the examples of `recipe` to `version`, or raise `InvalidRequest` if there are none."""
    service = job.service
    async with service.db.connection() as conn:
        total = sum([await count_sources(conn, workspace, recipe) for workspace in workspaces])
    omission_counts = OmissionCounts()
    source_count = 0
    for workspace in workspaces:
        # Results are taken in the pages' order, so a skip's `first` does not depend on timing.
        page_tasks: deque[asyncio.Task[list[Omission]]] = deque()
        async with asyncio.TaskGroup() as task_group:
            async for sources in iterate_source_pages(service, workspace, recipe):
                if len(page_tasks) == MAX_CONCURRENT_PAGES:
                    omission_counts.add_omissions(await page_tasks.popleft())
                await job.report_progress(source_count, total)
                store = _store_page(service, version, builder, workspace, sources, source_count + 1)
                page_tasks.append(task_group.create_task(store))
                source_count += len(sources)
        for task in page_tasks:
            omission_counts.add_omissions(task.result())
    await job.report_progress(source_count, source_count)
    async with service.db.connection() as conn:
        if not await count_examples(conn, version):
            detail = await _explain_empty_build(
                conn, recipe, workspaces, source_count, omission_counts
            )
            raise InvalidRequest(detail, code="empty_dataset")
    return omission_counts


async def _store_page(
    service: Service,
    version: DatasetVersion,
    builder: RecordBuilder,
    workspace: Workspace,
    sources: Sequence[ExampleSource],
    first_position: int,
) -> list[Omission]:
    """Add the examples of one page of sources to `version`, and return the page's omissions."""
    omissions: list[Omission] = []
    async with service.db.transaction() as conn:
        # The lock prevents an erasure between reading the contexts and storing the examples.
        await acquire_lock(conn, Lock.WORKSPACE, workspace.key, shared=True)
        writer = ExampleWriter(conn, version)
        position = first_position
        async for result in builder.build_records(conn, workspace, sources):
            if isinstance(result, Omission):
                omissions.append(result)
            else:
                writer.add_example(NewExample(position, workspace.key, result))
            if writer.is_full:
                await writer.flush_buffer()
            position += 1
        await writer.flush_buffer()
    duplicate = Omission("repeated_id", f"one in `{workspace.id}`, whose id an earlier example has")
    return omissions + [duplicate] * writer.duplicate_count


def _build_metadata(
    workspace: Workspace, source: ExampleSource, context: Context
) -> dict[str, Any]:
    """Return artifactr's example metadata, and for a turn also what a replay needs.

    Unlike artifactr's, an artifact version's `thread_id` is the thread in which it was written.
    """
    metadata = {
        "tenant_id": workspace.tenant,
        "workspace_id": workspace.id,
        "thread_id": context.thread and context.thread.id,
        "target": source.target.kind,
        **source.target.model_dump(exclude={"kind", "thread_id"}),
        "given_by": source.given_by and source.given_by.participant,
        "seq": source.seq,
    }
    return metadata | build_replay_metadata(context) if source.target.kind == "turn" else metadata


async def _explain_empty_build(
    conn: Connection,
    recipe: DatasetRequest,
    workspaces: Sequence[Workspace],
    source_count: int,
    omission_counts: OmissionCounts,
) -> str:
    """Return an error detail with why no example was built, and which feedback the log has."""
    if not workspaces:
        return "There are no workspaces yet. Send a log first."
    requested = f"`{recipe.feedback_type}` feedback" if recipe.feedback_type else "ended turns"
    sentences = [f"No example was built from the {requested}."]
    restrictions = [name for name in ("targets", "since", "until") if getattr(recipe, name)]
    if source_count:
        causes = [
            f"{skip.count} were skipped, such as {skip.first}" for skip in omission_counts.skips
        ]
        if omission_counts.filtered:
            causes.append(f"the filter refused {omission_counts.filtered}")
        if omission_counts.superseded:
            causes.append(f"{omission_counts.superseded} were rated again later")
        sentences.append(f"Of the {source_count} that matched, {'; '.join(causes)}.")
    elif restrictions:
        sentences.append(f"There is none within your {' and '.join(restrictions)}.")
    logged_feedback = ", ".join(await describe_logged_feedback(conn, workspaces))
    sentences.append(f"The log has {logged_feedback or 'no feedback at all'}.")
    if "by evaluators" in logged_feedback:
        sentences.append("Evaluators' feedback counts only with `include_evaluators`.")
    return " ".join(sentences)
