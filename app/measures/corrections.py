"""Corrects a judge's mean with its reviews' labels, and describes the population it applies to."""

import asyncio
from collections.abc import Mapping, Sequence
from string.templatelib import Template

from evalr.core import FieldKind, VerdictField

from app.catalog.feedback_types import TASK_COMPLETION, FeedbackType
from app.db.pool import Connection
from app.db.statements import fetch_value
from app.labels.frames import MAX_SCORE, get_score_fields
from app.labels.reviews import ReviewProgress, StoredReview, SubjectKind, list_review_progress
from app.measures.schemas import (
    CorrectedRate,
    CorrectedScore,
    Correction,
    MeanInterval,
    Population,
    UnjudgedCause,
)
from app.measures.selection import SINGLE_GROUP, GroupKey, Selection, prefer_hash_plans
from app.measures.strata import JudgedSubjects, ReviewStratum, fetch_strata
from app.stats.interval import Interval
from app.stats.stratified import estimate_stratified_mean

MIN_LABELS = 20

_CAUSE_DESCRIPTIONS: dict[UnjudgedCause, str] = {
    "filtered": "a rule's filter",
    "sampled_out": "a rule's sampling",
    "over_budget": "a spent budget",
    "failed": "the judge's failures",
    "handed_off": "the judge's hand-offs",
    "queued": "a rule's queue",
    "not_selected": "no rule giving them to this version",
}


async def compute_corrected_rates(
    conn: Connection,
    selection: Selection,
    grouping: Template,
    thread_counts: Mapping[GroupKey, int],
) -> dict[tuple[GroupKey, str, str], CorrectedRate]:
    """Return the corrected completion rates by value of `grouping`, judge and version.

    A judge is included if any of its versions has a review. `thread_counts` is the number of
    selected threads in each group.
    """
    reviews = [
        progress
        for progress in await list_review_progress(conn, selection.tenant, "thread")
        if progress.review.feedback_type.name == TASK_COMPLETION.name
    ]
    if not reviews:
        return {}
    evaluators = list({progress.review.evaluator for progress in reviews})
    completed_field = get_score_fields(TASK_COMPLETION)[0]
    groups = await fetch_strata(
        conn,
        selection,
        grouping,
        reviews,
        verdicts_query=t"""
            SELECT workspace, thread_id AS subject, evaluator, version, seq FROM completions
            WHERE {selection.workspace_condition} AND evaluator = ANY({evaluators}::text[])""",
        score_field=completed_field,
        score_index=0,
    )

    def correct_rates() -> dict[tuple[GroupKey, str, str], CorrectedRate]:
        rates: dict[tuple[GroupKey, str, str], CorrectedRate] = {}
        for (key, evaluator, version), judged in groups.items():
            version_reviews = _filter_by_version(reviews, evaluator, version)
            rate, correction = correct_mean(
                completed_field, "thread", thread_counts[key], judged, version_reviews
            )
            rates[key, evaluator, version] = CorrectedRate(rate=rate, **vars(correction))
        return rates

    return await asyncio.to_thread(correct_rates)


async def compute_corrected_scores(
    conn: Connection,
    selection: Selection,
    evaluator: str,
    version: str,
    feedback_type: FeedbackType,
) -> list[CorrectedScore]:
    """Return the corrected mean of each boolean or numeric field of a judge version.

    Threads come before turns. A kind is included if any version of the judge has a review of it.
    """
    await prefer_hash_plans(conn)
    scores: list[CorrectedScore] = []
    for kind in ("thread", "turn"):
        reviews = [
            progress
            for progress in await list_review_progress(conn, selection.tenant, kind)
            if progress.review.evaluator == evaluator
        ]
        if not reviews:
            continue
        version_reviews = _filter_by_version(reviews, evaluator, version)
        selected_count = await fetch_value(
            conn, t"SELECT count(*) FROM ({selection.build_subjects_query(kind)}) selected"
        )
        for index, field in enumerate(get_score_fields(feedback_type)):
            groups = await fetch_strata(
                conn,
                selection,
                SINGLE_GROUP,
                reviews,
                verdicts_query=selection.build_latest_verdicts_query(kind, evaluator, version),
                score_field=field,
                score_index=index,
            )
            judged = groups.get((None, evaluator, version), JudgedSubjects())
            mean, correction = await asyncio.to_thread(
                correct_mean, field, kind, selected_count, judged, version_reviews
            )
            name = f"{feedback_type.name}.{field.name}"
            scores.append(CorrectedScore(name=name, mean=mean, **vars(correction)))
    return scores


def correct_mean(
    field: VerdictField,
    kind: SubjectKind,
    selected_count: int,
    judged: JudgedSubjects,
    reviews: Sequence[ReviewProgress],
) -> tuple[float | None, Correction]:
    """Return the corrected mean of `field`, or `None` with too few labels, and its details.

    `reviews` are those of the judge version that judged `judged`.
    """
    strata = _select_usable_strata(judged.strata, reviews)
    review_keys = {key for stratum in strata for key in stratum.review_keys}
    used_reviews = [progress.review for progress in reviews if progress.review.key in review_keys]
    population = _build_population(kind, selected_count, judged.count, strata, used_reviews)
    sample = [item for stratum in strata for item in stratum.sample]
    label_count = sum(item.label is not None for item in sample)
    # A population smaller than `MIN_LABELS` needs only one label per subject.
    required_count = min(MIN_LABELS, population.size or judged.count or MIN_LABELS)
    correction = Correction(
        labels=label_count,
        unanswered=sum(not item.is_answered for item in sample),
        labels_needed=max(required_count - label_count, 0),
        simulated=any(review.is_simulated for review in used_reviews),
        population=population,
    )
    if correction.labels_needed:
        return None, correction
    lower_bound, upper_bound = _get_bounds(field)
    estimate = estimate_stratified_mean(strata, lower_bound=lower_bound, upper_bound=upper_bound)
    correction.interval = _convert_interval(estimate.interval)
    correction.labels_to_halve = estimate.labels_to_halve
    correction.judge_alone = estimate.score_mean
    correction.labels_alone = estimate.labels_only_mean
    correction.labels_alone_interval = _convert_interval(estimate.labels_only_interval)
    correction.judge_weight = estimate.score_weight
    return estimate.mean, correction


def _filter_by_version(
    reviews: Sequence[ReviewProgress], evaluator: str, version: str
) -> list[ReviewProgress]:
    """Return the `reviews` of one version of the judge `evaluator`."""
    return [
        progress
        for progress in reviews
        if (progress.review.evaluator, progress.review.version) == (evaluator, version)
    ]


def _select_usable_strata(
    strata: Sequence[ReviewStratum], reviews: Sequence[ReviewProgress]
) -> list[ReviewStratum]:
    """Return the strata that have a sample, since a label represents only its own stratum.

    If the others have enough labels, strata covered only by reviews that have just begun are
    omitted too: the weight of their few labels would dominate the estimate.
    """
    established_keys = {
        progress.review.key
        for progress in reviews
        if progress.is_complete or progress.last_position >= MIN_LABELS
    }
    sampled = [stratum for stratum in strata if stratum.sample]
    established = [
        stratum for stratum in sampled if established_keys.intersection(stratum.review_keys)
    ]
    answer_count = sum(item.is_answered for stratum in established for item in stratum.sample)
    return established if answer_count >= MIN_LABELS else sampled


def _get_bounds(field: VerdictField) -> tuple[float | None, float | None]:
    """Return the lowest and the highest score that `field` allows, each `None` if unbounded."""
    if field.kind is FieldKind.BINARY:
        return 0, 1
    return (
        None if field.lower is None else max(field.lower, -MAX_SCORE),
        None if field.upper is None else min(field.upper, MAX_SCORE),
    )


def _convert_interval(interval: Interval | None) -> MeanInterval | None:
    """Convert an `Interval`, if there is one, to the API's `MeanInterval`."""
    return MeanInterval(low=interval.low, high=interval.high) if interval else None


def _build_population(
    kind: SubjectKind,
    selected_count: int,
    judged_count: int,
    strata: Sequence[ReviewStratum],
    reviews: Sequence[StoredReview],
) -> Population:
    """Describe the subjects in `strata`, and why the other selected subjects are not among them."""
    size = sum(stratum.size for stratum in strata)
    judged_again_count = sum(stratum.judged_again_count for stratum in strata)
    unjudged_count, unreviewed_count = selected_count - judged_count, judged_count - size
    causes: list[UnjudgedCause] = [
        cause
        for cause in _CAUSE_DESCRIPTIONS
        if unjudged_count and any(cause in review.unjudged_counts for review in reviews)
    ]
    covers_selection = 0 < size == selected_count
    if covers_selection:
        sentences = [f"All {size:,} selected {kind}s."]
    else:
        sentences = [f"{size:,} of the {selected_count:,} selected {kind}s."]
    if reviews:
        frames = dict.fromkeys(_describe_frame(review) for review in reviews)
        sentences.append(f"The labels were drawn from {', and from '.join(frames)}.")
    if unjudged_count:
        reasons = ", ".join(_CAUSE_DESCRIPTIONS[cause] for cause in causes)
        explanation = f" (at the draw, because of {reasons})" if causes else ""
        sentences.append(f"Not judged by this version: {unjudged_count:,}{explanation}.")
    if unreviewed_count:
        sentences.append(f"Judged, but not covered by any review's labels: {unreviewed_count:,}.")
    if judged_again_count:
        sentences.append(f"Judged again since, and counted as at the draw: {judged_again_count:,}.")
    return Population(
        on=kind,
        whole=covers_selection and not judged_again_count,
        size=size,
        selected=selected_count,
        unjudged=unjudged_count,
        unreviewed=unreviewed_count,
        judged_again=judged_again_count,
        narrowed_by=causes,
        reviews=[review.id for review in reviews],
        description=" ".join(sentences),
    )


def _describe_frame(review: StoredReview) -> str:
    """Return a phrase such as "the threads of support that started from 2026-11-01 and ..."."""
    bounds = [
        f"{preposition} {timestamp:%Y-%m-%d %H:%M}".removesuffix(" 00:00")
        for preposition, timestamp in (("from", review.since), ("before", review.until))
        if timestamp
    ]
    workspaces = f" of {', '.join(review.workspace_ids)}" if review.workspace_ids else ""
    verb = "started" if review.kind == "thread" else "ended"
    period = f" {verb} {' and '.join(bounds)} and" if bounds else ""
    created_at = f"{review.created_at:%Y-%m-%d %H:%M} UTC"
    return f"the {review.kind}s{workspaces} that{period} had been judged by {created_at}"
