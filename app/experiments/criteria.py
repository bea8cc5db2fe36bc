"""Validates a comparison's request: which scores it covers, and what counts as worse."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from app.base.errors import Conflict, InvalidRequest
from app.experiments.judges import PinnedJudge, ScoreDefinition
from app.experiments.pairs import Series
from app.experiments.queries import Experiment
from app.experiments.schemas import ComparisonQuery, Direction


@dataclass(frozen=True)
class Criterion:
    """A score to compare, with its better direction and its margin."""

    judge: PinnedJudge
    series: Series
    score: ScoreDefinition
    better_when: Direction | None
    margin: float | None

    def is_regression(self, difference: float) -> bool:
        """Return whether a non-zero `difference` from the baseline is in the worse direction."""
        return self.better_when == ("higher" if difference < 0 else "lower")


def require_same_examples(candidate: Experiment, baseline: Experiment) -> None:
    """Raise `Conflict` unless both experiments ran on the same dataset version and split.

    An id may name a different example in another version, and a subset would hide regressions.
    """
    if (
        candidate.setup.dataset_version != baseline.setup.dataset_version
        or candidate.setup.split != baseline.setup.split
    ):
        raise Conflict(
            f"The candidate ran on {_describe_examples(candidate)}, and the baseline on "
            f"{_describe_examples(baseline)}. Run both on the same examples.",
            code="different_datasets",
        )


def match_judges(
    candidate: Experiment, baseline: Experiment, requested_names: Sequence[str]
) -> tuple[list[PinnedJudge], list[str]]:
    """Return each judge's latest shared version, and the names of judges that one side lacks.

    Only the judges in `requested_names` are considered, unless it is empty.

    Raises:
        Conflict: Both experiments have a judge, but no version of it in common.
    """
    all_names = dict.fromkeys(judge.name for judge in [*candidate.judges, *baseline.judges])
    _require_known_names("judges", requested_names, all_names)
    shared_judges: list[PinnedJudge] = []
    unmatched_names: list[str] = []
    for name in dict.fromkeys(requested_names) or all_names:
        candidate_judges = [judge for judge in candidate.judges if judge.name == name]
        baseline_versions = [judge.version for judge in baseline.judges if judge.name == name]
        matches = [judge for judge in candidate_judges if judge.version in baseline_versions]
        if matches:
            shared_judges.append(matches[-1])
        elif not candidate_judges or not baseline_versions:
            unmatched_names.append(name)
        else:
            latest = candidate_judges[-1]
            raise Conflict(
                f"The judge `{name}` was version {latest.version} for the candidate and "
                f"{baseline_versions[-1]} for the baseline, so their scores mean different things. "
                f"Judge the baseline again: POST /experiments/{baseline.setup.id}/judgings with "
                f'{{"judges": ["{latest.reference}"]}}.',
                code="different_judge_versions",
            )
    return shared_judges, unmatched_names


def build_criteria(judges: Sequence[PinnedJudge], query: ComparisonQuery) -> list[Criterion]:
    """Return a criterion for each of the judges' scores.

    An unknown name in `query` raises `InvalidRequest`, since ignoring it could invert the gate.
    """
    score_names = dict.fromkeys(score.name for judge in judges for score in judge.scores)
    margins = dict(_parse_margin(text) for text in query.margin)
    default_margin = margins.pop("", None)
    _require_known_names("margin", margins, score_names)
    _require_known_names("lower_is_better", query.lower_is_better, score_names)
    _require_known_names("higher_is_better", query.higher_is_better, score_names)
    if conflicting_names := set(query.lower_is_better) & set(query.higher_is_better):
        raise InvalidRequest.for_field(
            "higher_is_better", f"`{min(conflicting_names)}` is in `lower_is_better` too"
        )
    return [
        Criterion(
            judge=judge,
            series=Series(judge.reference, number),
            score=score,
            better_when=_get_better_direction(score, query),
            margin=margins.get(score.name, default_margin),
        )
        for judge in judges
        for number, score in enumerate(judge.scores, 1)
    ]


def _get_better_direction(score: ScoreDefinition, query: ComparisonQuery) -> Direction | None:
    """Return whether `higher` or `lower` is better, or `None` for a choice that `query` omits."""
    if score.name in query.lower_is_better:
        return "lower"
    return "higher" if score.choice is None or score.name in query.higher_is_better else None


def _parse_margin(text: str) -> tuple[str, float]:
    """Split `name:0.1` into a score's name and its margin. Without a prefix, the name is empty."""
    score_name, _, number = text.rpartition(":")
    try:
        margin = float(number)
    except ValueError:
        margin = math.nan
    if not 0 <= margin < math.inf:
        raise InvalidRequest.for_field(
            "margin", "must be 0 or more, such as `0.1` or `helpfulness.rating:0.1`"
        )
    return score_name, margin


def _require_known_names(field: str, names: Iterable[str], known_names: Iterable[str]) -> None:
    """Raise `InvalidRequest` for `field` if one of `names` is not in `known_names`."""
    if unknown_names := set(names).difference(known_names):
        choices = ", ".join(known_names) or "none"
        raise InvalidRequest.for_field(
            field, f"`{min(unknown_names)}` is not in this comparison, which has {choices}"
        )


def _describe_examples(experiment: Experiment) -> str:
    """Return the experiment's dataset version and split as a phrase for an error message."""
    split, dataset = experiment.setup.split, experiment.dataset_reference
    return f"the `{split}` split of `{dataset}`" if split else f"`{dataset}`"
