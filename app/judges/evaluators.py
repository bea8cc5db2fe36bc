"""Builds and caches the evalr `Evaluator` that runs a judge's version."""

import asyncio
from functools import partial
from typing import Any

from cachetools import LRUCache
from evalr.core import Evaluator
from pydantic import BaseModel

from app.base.errors import InvalidRequest
from app.config import Config, ModelConfig
from app.inputs.definitions import Input
from app.judges.definitions import (
    DecisionJudgeRequest,
    ExpressionJudgeRequest,
    FallbackJudgeRequest,
    LlmJudgeRequest,
    RemoteJudgeRequest,
)
from app.judges.judge import Judge
from app.judges.kinds.expression import build_expression_evaluator, validate_for_unknown_input
from app.judges.kinds.fallback import ChainEvaluator
from app.judges.kinds.remote import RemoteEvaluator
from app.service import Service

MAX_CACHED_EVALUATORS = 1000

_PLACEHOLDER_INPUT = Input.from_columns(["example_input"])

type _CacheKey = tuple[str, str, type[BaseModel]]
type _BuildTask = asyncio.Task[Evaluator[Any, Any]]


class _EvaluatorCache:
    """A process's evaluators, as tasks, so that concurrent callers share one build."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._builds = LRUCache[_CacheKey, _BuildTask](MAX_CACHED_EVALUATORS)
        service.exit_stack.callback(self._cancel_builds)

    def get_or_start_build(self, judge: Judge, input_type: type[BaseModel]) -> _BuildTask:
        """Return the task that builds the judge's evaluator, starting it if it is not cached."""
        key = (judge.tenant, judge.ref, input_type)
        if key not in self._builds:
            build = asyncio.create_task(build_evaluator(self._service, judge, input_type))
            build.add_done_callback(partial(self._evict_failed_build, key))
            self._builds[key] = build
        return self._builds[key]

    def _evict_failed_build(self, key: _CacheKey, build: _BuildTask) -> None:
        """Remove `key` from the cache if its finished `build` raised or was cancelled."""
        if build.cancelled() or build.exception():
            self._builds.pop(key, None)

    def _cancel_builds(self) -> None:
        for build in list(self._builds.values()):
            build.cancel()


async def get_evaluator(
    service: Service, judge: Judge, input_type: type[BaseModel]
) -> Evaluator[Any, Any]:
    """Return the cached result of `build_evaluator`, building it on first use.

    A failure is not cached, since its cause may be transient, such as a killed CEL process.
    """
    build = service.get_resource(_EvaluatorCache).get_or_start_build(judge, input_type)
    return await asyncio.shield(build)


async def build_evaluator(
    service: Service, judge: Judge, input_type: type[BaseModel]
) -> Evaluator[Any, Any]:
    """Build an evaluator of `input_type` whose verdicts carry the judge's name and version.

    Raises:
        InvalidRequest: The judge cannot read `input_type`, or its model or endpoint is no longer
            configured.
    """
    definition = judge.definition
    match definition:
        case LlmJudgeRequest() | DecisionJudgeRequest():
            model = get_pinned_model(service.config, judge)
            return await asyncio.to_thread(
                _build_model_evaluator, judge, definition, model, input_type
            )
        case FallbackJudgeRequest():
            members = [
                await build_evaluator(service, member, input_type) for member in judge.members
            ]
            return ChainEvaluator(judge, members, definition.min_confidence)
        case ExpressionJudgeRequest():
            return await build_expression_evaluator(service.cel, judge, definition, input_type)
        case RemoteJudgeRequest():
            endpoint = service.config.get_endpoint(judge.tenant, definition.endpoint)
            return RemoteEvaluator(judge, endpoint, definition.name)


async def validate_judge(service: Service, judge: Judge, input: Input | None) -> None:
    """Raise `InvalidRequest` if the judge could never give a verdict on `input`.

    `input` is `None` if it is not known yet. No model is called.
    """
    for leaf in judge.leaves:
        if input is None and isinstance(leaf.definition, ExpressionJudgeRequest):
            await validate_for_unknown_input(service.cel, leaf, leaf.definition)
        else:
            await get_evaluator(service, leaf, (input or _PLACEHOLDER_INPUT).model)


def get_pinned_model(config: Config, judge: Judge) -> ModelConfig:
    """Return the configured model of an `llm` or `decision` judge.

    Raises:
        InvalidRequest: The model's name is no longer configured, or now refers to a different model
            or server than when the version was saved.
    """
    assert isinstance(judge.definition, LlmJudgeRequest | DecisionJudgeRequest)
    model = config.get_model(judge.tenant, judge.definition.model)
    if model.model != judge.pins.model:
        change = model.model
    elif model.server != judge.pins.server:
        change = "on another server"
    else:
        return model
    raise InvalidRequest(
        f"`{judge.ref}` was made for {judge.pins.model}, and `{model.name}` is now {change}. "
        "Save the judge again, which makes a version for it.",
        code="model_changed",
    )


def _build_model_evaluator(
    judge: Judge,
    definition: LlmJudgeRequest | DecisionJudgeRequest,
    model: ModelConfig,
    input_type: type[BaseModel],
) -> Evaluator[Any, Any]:
    """Build an `llm` or `decision` evaluator. The first of a kind blocks on a slow import."""
    if isinstance(definition, LlmJudgeRequest):
        from app.judges.kinds.llm import LlmEvaluator

        return LlmEvaluator(judge, definition, model, input_type)
    from app.judges.kinds.decision import DecisionModelEvaluator

    return DecisionModelEvaluator(judge, definition, model, input_type)
