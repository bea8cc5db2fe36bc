"""Seeded trials of the corrected mean in `/measures`, on populations with a known true rate."""

from dataclasses import dataclass

import numpy as np

from app.catalog.feedback_types import TASK_COMPLETION
from app.labels.frames import get_score_fields
from app.measures.corrections import correct_mean
from app.measures.schemas import CorrectedScore
from app.measures.strata import JudgedSubjects, ReviewStratum
from app.stats.ppi import ScoreSummary
from app.stats.proportions import compute_clopper_pearson_interval
from app.stats.stratified import SampledItem

COMPLETED_FIELD, QUALITY_FIELD = get_score_fields(TASK_COMPLETION)


@dataclass(frozen=True)
class Period:
    """The threads of one review, and the behaviour of their judge and their reviewers."""

    completion_rate: float = 0.6
    true_positive_rate: float = 1.0
    false_positive_rate: float = 0.5
    thread_count: int = 5000
    label_count: int = 100
    failure_skip_rate: float = 0.0
    """The probability that reviewers skip a thread that was not completed."""
    requires_agreement: bool = False
    """Keep only the trials in which the judge agrees with every label."""


SCENARIOS = {
    "20 points too generous": [Period()],
    "The same, and wrong both ways": [Period(true_positive_rate=0.93, false_positive_rate=0.605)],
    "Useless": [Period(true_positive_rate=0.8, false_positive_rate=0.8)],
    "Always says yes": [Period(false_positive_rate=1)],
    "Perfect": [Period(false_positive_rate=0)],
    "2 points too generous, yet agrees with every label": [
        Period(false_positive_rate=0.05, requires_agreement=True)
    ],
    "A true rate of 98%": [Period(completion_rate=0.98)],
    "A true rate of 2%": [Period(completion_rate=0.02, false_positive_rate=0.2)],
    "20 labels": [Period(label_count=20)],
    "Every thread labelled, of 100": [Period(thread_count=100)],
    "A fifth of the failures are skipped": [Period(failure_skip_rate=0.2)],
    "Two periods, sampled unevenly": [
        Period(thread_count=4000, label_count=30),
        Period(completion_rate=0.2, thread_count=1000, label_count=70),
    ],
}


@dataclass(frozen=True)
class SimulationResult:
    """Means over all trials."""

    coverage: float
    """How often the interval contains the completion rate that generated the threads."""
    finite_population_coverage: float
    """How often it contains the share of the generated threads that were completed."""
    judge_only_coverage: float
    width: float
    labels_only_width: float
    bias: float


def build_stratum(labels, scores, sample_size, *, skipped=None):
    """Build a stratum from arrays in random order, whose first `sample_size` are the sample."""
    sample = []
    for index in range(min(sample_size, len(labels))):
        is_answered = skipped is None or not skipped[index]
        label = float(labels[index]) if is_answered else None
        sample.append(SampledItem(float(scores[index]), label, is_answered))
    summary = ScoreSummary(
        size=len(scores),
        mean=float(scores.mean()),
        variance=float(scores.var()),
        minimum=float(scores.min()),
        maximum=float(scores.max()),
    )
    return ReviewStratum(len(labels), summary, sample, review_keys=[1], judged_again_count=0)


def estimate_score(strata, field=COMPLETED_FIELD):
    """Return the corrected mean of `field` over `strata`, as the API would."""
    size = sum(stratum.size for stratum in strata)
    mean, correction = correct_mean(field, "thread", size, JudgedSubjects(size, strata), [])
    return CorrectedScore(name=field.name, mean=mean, **vars(correction))


def simulate_scenario(periods, *, trial_count, seed=9):
    """Run `trial_count` trials, in each of which every period has one review."""
    rng = np.random.default_rng(seed)
    trials = [_run_trial(rng, periods) for _ in range(trial_count)]
    return SimulationResult(*np.mean(trials, axis=0).tolist())


def _run_trial(rng, periods):
    """Return one trial's values, in the order of the fields of `SimulationResult`."""
    thread_count = sum(period.thread_count for period in periods)
    true_rate = (
        sum(period.completion_rate * period.thread_count for period in periods) / thread_count
    )
    strata, completed_counts = zip(
        *(_generate_stratum(rng, period) for period in periods), strict=True
    )
    completed_share = sum(completed_counts) / thread_count
    passed_count = round(sum(stratum.scores.mean * stratum.size for stratum in strata))
    judge_only = compute_clopper_pearson_interval(passed_count, thread_count)
    estimate = estimate_score(list(strata))
    interval, labels_only = estimate.interval, estimate.labels_alone_interval
    return (
        interval.low <= true_rate <= interval.high,
        interval.low <= completed_share <= interval.high,
        judge_only.low <= true_rate <= judge_only.high,
        interval.high - interval.low,
        labels_only.high - labels_only.low,
        estimate.mean - completed_share,
    )


def _generate_stratum(rng, period):
    """Return a random stratum for `period`, and the number of its threads that were completed."""
    while True:
        labels = rng.random(period.thread_count) < period.completion_rate
        pass_rates = np.where(labels, period.true_positive_rate, period.false_positive_rate)
        scores = rng.random(period.thread_count) < pass_rates
        if not period.requires_agreement or (labels == scores)[: period.label_count].all():
            break
    may_skip = rng.random(period.label_count) < period.failure_skip_rate
    skipped = ~labels[: period.label_count] & may_skip
    stratum = build_stratum(labels, scores.astype(float), period.label_count, skipped=skipped)
    return stratum, int(labels.sum())
