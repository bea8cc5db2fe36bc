"""Adapts evalr's `DecisionEvaluator` through its private attributes. It is slow to import."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from evalr.decision import Decision, DecisionEvaluator
from pydantic import BaseModel
from pydantic_ai.direct import model_request
from pydantic_ai.messages import ModelRequest
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.tools import GenerateToolJsonSchema, ToolDefinition


class SingleRequestEvaluator(DecisionEvaluator[Any, Any]):
    """A `DecisionEvaluator` with an explicit `version`, which makes one request per decision.

    evalr's own runs a pydantic-ai agent, which takes five times the CPU time of its request, and
    pays for a second request after an invalid response.
    """

    def __init__(
        self,
        verdict_type: type[BaseModel],
        *,
        version: str,
        model: Model,
        instructions: str | None,
        **options: Any,
    ) -> None:
        super().__init__(verdict_type, model=model, instructions=instructions, **options)
        self._version = version
        self._agent: Any = _SingleRequestAgent(model, self.view.model, instructions)


def copy_with_recorded_decisions(
    evaluator: DecisionEvaluator[Any, Any], get_decision: Callable[[BaseModel], Decision[Any]]
) -> DecisionEvaluator[Any, Any]:
    """Return a copy of `evaluator` that calls `get_decision` for an input, and never the model."""

    async def replay_decision(input: BaseModel) -> Decision[Any]:
        return get_decision(input)

    evaluator_copy: Any = copy.copy(evaluator)
    evaluator_copy.decide = replay_decision
    return evaluator_copy


class _SingleRequestAgent:
    """The part of an `Agent` that evalr uses. A test checks that it sends the same request."""

    def __init__(
        self, model: Model, output_type: type[BaseModel], instructions: str | None
    ) -> None:
        self._model, self._output_type, self._instructions = model, output_type, instructions
        schema = output_type.model_json_schema(schema_generator=GenerateToolJsonSchema)
        description = schema.pop("description", None)
        output_tool = ToolDefinition(
            name="final_result",
            parameters_json_schema=schema,
            description=description,
            kind="output",
        )
        self._parameters = ModelRequestParameters(
            output_mode="tool", allow_text_output=False, output_tools=[output_tool]
        )

    async def run(self, prompt: str, *, model_settings: Any) -> SimpleNamespace:
        """Send `prompt` in one model request, and return its tool call as `Agent.run` would."""
        response = await model_request(
            self._model,
            [ModelRequest.user_text_prompt(prompt, instructions=self._instructions)],
            model_settings=model_settings,
            model_request_parameters=self._parameters,
        )
        [tool_call] = response.tool_calls
        output = self._output_type.model_validate(tool_call.args_as_dict())
        return SimpleNamespace(output=output, response=response, usage=SimpleNamespace(cost=None))
