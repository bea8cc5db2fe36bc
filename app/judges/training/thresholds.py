"""Calibrates a `decision` judge's thresholds with evalr. It is slow to import."""

import asyncio
from typing import Any

from evalr.core import Dataset, optimize
from evalr.decision import Decision, DecisionEvaluator, ThresholdCalibration
from pydantic import BaseModel
from pydantic_ai.models.decision import DecisionHandOff

from app.base.errors import Problem
from app.integrations.evalr_decision import copy_with_recorded_decisions
from app.judges.evaluators import build_evaluator
from app.judges.training.samples import TrainingSample
from app.judges.training.schemas import TrainingRequest
from app.judges.training.search import MAX_CONCURRENT_CALLS, Search


async def calibrate_thresholds(
    search: Search, sample: TrainingSample, request: TrainingRequest
) -> dict[str, Any]:
    """Return the calibrated `boolean_threshold` and `min_confidence`, as changes to the definition.

    evalr's calibration aborts at the first failed call, so the decisions are requested beforehand,
    and it sees only the examples that got one.
    """
    train, validate = sample.build_evalr_dataset("train"), sample.build_evalr_dataset("validate")
    evaluator = await build_evaluator(search.service, sample.judge, train.input_type)
    assert isinstance(evaluator, DecisionEvaluator)
    decisions: dict[int, Decision[Any]] = {}  # By the `id` of the input, which is not hashable.
    errors: list[Problem] = []
    slots = asyncio.Semaphore(MAX_CONCURRENT_CALLS)

    async def record_decision(input: BaseModel) -> None:
        async with slots:
            try:
                decisions[id(input)] = await search.call_model(lambda: evaluator.decide(input))
            except Problem as error:
                errors.append(error)
            except DecisionHandOff:
                pass

    def select_decided_examples(dataset: Dataset[Any, Any]) -> Dataset[Any, Any]:
        decided = dataset.filter(lambda example: id(example.input) in decisions)
        if not decided:
            raise errors[0] if errors else Problem("The model handed off every example.")
        return decided

    await asyncio.gather(*(record_decision(example.input) for example in (*validate, *train)))
    search.raise_permanent_error()
    calibrated = await optimize(
        copy_with_recorded_decisions(evaluator, lambda input: decisions[id(input)]),
        train=select_decided_examples(train),
        validate=select_decided_examples(validate),
        optimizer=ThresholdCalibration(target_agreement=request.target_agreement),
    )
    return {
        "boolean_threshold": calibrated.boolean_threshold,
        "min_confidence": calibrated.min_confidence,
    }
