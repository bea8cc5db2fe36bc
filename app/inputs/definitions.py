"""Inputs, which convert a context to what a judge reads, for datasets, live turns and replays."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

from evalr.measures import Transcript
from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic_core import to_json

from app.base.errors import InvalidRequest
from app.cel.expressions import CelRuntime, Expression, ExpressionFailed
from app.cel.runner import MAX_VALUE_BYTES
from app.inputs import built_in
from app.inputs.built_in import InputFailed
from app.inputs.context import CONTEXT_VARIABLES, Context, build_context_variables


class _BuiltInInput(NamedTuple):
    model: type[BaseModel]
    build_instance: Callable[[Context], BaseModel]

    def build_instances(self, contexts: Iterable[Context]) -> list[BaseModel | InputFailed]:
        """Return the input's instance, or an `InputFailed`, for each of `contexts`, in order."""
        results: list[BaseModel | InputFailed] = []
        for context in contexts:
            try:
                results.append(self.build_instance(context))
            except InputFailed as error:
                results.append(error)
        return results


_BUILT_IN = {
    "artifact": _BuiltInInput(built_in.ArtifactRevision, built_in.build_artifact_input),
    "transcript": _BuiltInInput(Transcript, built_in.build_transcript_input),
    "turn": _BuiltInInput(built_in.AgentTurn, built_in.build_turn_input),
}


@dataclass(frozen=True)
class Input:
    """The definition of an input: built in, custom (CEL), or the columns of an imported file."""

    name: str | None
    """`None` for the columns of an imported file."""
    fields: Mapping[str, str | None] | None = None
    """Each field's CEL, or `None` for a column. A built-in input has no mapping."""
    descriptions: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_columns(cls, names: Iterable[str]) -> Input:
        """Create the input of an imported file whose input columns are `names`."""
        return cls(None, dict.fromkeys(names))

    @property
    def definition(self) -> dict[str, Any]:
        """The JSON copy that judges and datasets store. `Input(**definition)` restores it."""
        return asdict(self)

    @property
    def is_buildable(self) -> bool:
        """Whether it can be built from a context, which an imported file's columns cannot."""
        return self.name is not None

    @cached_property
    def model(self) -> type[BaseModel]:
        """The class of its instances. Equal fields share one, since evalr never frees a class."""
        if self.fields is None:
            return _BUILT_IN[self.name or ""].model
        return _build_model(tuple((name, self.descriptions.get(name)) for name in self.fields))

    async def build_instance(self, cel: CelRuntime, context: Context) -> BaseModel:
        """Build an instance of `model` from `context`, or raise `InputFailed`."""
        if self.name is None:
            raise InputFailed("the input is the columns of an imported file, which no turn has")
        if self.fields is None:
            return _BUILT_IN[self.name].build_instance(context)
        expressions = await self.compile_fields(cel)
        used_names = (name for expression in expressions.values() for name in expression.variables)
        variables = build_context_variables(context, used_names)
        values, total_bytes = {}, 0
        for name, expression in expressions.items():
            try:
                values[name] = await expression.evaluate(variables)
            except ExpressionFailed as error:
                raise InputFailed(f"the field `{name}` of `{self.name}` failed: {error}") from None
            total_bytes += len(to_json(values[name]))
            if total_bytes > MAX_VALUE_BYTES:
                raise InputFailed(
                    f"the fields of `{self.name}` are over {MAX_VALUE_BYTES >> 20} MB"
                )
        return self.model(**values)

    async def build_instances(
        self, cel: CelRuntime, contexts: Sequence[Context]
    ) -> list[BaseModel | InputFailed]:
        """Return an instance of `model`, or an `InputFailed`, for each of `contexts`, in order.

        The event loop is not blocked: a built-in input is built in a thread, and CEL is awaited.
        """
        if self.name is not None and self.fields is None and contexts:
            return await asyncio.to_thread(_BUILT_IN[self.name].build_instances, contexts)
        results: list[BaseModel | InputFailed] = []
        for context in contexts:
            try:
                results.append(await self.build_instance(cel, context))
            except InputFailed as error:
                results.append(error)
        return results

    async def compile_fields(self, cel: CelRuntime) -> dict[str, Expression]:
        """Compile each field's CEL, or raise `InvalidRequest` for the first invalid one."""
        return {
            name: await cel.compile_expression(source, CONTEXT_VARIABLES, field=f"fields.{name}")
            for name, source in (self.fields or {}).items()
            if source is not None
        }

    async def validate_fields(self, cel: CelRuntime) -> None:
        """Raise `InvalidRequest` for an invalid field name or CEL, or a description of no field."""
        for name in self.fields or {}:
            if message := get_field_name_error(name):
                raise InvalidRequest.for_field(f"fields.{name}", message)
        expressions = await self.compile_fields(cel)
        if unknown_names := self.descriptions.keys() - expressions.keys():
            path = f"descriptions.{min(unknown_names)}"
            raise InvalidRequest.for_field(path, "is not one of the fields")


BUILT_IN_INPUTS = {name: Input(name) for name in _BUILT_IN}


def get_field_name_error(name: str) -> str | None:
    """Return why Pydantic, DSPy or CEL would reject `name` for an input's field, or `None`."""
    if not name.isidentifier() or name.startswith("_"):
        return "must start with a letter, and have only letters, digits and underscores"
    if name == "Config" or (name.startswith("model_") and hasattr(BaseModel, name)):
        return "is a name that Pydantic reserves; choose another"
    return None


@cache
def _build_model(descriptions: tuple[tuple[str, str | None], ...]) -> type[BaseModel]:
    """Create a model with a field of any type for each pair of a name and a description."""
    fields: dict[str, Any] = {
        name: (Any, Field(description=description)) for name, description in descriptions
    }
    return create_model("Input", __config__=ConfigDict(protected_namespaces=()), **fields)
