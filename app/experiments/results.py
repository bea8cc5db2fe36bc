"""Reads an experiment's results so far: its totals, its mean scores and its items."""

from collections.abc import Sequence
from string.templatelib import Template

import sqlalchemy as sa

from app.base.errors import NotFound
from app.budgets.queries import get_spending
from app.db.pagination import Page, PageRequest, fetch_page
from app.db.pool import Connection, Row
from app.db.statements import fetch_row, fetch_rows, fetch_value
from app.experiments.queries import Experiment
from app.experiments.schemas import (
    ExperimentDetails,
    ExperimentItem,
    ExperimentItemDetails,
    ExperimentScore,
    ItemCounts,
    ItemError,
    ItemUsage,
    ItemVerdict,
)
from evalr_connector.protocol import ReplayStatus

_REMOTE_COST_NOTE = (
    "The application pays for a `remote` candidate's models. That cost is in `usage`, as the "
    "application reports it, and outside the budget."
)
_GENERIC_TOOLS_NOTE = (
    "A `model` candidate runs with artifactr's generic tools only. The application's own "
    "tools, validators and rendering were absent."
)


async def get_experiment_details(conn: Connection, experiment: Experiment) -> ExperimentDetails:
    """Return an experiment's setup and results. The counts add up if `conn` is a snapshot."""
    [totals] = await fetch_rows(
        conn,
        t"""SELECT (SELECT count(*) FROM experiment_items WHERE experiment = {experiment.key})
                       AS total,
                   count(*) AS ended,
                   count(*) FILTER (WHERE status = 'completed') AS completed,
                   count(*) FILTER (WHERE status = 'paused') AS paused,
                   count(*) FILTER (WHERE status = 'failed') AS failed,
                   count(*) FILTER (WHERE status = 'timed_out') AS timed_out,
                   avg(latency::numeric)::float8 AS latency,
                   avg(input_tokens::numeric)::float8 AS input_tokens,
                   avg(output_tokens::numeric)::float8 AS output_tokens,
                   avg(cost::numeric)::float8 AS cost
            FROM ({_select_ended_items(experiment)}) AS item""",
    )
    return ExperimentDetails(
        **dict(experiment.setup),
        total=totals["total"],
        pending=totals["total"] - totals["ended"],
        counts=ItemCounts(**totals),
        usage=ItemUsage(**totals),
        unscored=await count_unscored_items(conn, experiment, experiment.judge_references),
        scores=await _compute_mean_scores(conn, experiment),
        spending=await get_spending(conn, experiment.budget),
        notes=_get_notes(experiment),
    )


async def count_unscored_items(
    conn: Connection, experiment: Experiment, judge_references: Sequence[str]
) -> int:
    """Count the ended items that have an output but lack a verdict from one of the judges."""
    return await fetch_value(
        conn,
        t"""SELECT count(*) FROM ({_select_ended_items(experiment)}) AS item
            WHERE {build_unscored_condition(experiment, judge_references)}""",
    )


def build_unscored_condition(experiment: Experiment, judge_references: Sequence[str]) -> Template:
    """Return a SQL condition: `item` has an output but lacks one of the judges' verdicts."""
    return t"""item.status IN ('completed', 'paused') AND {len(judge_references)} > (
        SELECT count(scores) FROM experiment_verdicts AS verdict
        WHERE verdict.experiment = {experiment.key} AND verdict.position = item.position
          AND verdict.judge = ANY({list(judge_references)}::text[]))"""


async def list_items(
    conn: Connection,
    experiment: Experiment,
    page: PageRequest,
    *,
    status: ReplayStatus | None = None,
    example_id: str | None = None,
) -> Page[ExperimentItem]:
    """Return a page of the ended items, by position, optionally filtered."""
    conditions = []
    if status is not None:
        conditions.append(sa.column("status") == status)
    if example_id is not None:
        conditions.append(sa.column("example_id") == example_id)
    return await fetch_page(
        conn,
        t"{_select_item_results(experiment)} WHERE {sa.and_(sa.true(), *conditions)}",
        page,
        order_by=[sa.column("position", sa.Integer)],
        build_item=lambda row: _build_item(row, experiment),
    )


async def get_item(conn: Connection, experiment: Experiment, position: int) -> ExperimentItem:
    """Return the item at `position`, or raise `NotFound` if there is none or it has not ended."""
    row = await fetch_row(conn, t"{_select_item_results(experiment)} WHERE position = {position}")
    if row is None:
        raise NotFound(f"The experiment has no item {position} that has ended.")
    return _build_item(row, experiment)


async def get_item_details(
    conn: Connection, experiment: Experiment, position: int
) -> ExperimentItemDetails:
    """Return the ended item at `position` with the events of its replay, or raise `NotFound`."""
    item = await get_item(conn, experiment, position)
    events = await conn.fetchval(
        "SELECT context -> 'events' FROM experiment_items WHERE experiment = $1 AND position = $2",
        experiment.key,
        position,
    )
    return ExperimentItemDetails(**dict(item), events=events)


def _select_ended_items(experiment: Experiment) -> Template:
    """Select the ended items. Once the job has ended, those that never ran count as failed."""
    has_ended = t"ended" if experiment.is_running else t"true"
    return t"""
        SELECT experiment, position, example_id, repetition, workspace, thread_id, output, error,
               coalesce(status, 'failed') AS status, status IS NULL AS never_ran,
               latency, input_tokens, output_tokens, cost
        FROM experiment_items WHERE experiment = {experiment.key} AND {has_ended}"""


def _select_item_results(experiment: Experiment) -> Template:
    """Select the ended items, each with its workspace's id and its judges' results."""
    return t"""
        SELECT *, (SELECT id FROM workspaces WHERE key = item.workspace) AS workspace_id,
               ARRAY(SELECT outcome FROM experiment_verdicts
                     WHERE experiment = item.experiment AND position = item.position
               ) AS judge_results
        FROM ({_select_ended_items(experiment)}) AS item"""


def _build_item(row: Row, experiment: Experiment) -> ExperimentItem:
    """Convert a row of `_select_item_results` to an item with its verdicts and errors."""
    judge_order = [(judge.name, judge.version) for judge in experiment.judges]
    judge_results = sorted(
        row["judge_results"],
        key=lambda result: judge_order.index((result["judge"], result["version"])),
    )
    errors = [ItemError(**result) for result in judge_results if "code" in result]
    if row["never_ran"]:
        errors.insert(0, _build_never_ran_error(experiment))
    elif row["error"]:
        errors.insert(0, ItemError(**row["error"]))
    return ExperimentItem(
        **row,
        usage=ItemUsage(**row),
        verdicts=[ItemVerdict(**result) for result in judge_results if "value" in result],
        errors=errors,
    )


def _build_never_ran_error(experiment: Experiment) -> ItemError:
    """Build the error of an item whose job was cancelled or failed before its turn ended."""
    return ItemError(
        code="cancelled" if experiment.setup.status == "cancelled" else "job_failed",
        detail="The job ended before this item's replay did. To run it, "
        f"POST /experiments/{experiment.setup.id}/retries.",
    )


async def _compute_mean_scores(conn: Connection, experiment: Experiment) -> list[ExperimentScore]:
    """Return the mean and the count of each score of each of the experiment's judges."""
    rows = await conn.fetch(
        """SELECT judge, number, avg(value::numeric)::float8 AS mean, count(value) AS n
           FROM experiment_verdicts, unnest(scores) WITH ORDINALITY AS score (value, number)
           WHERE experiment = $1 GROUP BY judge, number""",
        experiment.key,
    )
    means = {(row["judge"], row["number"]): {"mean": row["mean"], "n": row["n"]} for row in rows}
    return [
        ExperimentScore(
            judge=judge.name,
            version=judge.version,
            name=score.name,
            **means.get((judge.reference, number), {"mean": None, "n": 0}),
        )
        for judge in experiment.judges
        for number, score in enumerate(judge.scores, 1)
    ]


def _get_notes(experiment: Experiment) -> list[str]:
    """Return the caveats for the candidate's kind: generic tools, or a cost outside the budget."""
    match experiment.setup.candidate.kind:
        case "model":
            return [_GENERIC_TOOLS_NOTE]
        case "remote" if experiment.budget.max_cost is not None:
            return [_REMOTE_COST_NOTE]
        case _:
            return []
