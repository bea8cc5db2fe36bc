"""Compares a candidate's experiment with a baseline's."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from app.db.pool import Connection, Database
from app.experiments.criteria import Criterion, build_criteria, match_judges, require_same_examples
from app.experiments.gate import Coverage, find_gate_failures
from app.experiments.pairs import (
    FAILURE_SERIES,
    USAGE_SERIES,
    Cluster,
    ExampleChange,
    PairSummary,
    fetch_pair_summary,
    find_extreme_repetition,
)
from app.experiments.queries import Experiment, get_experiment
from app.experiments.results import count_unscored_items, get_experiment_details, get_item
from app.experiments.schemas import (
    Comparison,
    ComparisonQuery,
    Conclusion,
    DifferenceInterval,
    ExperimentDetails,
    FailureComparison,
    PairedDifference,
    Regression,
    ScoreComparison,
)
from app.stats.paired import (
    DECIMAL_PLACES,
    SIGNIFICANCE_LEVEL,
    compute_min_cluster_count,
    run_permutation_test,
)

_RECORDED_SIDE_NOTE = (
    "One side is `recorded`. A replay lacks the thread's earlier tool calls and stops at its "
    "first pause, so even the same agent can do worse than it did in production. The fair "
    "baseline for a gate is a replay of the current agent."
)


class _RankedRegression(NamedTuple):
    severity: float
    """The share of the score's scale that was lost, or more than 1 for a new failure."""
    change: ExampleChange
    criterion: Criterion | None
    """`None` for a new failure."""


async def compare_experiments(
    db: Database, tenant: str, experiment_id: str, query: ComparisonQuery
) -> Comparison:
    """Compare an experiment with `query.baseline` in one snapshot, and apply the gate."""
    async with db.snapshot() as conn:
        candidate = await get_experiment(conn, tenant, experiment_id)
        baseline = await get_experiment(conn, tenant, query.baseline)
        require_same_examples(candidate, baseline)
        judges, unmatched_judge_names = match_judges(candidate, baseline, query.judges)
        criteria = build_criteria(judges, query)
        judge_references = [judge.reference for judge in judges]
        summary = await fetch_pair_summary(
            conn, candidate, baseline, judge_references, change_limit=query.regressions
        )
        candidate_details = await get_experiment_details(conn, candidate)
        baseline_details = await get_experiment_details(conn, baseline)
        unscored_count = await count_unscored_items(conn, candidate, judge_references)
        unscored_count += await count_unscored_items(conn, baseline, judge_references)
        regressions = [
            await _fetch_regression(conn, candidate, baseline, regression)
            for regression in _rank_regressions(summary, criteria)[: query.regressions]
        ]
    scores = await asyncio.to_thread(_compare_scores, summary, criteria)
    usage = await asyncio.to_thread(_compare_usage, summary)
    failure_clusters = summary.clusters[FAILURE_SERIES]
    failures = FailureComparison(
        baseline=baseline_details.counts,
        candidate=candidate_details.counts,
        newly_failing=sum(cluster.increase_count for cluster in failure_clusters),
        fixed=sum(cluster.decrease_count for cluster in failure_clusters),
    )
    coverage = Coverage(
        example_count=sum(cluster.pair_count for cluster in failure_clusters),
        baseline_failure_count=sum(cluster.baseline_sum for cluster in failure_clusters),
        newly_failing_count=failures.newly_failing,
        unscored_count=unscored_count,
        unmatched_judge_names=unmatched_judge_names,
    )
    reasons = find_gate_failures(
        candidate_details,
        baseline_details,
        scores,
        coverage,
        allow_shared_failures=query.allow_shared_failures,
    )
    return Comparison(
        candidate=candidate.setup.id,
        baseline=baseline.setup.id,
        passed=not reasons,
        reasons=reasons,
        scores=scores,
        failures=failures,
        usage=usage,
        regressions=regressions,
        notes=list(_generate_notes(candidate_details, baseline_details, scores)),
    )


def _compare_scores(summary: PairSummary, criteria: Sequence[Criterion]) -> list[ScoreComparison]:
    """Compare candidate and baseline on each criterion's score, correcting for multiple tests."""
    return [
        _compare_score(criterion, summary.clusters[criterion.series], test_count=len(criteria))
        for criterion in criteria
    ]


def _compare_usage(summary: PairSummary) -> list[PairedDifference]:
    """Return the candidate's paired differences from the baseline in latency, tokens and cost."""
    return [
        _compute_difference(name, summary.clusters[series], test_count=1)
        for name, series in USAGE_SERIES.items()
    ]


def _compare_score(
    criterion: Criterion, clusters: Sequence[Cluster], *, test_count: int
) -> ScoreComparison:
    """Return one score's paired difference, its better and worse counts, and its conclusion."""
    paired = _compute_difference(criterion.score.name, clusters, test_count=test_count)
    increase_count = sum(cluster.increase_count for cluster in clusters)
    decrease_count = sum(cluster.decrease_count for cluster in clusters)
    match criterion.better_when:
        case "higher":
            better_count, worse_count = increase_count, decrease_count
        case "lower":
            better_count, worse_count = decrease_count, increase_count
        case None:
            better_count = worse_count = None
    return ScoreComparison(
        **dict(paired),
        judge=criterion.judge.name,
        version=criterion.judge.version,
        better_when=criterion.better_when,
        margin=criterion.margin,
        better=better_count,
        worse=worse_count,
        conclusion=_classify_difference(paired, criterion),
    )


def _compute_difference(
    name: str, clusters: Sequence[Cluster], *, test_count: int
) -> PairedDifference:
    """Return one series' means and its permutation test, corrected for `test_count` tests."""
    difference_sums = [float(cluster.difference_sum) for cluster in clusters]
    pair_counts = [cluster.pair_count for cluster in clusters]
    baseline_sum = sum(cluster.baseline_sum for cluster in clusters)
    candidate_sum = sum(cluster.candidate_sum for cluster in clusters)
    pair_count = sum(pair_counts)
    test = run_permutation_test(difference_sums, pair_counts, test_count=test_count)
    return PairedDifference(
        name=name,
        pairs=pair_count,
        threads=sum(cluster.thread_count for cluster in clusters),
        baseline=baseline_sum / pair_count if pair_count else None,
        candidate=candidate_sum / pair_count if pair_count else None,
        difference=round(sum(difference_sums) / pair_count, DECIMAL_PLACES) if pair_count else None,
        interval=DifferenceInterval(**test.interval._asdict()) if test else None,
        p_value=test.p_value if test else None,
    )


def _classify_difference(paired: PairedDifference, criterion: Criterion) -> Conclusion:
    """Return the conclusion, such as `worse`, from a difference's p-value and direction."""
    if paired.p_value is None or paired.difference is None:
        return "too_few_pairs"
    if paired.p_value > SIGNIFICANCE_LEVEL:
        return "no_clear_difference"
    if criterion.better_when is None:
        return "different"
    return "worse" if criterion.is_regression(paired.difference) else "better"


def _rank_regressions(
    summary: PairSummary, criteria: Sequence[Criterion]
) -> list[_RankedRegression]:
    """Return each example's most severe regression, in descending order of severity."""
    regressions = [
        _RankedRegression(1 + change.difference, change, criterion=None)
        for change in summary.largest_changes[FAILURE_SERIES]
        if change.difference > 0
    ]
    for criterion in criteria:
        changes = summary.largest_changes[criterion.series]
        largest_difference = max((abs(change.difference) for change in changes), default=1)
        scale_width = criterion.score.scale_width or largest_difference
        regressions += [
            _RankedRegression(abs(change.difference) / scale_width, change, criterion)
            for change in changes
            if criterion.is_regression(change.difference)
        ]
    worst_by_example: dict[str, _RankedRegression] = {}
    for regression in sorted(regressions, key=lambda regression: -regression.severity):
        worst_by_example.setdefault(regression.change.example_id, regression)
    return list(worst_by_example.values())


async def _fetch_regression(
    conn: Connection, candidate: Experiment, baseline: Experiment, regression: _RankedRegression
) -> Regression:
    """Return a regression with the candidate's worst repetition and the baseline's best."""
    change, criterion = regression.change, regression.criterion
    series = criterion.series if criterion else FAILURE_SERIES
    is_higher_worse = change.difference > 0
    worst_position = await find_extreme_repetition(
        conn, candidate, change.candidate_position, series, highest=is_higher_worse
    )
    best_position = await find_extreme_repetition(
        conn, baseline, change.baseline_position, series, highest=not is_higher_worse
    )
    return Regression(
        example_id=change.example_id,
        judge=criterion and criterion.judge.name,
        name=criterion and criterion.score.name,
        difference=criterion and change.difference,
        candidate=await get_item(conn, candidate, worst_position),
        baseline=await get_item(conn, baseline, best_position),
    )


def _generate_notes(
    candidate: ExperimentDetails, baseline: ExperimentDetails, scores: Sequence[ScoreComparison]
) -> Iterator[str]:
    """Yield the caveats for reading a comparison, such as that there are too few pairs."""
    if (candidate.candidate.kind == "recorded") != (baseline.candidate.kind == "recorded"):
        yield _RECORDED_SIDE_NOTE
    yield from dict.fromkeys([*candidate.notes, *baseline.notes])
    if any(score.conclusion == "too_few_pairs" for score in scores):
        yield (
            "Too few pairs to tell a difference from chance: that takes examples from "
            f"{compute_min_cluster_count(len(scores))} threads or more."
        )
    if any(score.better_when is None for score in scores):
        yield (
            "A choice counts for the gate only when it is named in `lower_is_better` or "
            "`higher_is_better`."
        )
    if candidate.counts.paused * baseline.total > baseline.counts.paused * candidate.total:
        yield "The candidate pauses to ask people more often than the baseline does."
