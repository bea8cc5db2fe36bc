"""Each kind of judge is an evalr `Evaluator`, and uses only the model that its version pins."""

import asyncio
import tomllib
from dataclasses import replace
from enum import Enum
from typing import Literal

import pytest
from evalr.contracts import check_evaluator
from evalr.decision import DecisionEvaluator
from pydantic import BaseModel, Field

from app.base.errors import InvalidRequest
from app.config import Config
from app.integrations.meter import open_meter
from app.integrations.models.agents import build_agent_model
from app.judges.evaluators import build_evaluator, get_evaluator
from app.judges.queries import load_judge
from app.service import open_service
from app.settings import Settings
from evalr_connector import Judge
from tests.judges.helpers import (
    QUALITY_TYPE,
    Quality,
    define_chain,
    define_decision_judge,
    define_expression_judge,
    define_llm_judge,
    save_judge,
)
from tests.judges.remote_judge import REMOTE_DEFINITION, ReplyInput, judge_geography, serve_judges

INPUT = ReplyInput(reply="Porto")


def parse_config(text):
    return Config.model_validate(tomllib.loads(text))


@pytest.fixture
async def service(server, server_options, stub, monkeypatch):
    """A service in this process with the server's database and configuration, and an open meter."""
    for name, value in server_options["env"].items():
        monkeypatch.setenv(name, value)
    async with open_service(Settings(), server.database_url) as service:
        service = replace(service, config=parse_config(server_options["config"]))
        with open_meter(service):
            yield service


async def save_and_load_judge(service, api, definition, name="judge"):
    saved = await save_judge(api, definition, name)
    async with service.db.connection() as conn:
        judge = await load_judge(conn, api.tenant, name)
    assert judge.version == saved["version"]
    return judge


async def test_every_kind_passes_the_evaluator_contract_of_evalr(api, service, endpoint_port):
    definitions = {
        "llm": define_llm_judge(),
        "decision": define_decision_judge(min_confidence=0.5),
        "expression": define_expression_judge(),
        "remote": REMOTE_DEFINITION,
        "fallback": define_chain("decision", "llm"),
    }
    async with serve_judges(endpoint_port, Judge(judge_geography)):
        for name, definition in definitions.items():
            judge = await save_and_load_judge(service, api, definition, name)
            evaluator = await build_evaluator(service, judge, ReplyInput)

            await check_evaluator(evaluator, [INPUT])

            verdict = await evaluator.evaluate(INPUT)
            assert (verdict.evaluator, verdict.version) == (name, judge.version)


class Tone(Enum):
    """How it sounds."""

    WARM = "warm"
    COLD = "cold"


class MixedFields(BaseModel):
    tone: Tone
    flaw: Literal["wrong", "long"] | None = None
    share: float = Field(ge=0, le=10, description="How much of it is new")
    stars: int | None = Field(3, ge=1, le=5)
    done: bool = False


@pytest.mark.parametrize("instructions", [None, "Be fair."])
@pytest.mark.parametrize("verdict_type", [Quality, MixedFields])
async def test_decision_judge_has_the_same_request_and_verdict_as_evalr(
    api, service, stub, verdict_type, instructions
):
    await api.request_json(
        "PUT",
        "/feedback-types/quality",
        QUALITY_TYPE | {"schema": verdict_type.model_json_schema()},
    )
    definition = define_decision_judge(instructions=instructions, boolean_threshold=0.6)
    judge = await save_and_load_judge(service, api, definition)
    evaluator = await build_evaluator(service, judge, ReplyInput)
    reference_evaluator = DecisionEvaluator(
        evaluator.verdict_type,
        inputs=ReplyInput,
        model=build_agent_model(service.config.models["jev"]),
        instructions=instructions,
        boolean_threshold=0.6,
    )
    stub.script = lambda call: {"correct": 0.55, "done": 0.7, "share": 0.3, "tone": ("cold", 0.6)}

    actual = await evaluator.evaluate(INPUT)
    expected = await reference_evaluator.evaluate(INPUT)

    assert stub.calls[0].body == stub.calls[1].body
    assert (actual.value, actual.confidence) == (expected.value, expected.confidence)


async def test_version_is_rejected_when_its_model_name_refers_to_another_model(api, service, stub):
    judge = await save_and_load_judge(service, api, define_llm_judge())
    config = parse_config(stub.build_config("small", model="openai:another"))

    with pytest.raises(
        InvalidRequest, match="made for openai:small, and `small` is now openai:another"
    ):
        await build_evaluator(replace(service, config=config), judge, ReplyInput)


async def test_version_is_rejected_when_its_model_moves_to_another_server(
    api, server, service, stub
):
    judge = await save_and_load_judge(service, api, define_llm_judge())
    config = parse_config(stub.build_config("small", base_url=f"{server.url}/v1"))

    assert "127.0.0.1" not in str(await api.get_json("/judges/judge"))
    with pytest.raises(InvalidRequest, match="`small` is now on another server"):
        await build_evaluator(replace(service, config=config), judge, ReplyInput)


async def test_failed_evaluator_build_is_not_cached(api, service):
    judge = await save_and_load_judge(service, api, define_llm_judge())
    model = service.config.models.pop("small")
    with pytest.raises(InvalidRequest, match="there is no model"):
        await get_evaluator(service, judge, ReplyInput)

    service.config.models["small"] = model

    assert (await get_evaluator(service, judge, ReplyInput)).version == judge.version


async def test_concurrent_callers_share_a_build_that_survives_a_cancellation(api, service):
    judge = await save_and_load_judge(service, api, define_expression_judge())
    tasks = [asyncio.create_task(get_evaluator(service, judge, ReplyInput)) for _ in range(3)]
    await asyncio.sleep(0)

    tasks[0].cancel()

    assert await tasks[1] is await tasks[2] is await get_evaluator(service, judge, ReplyInput)


async def test_expression_judge_makes_one_cel_request_at_a_time(api, service, monkeypatch):
    judge = await save_and_load_judge(service, api, define_expression_judge("size(reply) - 1"))
    evaluator = await get_evaluator(service, judge, ReplyInput)
    run_in_child, events = service.cel.run_in_child, []

    async def record_request(*arguments):
        events.append("start")
        result = await run_in_child(*arguments)
        events.append("end")
        return result

    monkeypatch.setattr(service.cel, "run_in_child", record_request)

    verdicts = await asyncio.gather(*(evaluator.evaluate(INPUT) for _ in range(5)))

    assert [verdict.value.rating for verdict in verdicts] == [4] * 5
    assert events == ["start", "end"] * 10
