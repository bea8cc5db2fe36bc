"""Rebuilds a flat Pydantic model from its JSON Schema, so that evalr reads it like the original.

The result is a plain `BaseModel`: artifactr's own base classes register their subclasses by name
for the whole process, which would mix tenants.
"""

import json
from enum import Enum
from functools import cache
from typing import Annotated, Any, Literal, cast

from pydantic import BaseModel, ConfigDict, Field, JsonValue, create_model
from pydantic_core import SchemaError, SchemaValidator, core_schema

_SCALAR_TYPES = {"boolean": bool, "integer": int, "number": float, "string": str}
_NUMBER_CONSTRAINTS = {
    "minimum": "ge",
    "exclusiveMinimum": "gt",
    "maximum": "le",
    "exclusiveMaximum": "lt",
    "multipleOf": "multiple_of",
}
_CONSTRAINTS_BY_TYPE = {
    "boolean": {},
    "integer": _NUMBER_CONSTRAINTS,
    "number": _NUMBER_CONSTRAINTS,
    "string": {"minLength": "min_length", "maxLength": "max_length", "pattern": "pattern"},
}
"""Maps each type's JSON Schema keywords to the arguments of Pydantic's `Field`."""

type Schema = dict[str, Any]


def rebuild_model(schema: Schema, fallback_name: str) -> type[BaseModel]:
    """Return the model that `schema` describes, named `fallback_name` if it has no `title`.

    Equal schemas give the same class, since evalr never frees a class that it has seen. A field
    that is neither a scalar nor a choice accepts any JSON, and evalr cannot judge it.
    """
    return _build_model(json.dumps(schema), fallback_name)


@cache
def _build_model(schema_json: str, fallback_name: str) -> type[BaseModel]:
    """Create the Pydantic model of a serialized JSON Schema. Equal arguments share one class."""
    schema: Schema = json.loads(schema_json)
    required_names, definitions = schema.get("required", []), schema.get("$defs", {})
    fields: dict[str, Any] = {
        name: _build_field(field_schema, definitions, is_required=name in required_names)
        for name, field_schema in schema["properties"].items()
    }
    config = ConfigDict(
        extra="forbid" if schema.get("additionalProperties") is False else "ignore",
        allow_inf_nan=False,
        protected_namespaces=(),
    )
    return create_model(
        schema.get("title") or fallback_name,
        __doc__=schema.get("description"),
        __config__=config,
        **fields,
    )


def _build_field(schema: Schema, definitions: Schema, *, is_required: bool) -> tuple[Any, Any]:
    """Return a field's annotation and its `Field`, as `create_model` takes them."""
    annotation = _build_annotation(schema, definitions)
    if not is_required and "default" not in schema:
        annotation = annotation | None
    default = ... if is_required else schema.get("default")
    return annotation, Field(
        default, description=schema.get("description"), validate_default=default is not None
    )


def _build_annotation(schema: Schema, definitions: Schema) -> Any:
    """Convert a field's schema to a type annotation, resolving `$ref` in `definitions`."""
    if "$ref" in schema:
        name = schema["$ref"].removeprefix("#/$defs/")
        definition = definitions[name]
        if "enum" in definition and "title" in definition:
            return _build_enum(definition)
        # A recursive reference resolves to the empty schema, which accepts any JSON.
        resolved_schema = definition | _omit_keyword(schema, "$ref")
        return _build_annotation(resolved_schema, definitions | {name: {}})
    if isinstance(schema.get("type"), list):
        schema = {"anyOf": [{**schema, "type": type_name} for type_name in schema["type"]]}
    if "anyOf" in schema:
        return _build_union_annotation(schema, definitions)
    if schema.get("enum"):
        return Literal[*schema["enum"]]
    if "const" in schema:
        return Literal[schema["const"]]
    if schema.get("type") not in _SCALAR_TYPES or "format" in schema:
        return JsonValue
    return _build_scalar_annotation(schema)


def _build_union_annotation(schema: Schema, definitions: Schema) -> Any:
    """Convert an `anyOf` of one type and optionally `null`. Any other union accepts any JSON."""
    members = [member for member in schema["anyOf"] if member.get("type") != "null"]
    if len(members) != 1:
        return JsonValue
    annotation = _build_annotation(_omit_keyword(schema, "anyOf") | members[0], definitions)
    if description := members[0].get("description"):
        annotation = cast(Any, Annotated[annotation, Field(description=description)])
    return annotation | None if len(schema["anyOf"]) > 1 else annotation


def _build_scalar_annotation(schema: Schema) -> Any:
    """Convert a scalar and its constraints. A pattern that needs backtracking is not enforced."""
    constraints = {
        argument: schema[keyword]
        for keyword, argument in _CONSTRAINTS_BY_TYPE[schema["type"]].items()
        if keyword in schema
    }
    if not _is_linear_time_pattern(constraints.get("pattern", "")):
        del constraints["pattern"]
    scalar_type = _SCALAR_TYPES[schema["type"]]
    return Annotated[scalar_type, Field(**constraints)] if constraints else scalar_type


def _build_enum(definition: Schema) -> Any:
    """Create an `Enum` class from a JSON Schema `definition` that has `enum` and `title`."""
    members = {f"choice_{index}": value for index, value in enumerate(definition["enum"])}
    enum_class = Enum(definition["title"], members)
    enum_class.__doc__ = definition.get("description")
    return enum_class


def _omit_keyword(schema: Schema, keyword: str) -> Schema:
    return {name: value for name, value in schema.items() if name != keyword}


def _is_linear_time_pattern(pattern: str) -> bool:
    """Return whether Pydantic's own regex engine, which never backtracks, supports `pattern`."""
    try:
        SchemaValidator(core_schema.str_schema(pattern=pattern))
    except SchemaError:
        return False
    return True
