"""An experiment's judges: the copy that it stores of each, their scores, and their evaluations."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from evalr.core import ScoreConfig
from pydantic import BaseModel, ValidationError

from app.base.errors import InvalidRequest, convert_validation_errors, summarize_field_errors
from app.budgets.queries import Budget
from app.catalog.feedback_types import FeedbackType
from app.cel.expressions import CelRuntime
from app.datasets.queries import DatasetVersion
from app.datasets.records import Record
from app.db.pool import Connection
from app.experiments.schemas import ItemError, ItemVerdict
from app.inputs.built_in import InputFailed
from app.inputs.context import Context
from app.inputs.definitions import Input
from app.judges.evaluation import evaluate_input
from app.judges.judge import Judge
from app.judges.queries import load_judge
from app.service import Service


@dataclass(frozen=True)
class ScoreDefinition:
    """A number that is derived from a verdict's field. A boolean or a choice is 0 or 1."""

    name: str
    field: str
    scale_width: float | None
    """The highest possible value minus the lowest, if the score has both bounds."""
    choice: str | None = None

    def compute_value(self, verdict: Mapping[str, Any]) -> float | None:
        """Return this score's value in `verdict`, or `None` if its field is empty.

        An empty choice counts as 0 for every choice, so that a newly reported flaw is an increase.
        """
        value = verdict.get(self.field)
        if self.choice is not None:
            return float(value is not None and str(value) == self.choice)
        return None if value is None else float(value)


class PinnedJudge(BaseModel):
    """The copy of a judge that an experiment stores, so that its results outlive the judge."""

    name: str
    version: str
    feedback_type: FeedbackType

    @property
    def reference(self) -> str:
        """The judge as `name@version`."""
        return f"{self.name}@{self.version}"

    @cached_property
    def scores(self) -> list[ScoreDefinition]:
        """The judge's scores, in the order of `experiment_verdicts.scores`."""
        configs = self.feedback_type.score_configs
        return [score for config in configs for score in _define_scores(config)]


@dataclass(frozen=True)
class ItemJudge:
    """A judge, bound to the input through which it reads one experiment's items."""

    judge: Judge
    pinned: PinnedJudge
    input: Input
    uses_stored_input: bool
    """Whether the example's own input serves: it is the same input, and nothing is replayed."""

    @property
    def is_free(self) -> bool:
        """Whether it calls no model or endpoint, so that evaluating again costs nothing."""
        return all(leaf.kind == "expression" for leaf in self.judge.leaves)

    async def build_input(
        self, cel: CelRuntime, record: Record, context: Context | None
    ) -> BaseModel | ItemError:
        """Return the judge's input for an example and its turn, or an `input_failed` error."""
        try:
            if self.uses_stored_input:
                return self.input.model.model_validate(record["input"])
            if context is None:
                raise InputFailed("the example has no recorded turn")
            return await self.input.build_instance(cel, context)
        except ValidationError as error:
            cause = summarize_field_errors(convert_validation_errors(error.errors()))
        except InputFailed as error:
            cause = str(error)
        return self.build_error("input_failed", f"The judge's input cannot be built: {cause}.")

    async def evaluate_input(
        self, service: Service, budget: Budget, input: BaseModel
    ) -> ItemVerdict | ItemError:
        """Return the judge's verdict or error. The evaluation must be charged to `budget` first."""
        evaluation = await evaluate_input(
            service, self.judge, input, budget=budget, is_charged=True
        )
        if error := evaluation.error:
            return self.build_error(error.code, error.detail, error.raw)
        return ItemVerdict(**dict(evaluation), judge=self.judge.name, version=self.judge.version)

    def build_error(self, code: str, detail: str, raw: str | None = None) -> ItemError:
        """Return an item's error that names this judge."""
        name, version = self.judge.name, self.judge.version
        return ItemError(judge=name, version=version, code=code, detail=detail, raw=raw)


async def load_item_judges(
    conn: Connection, dataset: DatasetVersion, references: Sequence[str], *, is_replayed: bool
) -> list[ItemJudge]:
    """Load the judges that `references` name, each version once, and bind them to `dataset`.

    Raises:
        InvalidRequest: Turns are replayed, and a judge would read only the imported columns.
    """
    judges = [await load_judge(conn, dataset.tenant, reference) for reference in references]
    unique_judges = {judge.ref: judge for judge in judges}.values()
    return [_bind_judge(judge, dataset, is_replayed=is_replayed) for judge in unique_judges]


def _bind_judge(judge: Judge, dataset: DatasetVersion, *, is_replayed: bool) -> ItemJudge:
    """Pair `judge` with its input, or raise `InvalidRequest` if a replay cannot build that."""
    input = judge.input or dataset.input
    if is_replayed and not input.is_buildable:
        raise InvalidRequest.for_field(
            "judges",
            f"`{judge.name}` reads the imported columns of `{dataset.name}`, so it would never see "
            'the replay. Save it with an input, such as `"input": "turn"`',
        )
    pinned = PinnedJudge(name=judge.name, version=judge.version, feedback_type=judge.feedback_type)
    uses_stored_input = not is_replayed and input == dataset.input
    return ItemJudge(judge, pinned, input, uses_stored_input)


def _define_scores(config: ScoreConfig) -> Iterator[ScoreDefinition]:
    """Yield one score for a boolean or a number, one for each choice, and none for text."""
    low, high = (0, 1) if config.data_type == "BOOLEAN" else (config.minimum, config.maximum)
    if config.data_type in ("BOOLEAN", "NUMERIC"):
        scale_width = None if low is None or high is None else high - low
        yield ScoreDefinition(config.name, config.field, scale_width)
    for choice in config.categories:
        yield ScoreDefinition(f"{config.name}={choice}", config.field, scale_width=1, choice=choice)
