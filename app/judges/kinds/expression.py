"""The `expression` kind: one CEL expression for each field of the verdict."""

import asyncio
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from evalr.core import FieldKind, FunctionEvaluator, HandOff, verdict_fields
from pydantic import BaseModel

from app.base.errors import InvalidRequest
from app.cel.expressions import CelRuntime, Expression, ExpressionFailed
from app.integrations.errors import CallFailed
from app.judges.definitions import ExpressionJudgeRequest
from app.judges.judge import Judge
from app.judges.kinds.responses import validate_verdict

MAX_INFERRED_VARIABLES = 100

_NUMERIC_TYPES = {"INT", "UINT", "DOUBLE"}
_RESULT_TYPES_BY_KIND = {
    FieldKind.BINARY: {"BOOL"},
    FieldKind.CATEGORICAL: {"BOOL", "STRING", *_NUMERIC_TYPES},
    FieldKind.ORDINAL: _NUMERIC_TYPES,
    FieldKind.NUMERIC: _NUMERIC_TYPES,
    FieldKind.TEXT: {"STRING"},
}
_UNDECLARED_VARIABLE = re.compile(r"undeclared reference to '(\w+)")


@dataclass(frozen=True)
class _CompiledDefinition:
    fields: dict[str, Expression]
    hand_off_when: Expression | None

    @cached_property
    def used_variables(self) -> set[str]:
        """The names of the input fields that any of the judge's expressions reads."""
        expressions = filter(None, [*self.fields.values(), self.hand_off_when])
        return {name for expression in expressions for name in expression.variables}

    async def evaluate_fields(self, input: BaseModel) -> dict[str, Any]:
        """Return each field's value for `input`, or raise `HandOff` or `CallFailed`."""
        variables = input.model_dump(mode="json", include=self.used_variables)
        values: dict[str, Any] = {}
        name = "hand_off_when"
        try:
            if self.hand_off_when and await self.hand_off_when.matches(variables):
                raise HandOff("`hand_off_when` holds for this input.")
            for name, expression in self.fields.items():
                values[name] = await expression.evaluate(variables)
        except ExpressionFailed as error:
            raise CallFailed("expression_failed", f"`{name}` has no value: {error}") from None
        return values


async def build_expression_evaluator(
    cel: CelRuntime, judge: Judge, definition: ExpressionJudgeRequest, input_type: type[BaseModel]
) -> FunctionEvaluator[Any, Any]:
    """Compile `definition` over the fields of `input_type`, or raise `InvalidRequest`.

    The evaluator makes one CEL request at a time, so a slow judge occupies only one CEL process.
    """
    verdict_type = judge.feedback_type.model
    compiled = await _compile_definition(cel, judge, definition, input_type.model_fields)
    lock = asyncio.Lock()

    async def compute_verdict(input: BaseModel) -> BaseModel:
        async with lock:
            values = await compiled.evaluate_fields(input)
        return validate_verdict(verdict_type, values, json.dumps(values))

    return FunctionEvaluator(
        compute_verdict, verdict_type=verdict_type, name=judge.name, version=judge.version
    )


async def validate_for_unknown_input(
    cel: CelRuntime, judge: Judge, definition: ExpressionJudgeRequest
) -> None:
    """Raise `InvalidRequest` if `definition` is invalid whatever fields its input has.

    Each variable that the compiler reports as undeclared is assumed to be a field of the input.
    """
    variables: list[str] = []
    while True:
        try:
            await _compile_definition(cel, judge, definition, variables)
            return
        except InvalidRequest as error:
            match = _UNDECLARED_VARIABLE.search(error.detail)
            if not match or match[1] in variables or len(variables) > MAX_INFERRED_VARIABLES:
                raise
            variables.append(match[1])


async def _compile_definition(
    cel: CelRuntime, judge: Judge, definition: ExpressionJudgeRequest, variables: Collection[str]
) -> _CompiledDefinition:
    """Compile and type-check a judge's CEL over `variables`, or raise `InvalidRequest`."""
    fields = {field.name: field for field in verdict_fields(judge.feedback_type.model)}
    expressions: dict[str, Expression] = {}
    for name, source in definition.fields.items():
        path = f"fields.{name}"
        if name not in fields:
            raise InvalidRequest.for_field(
                path,
                "is not a field of the verdict: "
                f"`{judge.feedback_type.name}` has {', '.join(fields)}",
            )
        expressions[name] = await cel.compile_expression(source, variables, field=path)
        result_type, kind = expressions[name].result_type, fields[name].kind
        if result_type not in {"DYN", "NULL", *_RESULT_TYPES_BY_KIND[kind]}:
            raise InvalidRequest.for_field(
                path, f"gives {result_type.lower()}, but the field is {kind}"
            )
    for name, field in fields.items():
        if field.required and name not in expressions:
            raise InvalidRequest.for_field(
                f"fields.{name}", "is needed, since a verdict requires it"
            )
    hand_off_when = None
    if definition.hand_off_when is not None:
        hand_off_when = await cel.compile_filter(
            definition.hand_off_when, variables, field="hand_off_when"
        )
    return _CompiledDefinition(expressions, hand_off_when)
