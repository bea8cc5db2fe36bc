"""Aggregates the measures in total, by period and by dimension. The groups add up to the total."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from string.templatelib import Template
from typing import TypedDict

from app.base.errors import InvalidRequest
from app.db.pool import Connection
from app.db.statements import fetch_rows
from app.measures.corrections import compute_corrected_rates
from app.measures.drafts import MICROSECOND
from app.measures.periods import compute_period_boundaries
from app.measures.schemas import (
    DROPPED_OUTCOMES,
    Breakdown,
    BreakdownItem,
    CompletionRate,
    Completions,
    CorrectedRate,
    DropOff,
    EvaluatorCompletion,
    LastTurns,
    Measures,
    Metrics,
    Period,
    RateInterval,
    Rewrites,
    Series,
    SeriesItem,
)
from app.measures.selection import (
    SINGLE_GROUP,
    GroupKey,
    Selection,
    build_dimension,
    prefer_hash_plans,
)
from app.stats.proportions import compute_clopper_pearson_interval

MAX_GROUPS = 10_000


class _RateFields(TypedDict):
    rate: float | None
    interval: RateInterval | None


class _CompletionFields(_RateFields):
    threads: int
    completed: int


@dataclass
class _GroupCounts:
    """The counts of one group's threads and drafts. Evaluators are keyed by name and version."""

    thread_outcomes: Counter[str] = field(default_factory=Counter)
    draft_outcomes: Counter[str] = field(default_factory=Counter)
    dropped_by_last_turn: Counter[str] = field(default_factory=Counter)
    dropped_but_completed: int = 0
    people_completions: Counter[bool] = field(default_factory=Counter)
    evaluator_completions: dict[tuple[str, str], Counter[bool]] = field(
        default_factory=lambda: defaultdict(Counter)
    )
    corrected_rates: dict[tuple[str, str], CorrectedRate] = field(default_factory=dict)


async def compute_total(conn: Connection, selection: Selection) -> Measures:
    """Return the measures of the whole selection."""
    groups = await _count_groups(conn, selection, SINGLE_GROUP)
    return Measures(**vars(selection.freshness), **vars(_build_metrics(groups[None])))


async def compute_series(conn: Connection, selection: Selection, period: Period) -> Series:
    """Return the measures of each period, including empty ones.

    Without `since` and `until`, the series runs from the earliest row to the latest clock.
    """
    freshness, zone = selection.freshness, selection.query.tz
    first = selection.since or await _fetch_earliest_time(conn, selection)
    if selection.until:
        last = selection.until - MICROSECOND
    else:
        last = max(selection.clocks.values(), default=None)
    if first is None or last is None or last < first:
        return Series(**vars(freshness), items=[])
    boundaries = compute_period_boundaries(first, last, period, zone)
    groups = await _count_groups(conn, selection, t"width_bucket(at, {boundaries}::timestamptz[])")
    final_until = freshness.as_of - selection.query.window if freshness.as_of else boundaries[0]
    items = [
        SeriesItem(
            start=start.astimezone(zone),
            end=end.astimezone(zone),
            provisional=end > final_until or groups[bucket].thread_outcomes["pending"] > 0,
            **vars(_build_metrics(groups[bucket])),
        )
        for bucket, (start, end) in enumerate(pairwise(boundaries), 1)
    ]
    return Series(**vars(freshness), items=items)


async def compute_breakdown(conn: Connection, selection: Selection, dimension: str) -> Breakdown:
    """Return the measures for each value of `dimension`, sorted by value with `None` last."""
    groups = await _count_groups(conn, selection, build_dimension(dimension))
    if len(groups) > MAX_GROUPS:
        raise InvalidRequest.for_field(
            "by", f"has more than {MAX_GROUPS:,} values; select fewer threads"
        )
    items = [
        BreakdownItem(
            # The only integer keys are those of workspaces.
            value=selection.workspaces[key].id if isinstance(key, int) else key,
            **vars(_build_metrics(counts)),
        )
        for key, counts in groups.items()
    ]
    items.sort(key=lambda item: (item.value is None, item.value))
    return Breakdown(**vars(selection.freshness), by=dimension, items=items)


async def _fetch_earliest_time(conn: Connection, selection: Selection) -> datetime | None:
    """Return the time of the selected workspaces' earliest thread or draft, or `None`."""
    return await conn.fetchval(
        """SELECT min(least((SELECT min(at) FROM threads WHERE workspace = key),
                            (SELECT min(at) FROM drafts WHERE workspace = key)))
           FROM unnest($1::bigint[]) AS key""",
        selection.workspace_keys,
    )


async def _count_groups(
    conn: Connection, selection: Selection, grouping: Template
) -> defaultdict[GroupKey, _GroupCounts]:
    """Count the selection for each value of `grouping`. Any other key gives counts of zero."""
    groups = defaultdict[GroupKey, _GroupCounts](_GroupCounts)
    await prefer_hash_plans(conn)

    thread_rows = await fetch_rows(
        conn,
        t"""SELECT {grouping}, outcome, completed, last_turn, count(*)
            FROM ({selection.build_threads_query()}) selected GROUP BY 1, 2, 3, 4""",
    )
    for key, outcome, completed, last_turn, count in thread_rows:
        counts = groups[key]
        counts.thread_outcomes[outcome] += count
        if completed is not None:
            counts.people_completions[completed] += count
        if outcome in DROPPED_OUTCOMES:
            counts.dropped_by_last_turn[last_turn or "none"] += count
            counts.dropped_but_completed += count if completed else 0

    draft_rows = await fetch_rows(
        conn,
        t"""SELECT {grouping}, outcome, count(*)
            FROM ({selection.build_drafts_query()}) selected GROUP BY 1, 2""",
    )
    for key, outcome, count in draft_rows:
        groups[key].draft_outcomes[outcome] += count

    completion_rows = await fetch_rows(
        conn,
        t"""SELECT {grouping}, evaluator, version, judged.completed, count(*)
            FROM ({selection.build_subjects_query("thread")}) selected
            JOIN (SELECT * FROM completions WHERE {selection.workspace_condition}) judged
            USING (workspace, thread_id)
            GROUP BY 1, 2, 3, 4""",
    )
    for key, evaluator, version, completed, count in completion_rows:
        groups[key].evaluator_completions[evaluator, version][completed] += count

    if completion_rows:
        thread_counts = {key: counts.thread_outcomes.total() for key, counts in groups.items()}
        rates = await compute_corrected_rates(conn, selection, grouping, thread_counts)
        for (key, evaluator, version), rate in rates.items():
            groups[key].corrected_rates[evaluator, version] = rate
    return groups


def _build_metrics(counts: _GroupCounts) -> Metrics:
    """Compute the drop-off, rewrite and completion rates from one group's `counts`."""
    threads, drafts = counts.thread_outcomes, counts.draft_outcomes
    dropped_count = sum(threads[outcome] for outcome in DROPPED_OUTCOMES)
    measured_count = drafts["kept"] + drafts["rewritten"]
    return Metrics(
        drop_off=DropOff(
            **_compute_rate_fields(dropped_count, dropped_count + threads["continued"]),
            continued=threads["continued"],
            pending=threads["pending"],
            no_reply=threads["no_reply"],
            unresolved_proposal=threads["unresolved_proposal"],
            dropped=dropped_count,
            dropped_but_completed=counts.dropped_but_completed,
            dropped_by_last_turn=LastTurns(**counts.dropped_by_last_turn),
        ),
        rewrites=Rewrites(
            **_compute_rate_fields(drafts["rewritten"], measured_count),
            agent_revisions=measured_count,
            rewritten=drafts["rewritten"],
            rejected_proposals=drafts["rejected"],
            unmeasured=drafts["unmeasured"],
        ),
        completion=Completions(
            people=CompletionRate(**_compute_completion_fields(counts.people_completions)),
            evaluators=[
                EvaluatorCompletion(
                    **_compute_completion_fields(completions),
                    name=name,
                    version=version,
                    corrected=counts.corrected_rates.get((name, version)),
                )
                for (name, version), completions in sorted(counts.evaluator_completions.items())
            ],
        ),
    )


def _compute_completion_fields(completions: Counter[bool]) -> _CompletionFields:
    """Return the completion rate, interval and counts, given thread counts by `completed`."""
    completed_count, thread_count = completions[True], completions.total()
    rate_fields = _compute_rate_fields(completed_count, thread_count)
    return {**rate_fields, "threads": thread_count, "completed": completed_count}


def _compute_rate_fields(successes: int, trials: int) -> _RateFields:
    """Return the `rate` of `successes` and its 95% `interval`, both `None` if `trials` is 0."""
    if not trials:
        return {"rate": None, "interval": None}
    low, high = compute_clopper_pearson_interval(successes, trials)
    return {"rate": successes / trials, "interval": RateInterval(low=low, high=high)}
