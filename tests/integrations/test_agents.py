"""The providers' own SDKs, through our transport, against the stub that validates the protocols."""

from typing import Literal

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent

from app.integrations.errors import CallFailed, find_cause
from app.integrations.models.agents import build_agent_model
from tests.stubs.models import Reply

pytestmark = pytest.mark.usefixtures("meter")


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
async def test_agent_calls_its_tools_and_every_request_is_metered(
    stub, build_model, meter, provider
):
    stub.script = lambda call: (
        f"It is {call.tool_results[0]}."
        if call.tool_results
        else Reply(tool_calls=[("get_weather", {"city": "Porto"})])
    )

    def get_weather(city: str) -> str:
        return f"sunny in {city}"

    model = build_agent_model(build_model(provider, max_output_tokens=77))
    result = await Agent(model, tools=[get_weather]).run("How is Porto?")

    assert result.output == "It is sunny in Porto."
    assert (meter.request_count, meter.input_tokens, meter.output_tokens) == (2, 200, 40)
    assert meter.cost == pytest.approx(280e-6)
    assert [call.body["max_tokens"] for call in stub.calls] == [77, 77]


async def test_decision_model_returns_typed_output(stub, build_model):
    class CommandDecision(BaseModel):
        """Decide how to handle a command."""

        verdict: Literal["run", "ask"]
        harmful: bool

    stub.script = lambda call: {"verdict": "ask", "harmful": 0.2}
    agent = Agent(build_agent_model(build_model("typesafe")), output_type=CommandDecision)

    result = await agent.run("ls")

    assert result.output == CommandDecision(verdict="ask", harmful=False)


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
async def test_sdk_adds_no_retries(stub, build_model, provider):
    stub.script = lambda call: Reply(status=503)

    with pytest.raises(Exception) as raised:
        await Agent(build_agent_model(build_model(provider))).run("Hello")

    assert find_cause(raised.value, CallFailed).code == "unavailable"
    assert len(stub.calls) == 5
