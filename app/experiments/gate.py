"""Decides whether a comparison passes the gate. Missing evidence fails it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from app.experiments.schemas import ExperimentDetails, GateFailure, ScoreComparison

CONSISTENT_DROP_SHARE = 0.25
"""A score that is worse in this share of the pairs and better in none fails at any p-value."""


@dataclass(frozen=True)
class Coverage:
    """What is missing from a comparison's pairs."""

    example_count: int
    baseline_failure_count: float
    """The examples that the baseline failed, each weighted by the share of its repetitions."""
    newly_failing_count: int
    """The examples that the candidate fails more often than the baseline does."""
    unscored_count: int
    """The outputs, on either side, that lack the verdict of a compared judge."""
    unmatched_judge_names: Sequence[str]
    """The judges that only one side has."""


def find_gate_failures(
    candidate: ExperimentDetails,
    baseline: ExperimentDetails,
    scores: Sequence[ScoreComparison],
    coverage: Coverage,
    *,
    allow_shared_failures: bool,
) -> list[GateFailure]:
    """Return every reason why the candidate fails the gate. It passes if there is none."""
    failures = [
        GateFailure(code="unfinished", detail=f"The {side}'s job is {experiment.status}.")
        for side, experiment in (("candidate", candidate), ("baseline", baseline))
        if experiment.status != "succeeded"
    ]
    for score in scores:
        if detail := _describe_failing_drop(score):
            failures.append(GateFailure(code="worse", detail=detail))
    candidate_failure_count = _count_failed_items(candidate)
    baseline_failure_count = _count_failed_items(baseline)
    if candidate_failure_count * baseline.total > baseline_failure_count * candidate.total:
        detail = (
            f"The candidate failed {candidate_failure_count} of {candidate.total} items, "
            f"and the baseline {baseline_failure_count} of {baseline.total}."
        )
        failures.append(GateFailure(code="more_failures", detail=detail))
    disallowed_failure_count = 0 if allow_shared_failures else candidate_failure_count
    gaps = list(_describe_coverage_gaps(scores, coverage, disallowed_failure_count))
    gaps = gaps or list(_describe_empty_scores(candidate, baseline, scores))
    return failures + [GateFailure(code="missing_scores", detail=gap) for gap in gaps]


def _count_failed_items(experiment: ExperimentDetails) -> int:
    """Count the experiment's items that failed or timed out."""
    return experiment.counts.failed + experiment.counts.timed_out


def _describe_failing_drop(score: ScoreComparison) -> str | None:
    """Return why the score's drop fails the gate, or `None` if it does not."""
    if score.difference is None or score.better_when is None:
        return None
    drop = -score.difference if score.better_when == "higher" else score.difference
    if drop <= (score.margin or 0):
        return None
    if score.margin is not None:
        reason = f"more than its margin of {score.margin:g}"
    elif score.conclusion == "worse":
        reason = "more than chance explains"
    elif score.conclusion == "too_few_pairs":
        reason = "and there are too few pairs to put that down to chance"
    elif not score.better and (score.worse or 0) >= CONSISTENT_DROP_SHARE * score.pairs:
        reason = f"with {score.worse} of {score.pairs} pairs worse and none better"
    else:
        return None
    return f"`{score.name}` from `{score.judge}` is worse by {drop:.3g}, {reason}."


def _describe_coverage_gaps(
    scores: Sequence[ScoreComparison], coverage: Coverage, disallowed_failure_count: int
) -> Iterator[str]:
    """Yield a message for each way in which missing verdicts or failed items fail the gate."""
    for name in coverage.unmatched_judge_names:
        yield f"Only one side was judged by `{name}`. Judge the other too, or name the `judges`."
    if coverage.unscored_count:
        yield (
            f"Verdicts are missing for outputs: {coverage.unscored_count}. "
            "See their errors, and retry."
        )
    if coverage.newly_failing_count:
        yield f"Examples that the candidate fails more often: {coverage.newly_failing_count}."
    elif disallowed_failure_count:
        yield (
            "Items that failed, as in the baseline, and have no scores: "
            f"{disallowed_failure_count}. Retry them, or pass `allow_shared_failures`."
        )
    elif coverage.baseline_failure_count * 2 > coverage.example_count:
        yield "The baseline failed most of its items, so little is left to compare. Retry it."
    if not any(score.pairs for score in scores):
        yield "No example has a score on both sides."


def _describe_empty_scores(
    candidate: ExperimentDetails, baseline: ExperimentDetails, scores: Sequence[ScoreComparison]
) -> Iterator[str]:
    """Report each score that is empty more often for the candidate than for the baseline.

    A judge may leave an optional score empty on exactly the turns that would have lowered it.
    """
    candidate_shares = _compute_scored_shares(candidate)
    baseline_shares = _compute_scored_shares(baseline)
    for score in scores:
        key = (score.judge, score.version, score.name)
        if candidate_shares[key] < baseline_shares[key]:
            yield f"`{score.judge}` left `{score.name}` empty more often for the candidate."


def _compute_scored_shares(experiment: ExperimentDetails) -> dict[tuple[str, str, str], float]:
    """Return the share of items that have each score, by judge, version and score name."""
    return {
        (score.judge, score.version, score.name): score.n / (experiment.total or 1)
        for score in experiment.scores
    }
