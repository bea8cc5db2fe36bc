"""The steps of a training, in its child process: test the judge, optimize it and test it again."""

import asyncio
import traceback
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from app.base.errors import Problem
from app.budgets.queries import Budget, get_spending
from app.datasets.queries import StoredExample, get_dataset_version
from app.datasets.records import get_conversation_key
from app.integrations.errors import CallFailed
from app.judges.agreement.reports import (
    LabelledVerdict,
    build_agreement_report,
    build_mean_interval,
    parse_feedback_value,
)
from app.judges.examples import evaluate_example
from app.judges.judge import Judge
from app.judges.measurements.schemas import OutcomeCounts
from app.judges.queries import load_judge
from app.judges.schemas import Evaluation
from app.judges.training.queries import get_training_setup, insert_examples
from app.judges.training.samples import TrainingSample, sample_examples
from app.judges.training.schemas import HeldOutAgreement, TrainingReport, TrainingRequest
from app.judges.training.search import MAX_CONCURRENT_CALLS, Search
from app.service import Service, open_service
from app.settings import Settings

SECOND_TEST_COST_FACTOR = 2.0
"""The second test has longer instructions, so this multiple of the first's cost is reserved."""


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of a training that succeeded."""

    changes: dict[str, Any]
    """The new values of fields of the judge's definition."""
    report: TrainingReport


@dataclass(frozen=True)
class TrainingFailure:
    """The outcome of a training that failed."""

    code: str
    detail: str
    stack_trace: str | None = None
    """For an unexpected exception. It omits the message, which may quote users' text."""


@dataclass(frozen=True)
class _TestResult:
    """A judge's evaluations of the `test` split."""

    evaluations: list[Evaluation]
    pairs: dict[str, LabelledVerdict]
    """By example id, for the examples that got a verdict."""


async def run_trainer(
    settings: Settings, database_url: str, training_id: str
) -> TrainingResult | TrainingFailure:
    """Open a service and run a training on it. Any exception becomes a `TrainingFailure`."""
    try:
        async with open_service(settings, database_url) as service:
            return await _train_judge(service, training_id)
    except Problem as error:
        return TrainingFailure(error.code, error.detail)
    except Exception as error:
        stack_trace = "".join([*traceback.format_tb(error.__traceback__), type(error).__qualname__])
        detail = "The training failed. The worker's log says why."
        return TrainingFailure("internal", detail, stack_trace)


async def _train_judge(service: Service, training_id: str) -> TrainingResult:
    """Test, optimize and retest a training's judge, and return its changes and the report."""
    async with service.db.connection() as conn:
        setup = await get_training_setup(conn, training_id)
        judge = await load_judge(conn, setup.tenant, f"{setup.judge}@{setup.base_version}")
        dataset = await get_dataset_version(
            conn, setup.tenant, setup.dataset, setup.dataset_version
        )
    request = setup.request
    budget = Budget(
        judge.tenant, training_id, max_cost=request.max_cost, max_requests=request.max_calls
    )
    sample = await sample_examples(service, judge, dataset, request.max_calls)
    example_ids = [example.id for examples in sample.examples.values() for example in examples]
    async with service.db.connection() as conn:
        await insert_examples(conn, training_id, dataset.key, example_ids)

    before = await _test_judge(service, judge, sample, budget)
    for evaluation in before.evaluations:
        if evaluation.status == "over_budget" and (error := evaluation.error):
            raise CallFailed(error.code, f"{error.detail} It ran out before the training began.")
    changes, stop_error = await _optimize_definition(service, sample, request, budget)
    trained_judge = judge.build_trained_version(training_id, changes)
    is_changed = dict(trained_judge.definition) != dict(judge.definition)
    after = await _test_judge(service, trained_judge, sample, budget) if is_changed else before

    gains = _compute_score_gains(before, after)
    report = TrainingReport(
        optimizer="gepa" if judge.kind == "llm" else "thresholds",
        learned={name: value for name, value in changes.items() if name != "instructions"},
        changed=is_changed,
        stopped_by=stop_error.detail if stop_error else None,
        examples={split: len(examples) for split, examples in sample.examples.items()},
        before=_build_held_out_agreement(judge, before),
        after=_build_held_out_agreement(judge, after),
        improvement=fmean(gain for gain, _ in gains) if gains else None,
        improvement_interval=build_mean_interval(gains),
    )
    return TrainingResult(changes, report)


async def _optimize_definition(
    service: Service, sample: TrainingSample, request: TrainingRequest, budget: Budget
) -> tuple[dict[str, Any], Problem | None]:
    """Return the changes that the optimizer finds, and the error that stopped it early, if any.

    It runs after the first test, and leaves enough of `budget` for the second.
    """
    async with service.db.connection() as conn:
        first_test = await get_spending(conn, budget)
    max_requests = request.max_calls - first_test.requests
    max_cost = request.max_cost
    if max_cost is not None:
        max_cost = max(0, max_cost - SECOND_TEST_COST_FACTOR * first_test.cost)
    search = Search(service, replace(budget, max_cost=max_cost, max_requests=max_requests))
    if sample.judge.kind == "llm":
        from app.judges.training.instructions import optimize_instructions

        remaining_requests = max(1, max_requests - first_test.requests)
        changes = await optimize_instructions(search, sample, request, remaining_requests)
    else:
        from app.judges.training.thresholds import calibrate_thresholds

        changes = await calibrate_thresholds(search, sample, request)
    return changes, search.stop_error


async def _test_judge(
    service: Service, judge: Judge, sample: TrainingSample, budget: Budget
) -> _TestResult:
    """Evaluate the `test` split. The first example goes alone, so a wrong key costs one call."""
    slots = asyncio.Semaphore(MAX_CONCURRENT_CALLS)

    async def evaluate_in_slot(example: StoredExample) -> Evaluation:
        async with slots:
            return await evaluate_example(service, judge, sample.dataset, example, budget)

    examples = sample.examples["test"]
    evaluations = [await evaluate_in_slot(examples[0])]
    evaluations += await asyncio.gather(*map(evaluate_in_slot, examples[1:]))
    pairs = {}
    for example, evaluation in zip(examples, evaluations, strict=True):
        label = parse_feedback_value(judge.feedback_type.model, example.record["verdict"])
        verdict = parse_feedback_value(judge.feedback_type.model, evaluation.value)
        if label and verdict:
            cluster = get_conversation_key(example.record)
            pairs[example.id] = LabelledVerdict(label, verdict, evaluation.confidence, cluster)
    return _TestResult(evaluations, pairs)


def _compute_score_gains(before: _TestResult, after: _TestResult) -> list[tuple[float, Hashable]]:
    """Return `(change in score, cluster)` for each example that has a score in both tests."""
    gains = []
    for example_id, old_pair in before.pairs.items():
        new_pair = after.pairs.get(example_id)
        if new_pair and old_pair.score is not None and new_pair.score is not None:
            gains.append((new_pair.score - old_pair.score, new_pair.cluster))
    return gains


def _build_held_out_agreement(judge: Judge, test: _TestResult) -> HeldOutAgreement:
    """Summarize a run on the `test` split: its agreement with labels, and its status counts."""
    return HeldOutAgreement(
        **dict(build_agreement_report(judge.feedback_type.model, list(test.pairs.values()))),
        counts=OutcomeCounts(**Counter(evaluation.status for evaluation in test.evaluations)),
    )
