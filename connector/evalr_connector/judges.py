"""The judges that an application serves: evalr evaluators and annotated functions."""

import asyncio
import hashlib
import inspect
import json
from collections.abc import Callable
from typing import Any, NamedTuple, get_type_hints

from evalr.core import Evaluator, Fallback, FunctionEvaluator, HandOff
from pydantic import BaseModel

from evalr_connector.library_internals import get_wrapped_function
from evalr_connector.protocol import JudgeReply, RemoteVerdict, ServedJudge
from evalr_connector.serialization import build_log_schema, sanitize_json


class Judge:
    """A judge for `evaluation_router`, with an explicit input type, name or version.

    The router wraps a plain evaluator or function itself, so use this only to override a default.

    Args:
        judge: An evalr evaluator, or a sync or async function from one Pydantic model to another.
            A sync function runs in a thread, so it does not block the application's event loop.
        input_type: The model of the judge's input. Defaults to the evaluator's `input_type`, or
            else the parameter annotation of the function or of the evaluator's `evaluate`.
        name: Defaults to the evaluator's or the function's name.
        version: Defaults to the evaluator's version, or a hash of the function's source and
            types. Set it when a function's verdicts depend on code outside the function.

    Raises:
        TypeError: The input type, the verdict type or the version cannot be inferred.
    """

    def __init__(
        self,
        judge: Evaluator[Any, Any] | Callable[[Any], Any],
        *,
        input_type: type[BaseModel] | None = None,
        name: str | None = None,
        version: str | None = None,
    ) -> None:
        input_type = input_type or _infer_input_type(judge)
        if input_type is None:
            raise TypeError(
                f"cannot infer the input type of {judge!r}: annotate its parameter with a "
                "Pydantic model, or pass Judge(judge, input_type=...)"
            )
        self.input_type = input_type
        self._evaluator = _build_evaluator(judge, input_type, name, version)
        self.name = name or self._evaluator.name
        self._version = version

    @property
    def version(self) -> str:
        """The current version. It is not cached, because an evaluator can be retrained in place."""
        return self._version or self._evaluator.version

    def build_listing_entry(self) -> ServedJudge:
        """Return the judge's name, version and schemas, as `GET /` lists them."""
        verdict_type = self._evaluator.verdict_type
        return ServedJudge(
            name=self.name,
            version=self.version,
            feedback_type=getattr(verdict_type, "feedback_type", None),
            input_schema=self.input_type.model_json_schema(),
            verdict_schema=build_log_schema(verdict_type),
        )

    async def evaluate_input(self, judge_input: BaseModel) -> JudgeReply:
        """Return the verdict on `judge_input`, or the reason if the evaluator raises `HandOff`.

        Any other exception of the evaluator propagates.
        """
        try:
            verdict = await self._evaluator.evaluate(judge_input)
        except HandOff as hand_off:
            return JudgeReply(hand_off=sanitize_json(str(hand_off)))
        is_from_member = verdict.evaluator != self._evaluator.name
        return JudgeReply(
            verdict=RemoteVerdict(
                value=sanitize_json(verdict.value.model_dump(mode="json")),
                confidence=verdict.confidence,
                version=self.version,
                cost=verdict.cost,
                answered_by=f"{verdict.evaluator}@{verdict.version}" if is_from_member else None,
            )
        )


class _AnnotatedTypes(NamedTuple):
    input_type: type[BaseModel] | None
    verdict_type: type[BaseModel] | None


def _infer_input_type(judge: Any) -> type[BaseModel] | None:
    """Return the input model that an evaluator or function declares, or `None` if it has none."""
    if declared_type := _get_model_class(getattr(judge, "input_type", None)):
        return declared_type
    if isinstance(judge, Fallback):
        return _infer_input_type(judge.primary) or _infer_input_type(judge.fallback)
    if isinstance(judge, FunctionEvaluator):
        return _infer_input_type(get_wrapped_function(judge))
    return _get_annotated_types(getattr(judge, "evaluate", judge)).input_type


def _get_annotated_types(function: Callable[..., Any]) -> _AnnotatedTypes:
    """Return the Pydantic models that annotate the first parameter and result of `function`."""
    try:
        hints = get_type_hints(function)
    except NameError, TypeError:
        return _AnnotatedTypes(input_type=None, verdict_type=None)
    first_parameter = next(iter(inspect.signature(function).parameters), "")
    return _AnnotatedTypes(
        input_type=_get_model_class(hints.get(first_parameter)),
        verdict_type=_get_model_class(hints.get("return")),
    )


def _get_model_class(hint: object) -> type[BaseModel] | None:
    """Return `hint` if it is a proper subclass of `BaseModel`, and otherwise `None`."""
    if isinstance(hint, type) and issubclass(hint, BaseModel) and hint is not BaseModel:
        return hint
    return None


def _build_evaluator(
    judge: Any, input_type: type[BaseModel], name: str | None, version: str | None
) -> Evaluator[Any, Any]:
    """Return `judge` if it is an evaluator, and otherwise wrap it in a `FunctionEvaluator`."""
    if hasattr(judge, "evaluate"):
        return judge
    verdict_type = _get_annotated_types(judge).verdict_type
    if verdict_type is None:
        raise TypeError(f"annotate the return type of {judge!r} with a Pydantic model")

    async def call_function(judge_input: BaseModel) -> Any:
        if inspect.iscoroutinefunction(judge):
            return await judge(judge_input)
        return await asyncio.to_thread(judge, judge_input)

    return FunctionEvaluator(
        call_function,
        verdict_type=verdict_type,
        name=name or judge.__name__,
        version=version or _compute_version(judge, input_type, verdict_type),
    )


def _compute_version(
    function: Callable[..., Any], input_type: type[BaseModel], verdict_type: type[BaseModel]
) -> str:
    """Return a hash of the source of `function` and the JSON Schemas of its two types.

    The service pins this value in each remote judge, so changing the algorithm would make every
    saved one fail with `version_changed`.
    """
    try:
        source = inspect.getsource(function)
    except OSError:
        raise TypeError(
            f"cannot compute a version, because the source of {function!r} is unavailable: "
            "pass Judge(judge, version=...)"
        ) from None
    parts = [source, input_type.model_json_schema(), verdict_type.model_json_schema()]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]
