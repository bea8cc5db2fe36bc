"""Optimizes an `llm` judge's instructions with evalr's GEPA. It is slow to import."""

import asyncio
import hashlib
from typing import Any

from evalr.core import optimize
from evalr.dspy import Gepa

from app.base.text import sanitize_text
from app.config import ModelConfig
from app.integrations.dspy import ReflectionModel, SendPrompt
from app.integrations.errors import CallFailed
from app.integrations.models.chat import ChatRequest, complete_chat
from app.judges.definitions import MAX_INSTRUCTIONS_LENGTH
from app.judges.evaluators import build_evaluator, get_pinned_model
from app.judges.kinds.llm import LlmEvaluator
from app.judges.training.samples import TrainingSample
from app.judges.training.schemas import TrainingRequest
from app.judges.training.search import Search

MAX_CONSECUTIVE_REFLECTION_FAILURES = 3
"""Then the search stops: without new instructions, it only pays for the same evaluations."""


async def optimize_instructions(
    search: Search, sample: TrainingSample, request: TrainingRequest, max_metric_calls: int
) -> dict[str, Any]:
    """Return the changes to the judge's definition, which are empty if no candidate did better."""
    service, judge, loop = search.service, sample.judge, asyncio.get_running_loop()
    train, validate = sample.build_evalr_dataset("train"), sample.build_evalr_dataset("validate")
    judge_model = reflection_model = get_pinned_model(service.config, judge)
    if request.reflection_model:
        reflection_model = service.config.get_model(judge.tenant, request.reflection_model)

    evaluator = await build_evaluator(service, judge, train.input_type)
    assert isinstance(evaluator, LlmEvaluator)
    evaluator.chat_model.send_prompt = _build_caching_sender(search, judge_model)
    evaluator.chat_model.loop = loop
    reflection_sender = _build_reflection_sender(search, reflection_model)
    optimizer = Gepa(
        reflection_lm=ReflectionModel(reflection_model.name, reflection_sender, loop),
        max_metric_calls=max_metric_calls,
        seed=request.seed,
    )
    optimized = await optimize(evaluator, train=train, validate=validate, optimizer=optimizer)
    search.raise_permanent_error()
    if optimized.instructions == evaluator.instructions:
        return {}
    return {"instructions": sanitize_text(optimized.instructions[:MAX_INSTRUCTIONS_LENGTH])}


def _build_caching_sender(search: Search, model: ModelConfig) -> SendPrompt:
    """Build a sender that pays for each distinct prompt once, since GEPA repeats many."""
    responses: dict[tuple[str | None, bytes], str] = {}

    async def send_prompt(prompt: ChatRequest) -> str:
        key = (prompt.system, hashlib.sha256(prompt.text.encode()).digest())
        if key not in responses:
            responses[key] = await search.call_model(lambda: complete_chat(model, prompt))
        return responses[key]

    return send_prompt


def _build_reflection_sender(search: Search, model: ModelConfig) -> SendPrompt:
    """Build a sender of GEPA's requests for new instructions. Repeated failures stop the search."""
    failure_count = 0

    async def send_prompt(prompt: ChatRequest) -> str:
        nonlocal failure_count
        try:
            response = await search.call_model(lambda: complete_chat(model, prompt))
            if not all(name in response for name in (prompt.schema or {})["required"]):
                raise CallFailed("unreadable", f"The model `{model.name}` wrote no instructions.")
        except CallFailed as error:
            failure_count += 1
            if failure_count >= MAX_CONSECUTIVE_REFLECTION_FAILURES:
                search.stop_error = search.stop_error or error
            raise
        failure_count = 0
        return response

    return send_prompt
