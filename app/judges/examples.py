"""Checks that a dataset is compatible with a judge, and evaluates the dataset's examples."""

from pydantic import BaseModel, ValidationError

from app.base.errors import InvalidRequest, convert_validation_errors, summarize_field_errors
from app.budgets.queries import Budget
from app.datasets.queries import DatasetVersion, StoredExample, get_dataset_version
from app.db.pool import Connection
from app.inputs.definitions import Input
from app.integrations.errors import PERMANENT_ERROR_CODES, CallFailed
from app.judges.evaluation import evaluate_input
from app.judges.evaluators import validate_judge
from app.judges.judge import Judge
from app.judges.schemas import Evaluation, EvaluationError
from app.service import Service


async def get_compatible_dataset(
    service: Service, conn: Connection, judge: Judge, dataset_ref: str
) -> DatasetVersion:
    """Return the dataset version of `dataset_ref`, on which the judge is to be measured or trained.

    Raises:
        InvalidRequest: Its labels are not of the judge's feedback type, or its inputs are not those
            that the judge reads in production.
    """
    dataset = await get_dataset_version(conn, judge.tenant, dataset_ref)
    label_type = dataset.feedback_type and dataset.feedback_type.name
    if label_type != judge.feedback_type.name:
        labels = f"`{label_type}` labels" if label_type else "no labels"
        raise InvalidRequest.for_field(
            "dataset", f"has {labels}, but `{judge.name}` gives `{judge.feedback_type.name}`"
        )
    if judge.input and not _is_compatible_input(dataset.input, judge.input):
        actual = f"the input `{dataset.input.name}`" if dataset.input.name else "other columns"
        raise InvalidRequest.for_field(
            "dataset",
            f"has {actual}, which is not `{judge.input.name}` as `{judge.name}` reads it. "
            "Build it with that input, or save the judge without one",
        )
    await validate_judge(service, judge, judge.input or dataset.input)
    return dataset


def parse_example_input(judge: Judge, dataset: DatasetVersion, example: StoredExample) -> BaseModel:
    """Return the example's input as the judge reads it.

    Raises:
        ValidationError: The example was imported, and its input is not valid for the judge.
    """
    return (judge.input or dataset.input).model.model_validate(example.record["input"])


async def evaluate_example(
    service: Service,
    judge: Judge,
    dataset: DatasetVersion,
    example: StoredExample,
    budget: Budget | None,
) -> Evaluation:
    """Evaluate one example. An invalid input gives a failed evaluation.

    Raises:
        CallFailed: The failure is permanent, so every other example would repeat it.
    """
    try:
        input = parse_example_input(judge, dataset, example)
    except ValidationError as error:
        detail = summarize_field_errors(convert_validation_errors(error.errors(), "input"))
        return Evaluation(
            status="failed", error=EvaluationError(code="invalid_input", detail=detail)
        )
    evaluation = await evaluate_input(service, judge, input, budget=budget)
    if evaluation.error and evaluation.error.code in PERMANENT_ERROR_CODES:
        raise CallFailed(evaluation.error.code, evaluation.error.detail)
    return evaluation


def _is_compatible_input(dataset_input: Input, judge_input: Input) -> bool:
    """Return whether the inputs are equal, or imported columns include each required field."""
    if dataset_input.is_buildable:
        is_built_in = dataset_input.fields is None
        return dataset_input.fields == judge_input.fields and (
            not is_built_in or dataset_input.name == judge_input.name
        )
    return all(
        name in dataset_input.model.model_fields
        for name, field in judge_input.model.model_fields.items()
        if field.is_required()
    )
