"""Pairs two experiments by example. Postgres aggregates, so memory does not grow with their size.

An example's value is the mean of its repetitions. Sums are `numeric`, which is exact in any order,
so the same experiments always give the same comparison.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from app.db.pool import Connection
from app.db.statements import fetch_rows, fetch_value
from app.experiments.queries import Experiment
from app.stats.paired import DECIMAL_PLACES

MAX_CLUSTERS = 400
"""Beyond this many threads, several share a cluster. Such clusters are still independent."""


class Series(NamedTuple):
    """One compared value: a judge's score, or a value of the item itself."""

    judge_reference: str
    """Empty for a value of the item itself."""
    number: int
    """The index, from 1, among the judge's scores or among the item's values."""


# The numbers follow the order of the item's values in `fetch_pair_summary`.
USAGE_SERIES = {
    "latency": Series("", 1),
    "input_tokens": Series("", 2),
    "output_tokens": Series("", 3),
    "cost": Series("", 4),
}
FAILURE_SERIES = Series("", 5)
"""1 for an item that failed or timed out, and otherwise 0."""

_FAILURE_VALUE = t"(status IN ('failed', 'timed_out'))::int"


@dataclass(frozen=True)
class Cluster:
    """One series' totals over the pairs of one thread, or of several where there are many."""

    pair_count: int
    thread_count: int
    baseline_sum: float
    candidate_sum: float
    difference_sum: float
    increase_count: int
    decrease_count: int


@dataclass(frozen=True)
class ExampleChange:
    """One example's difference in one series, and its first item's position in each experiment."""

    example_id: str
    difference: float
    candidate_position: int
    baseline_position: int


@dataclass(frozen=True)
class PairSummary:
    """The aggregated pairs of two experiments. A series with no pairs has empty lists."""

    clusters: defaultdict[Series, list[Cluster]]
    largest_changes: defaultdict[Series, list[ExampleChange]]


async def fetch_pair_summary(
    conn: Connection,
    candidate: Experiment,
    baseline: Experiment,
    judge_references: Sequence[str],
    *,
    change_limit: int,
) -> PairSummary:
    """Pair the experiments' ended items by example, and aggregate each series by cluster.

    For each score and for failures, it also returns up to `change_limit` of the largest increases
    and as many of the largest decreases.
    """
    is_candidate, is_baseline = t"experiment = {candidate.key}", t"experiment = {baseline.key}"
    rows = await fetch_rows(
        conn,
        t"""WITH example_means AS (
                SELECT judge, number, example_id,
                       coalesce(min(conversation), example_id) AS thread,
                       avg(value::numeric) FILTER (WHERE {is_candidate}) AS candidate,
                       avg(value::numeric) FILTER (WHERE {is_baseline}) AS baseline,
                       min(position) FILTER (WHERE {is_candidate}) AS candidate_position,
                       min(position) FILTER (WHERE {is_baseline}) AS baseline_position
                FROM experiment_items AS item, LATERAL (
                    SELECT judge, scores FROM experiment_verdicts
                    WHERE experiment = item.experiment AND position = item.position
                      AND judge = ANY({list(judge_references)}::text[])
                    UNION ALL
                    SELECT '', ARRAY[latency, input_tokens, output_tokens, cost, {_FAILURE_VALUE}]
                ) AS item_scores, unnest(scores) WITH ORDINALITY AS score (value, number)
                WHERE experiment IN ({candidate.key}, {baseline.key})
                  AND ended AND value IS NOT NULL
                GROUP BY judge, number, example_id
            ), pairs AS (
                SELECT *, round(candidate - baseline, {DECIMAL_PLACES}) AS difference
                FROM example_means WHERE candidate IS NOT NULL AND baseline IS NOT NULL
            ), thread_totals AS (
                SELECT judge, number, count(*) AS pair_count, sum(baseline) AS baseline,
                       sum(candidate) AS candidate, sum(difference) AS difference,
                       count(*) FILTER (WHERE difference > 0) AS increase_count,
                       count(*) FILTER (WHERE difference < 0) AS decrease_count,
                       mod(row_number() OVER (PARTITION BY judge, number ORDER BY thread),
                           {MAX_CLUSTERS}) AS cluster_number
                FROM pairs GROUP BY judge, number, thread
            ), changes AS (
                SELECT *, row_number() OVER (PARTITION BY judge, number, sign(difference)
                                             ORDER BY abs(difference) DESC, example_id) AS rank
                FROM pairs
                WHERE difference <> 0 AND (judge <> '' OR number = {FAILURE_SERIES.number})
            )
            SELECT 'cluster' AS kind, judge, number, cluster_number AS rank, json_build_object(
                       'pair_count', sum(pair_count), 'thread_count', count(*),
                       'baseline_sum', sum(baseline), 'candidate_sum', sum(candidate),
                       'difference_sum', sum(difference),
                       'increase_count', sum(increase_count), 'decrease_count', sum(decrease_count)
                   ) AS fields
            FROM thread_totals GROUP BY judge, number, cluster_number
            UNION ALL
            SELECT 'change', judge, number, rank, json_build_object(
                       'example_id', example_id, 'difference', difference,
                       'candidate_position', candidate_position,
                       'baseline_position', baseline_position)
            FROM changes WHERE rank <= {change_limit}
            ORDER BY rank""",
    )
    summary = PairSummary(clusters=defaultdict(list), largest_changes=defaultdict(list))
    for row in rows:
        series = Series(row["judge"], row["number"])
        if row["kind"] == "cluster":
            summary.clusters[series].append(Cluster(**row["fields"]))
        else:
            summary.largest_changes[series].append(ExampleChange(**row["fields"]))
    return summary


async def find_extreme_repetition(
    conn: Connection, experiment: Experiment, first_position: int, series: Series, *, highest: bool
) -> int:
    """Return the position of an example's repetition with the highest or lowest value in `series`.

    The example's repetitions have consecutive positions, from `first_position`.
    """
    score_value = t"""(SELECT scores[{series.number}] FROM experiment_verdicts
                       WHERE experiment = {experiment.key} AND position = item.position
                         AND judge = {series.judge_reference})"""
    value = _FAILURE_VALUE if series == FAILURE_SERIES else score_value
    direction = t"DESC" if highest else t"ASC"
    end_position = first_position + experiment.setup.repetitions
    return await fetch_value(
        conn,
        t"""SELECT position FROM experiment_items AS item
            WHERE experiment = {experiment.key} AND ended
              AND position >= {first_position} AND position < {end_position}
              AND example_id = (SELECT example_id FROM experiment_items
                                WHERE experiment = {experiment.key} AND position = {first_position})
            ORDER BY {value} {direction} NULLS LAST, position LIMIT 1""",
    )
