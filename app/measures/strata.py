"""Partitions a selection's judged subjects into strata, by the reviews that could have drawn them.

Verdicts in the frames of exactly the same reviews had the same probability of being drawn. Those
that were drawn are therefore a uniform sample of them, for any query and any reviews' periods.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from string.templatelib import Template

from evalr.core import VerdictField

from app.db.pool import Connection
from app.db.statements import fetch_rows
from app.labels.frames import build_latest_frames_query, extract_score
from app.labels.items import build_sample_query
from app.labels.reviews import ReviewProgress
from app.measures.selection import GroupKey, Selection
from app.stats.ppi import ScoreSummary
from app.stats.stratified import SampledItem, Stratum


@dataclass(frozen=True)
class ReviewStratum(Stratum):
    """The subjects whose verdicts are in the frames of exactly the reviews in `review_keys`."""

    review_keys: Sequence[int]
    judged_again_count: int
    """How many have a later verdict than the one in the frame."""


@dataclass
class JudgedSubjects:
    """The subjects of one group that one judge version has judged."""

    count: int = 0
    strata: list[ReviewStratum] = field(default_factory=list)
    """They omit the subjects that are in no review's frame."""


async def fetch_strata(
    conn: Connection,
    selection: Selection,
    grouping: Template,
    reviews: Sequence[ReviewProgress],
    *,
    verdicts_query: Template,
    score_field: VerdictField,
    score_index: int,
) -> dict[tuple[GroupKey, str, str], JudgedSubjects]:
    """Return the judged subjects and their strata, by value of `grouping`, judge and version.

    `reviews` are of one subject kind, and not empty. `verdicts_query` gives each subject's latest
    verdict, with the columns `workspace`, `subject`, `evaluator`, `version` and `seq`.
    `score_field` is at `score_index` of `get_score_fields`.
    """
    kind = reviews[0].review.kind
    frames_query = build_latest_frames_query(selection.workspace_keys, kind, score_index)
    rows = await fetch_rows(
        conn,
        t"""SELECT {grouping} AS group_key, evaluator, version, review_keys, count(*) AS size,
                   count(*) FILTER (WHERE judged.seq > frame_seq) AS judged_again_count,
                   count(score) AS score_count,
                   coalesce(avg(score), 0) AS mean, coalesce(var_pop(score), 0) AS variance,
                   coalesce(min(score), 0) AS minimum, coalesce(max(score), 0) AS maximum,
                   array_agg(json_build_array(score, label))
                       FILTER (WHERE sample.verdict IS NOT NULL) AS sample
            FROM ({selection.build_subjects_query(kind)}) selected
            JOIN ({verdicts_query}) judged USING (workspace, subject)
            LEFT JOIN ({frames_query}) frames USING (workspace, subject, evaluator, version)
            LEFT JOIN ({build_sample_query(reviews)}) sample USING (verdict)
            GROUP BY 1, 2, 3, 4""",
    )
    groups = defaultdict[tuple[GroupKey, str, str], JudgedSubjects](JudgedSubjects)
    for row in rows:
        subjects = groups[row["group_key"], row["evaluator"], row["version"]]
        subjects.count += row["size"]
        if not row["review_keys"]:
            continue
        stratum = ReviewStratum(
            size=row["size"],
            scores=ScoreSummary(
                size=row["score_count"],
                mean=row["mean"],
                variance=row["variance"],
                minimum=row["minimum"],
                maximum=row["maximum"],
            ),
            sample=[
                SampledItem(score, extract_score(label, score_field), is_answered=label is not None)
                for score, label in row["sample"] or ()
            ],
            review_keys=row["review_keys"],
            judged_again_count=row["judged_again_count"],
        )
        subjects.strata.append(stratum)
    return groups
