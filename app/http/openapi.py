"""Customizes FastAPI's OpenAPI document: adds authentication and errors, and removes repetition."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from http import HTTPStatus
from itertools import chain
from typing import Any

from fastapi import FastAPI

from app.http.problems import PROBLEM_MEDIA_TYPE
from app.http.schemas import ProblemDetails

type Json = dict[str, Any]

MAX_LINE_LENGTH = 120

_SCHEMA_PREFIX = "#/components/schemas/"
_ERROR_RESPONSES = {
    "401": ("Unauthorized", "The key is missing, unknown or revoked"),
    "403": ("Forbidden", "The key lacks the scope"),
    "404": ("NotFound", "Something that the request names does not exist"),
    "409": ("Conflict", "The request conflicts with what is stored; `code` says how"),
    "410": ("Gone", "What the request names was erased"),
    "413": ("TooLarge", "The request is over a limit"),
    "422": ("Invalid", "The request is not valid; `errors` names the fields"),
    "503": (
        "Unavailable",
        "The database is unreachable or overloaded; try again after `Retry-After`",
    ),
    "default": ("Failed", "Any other error, such as 502 when a model or an endpoint fails"),
}


def customize_openapi(app: FastAPI) -> None:
    """Make `app` serve the customized document, which is generated once."""
    generate_document = app.openapi
    app.openapi = cache(lambda: _customize_document(generate_document()))


def format_compact_json(value: Any, indent: str = "") -> str:
    """Format JSON with indentation, keeping on one line each value that fits."""
    line = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, dict | list) or len(indent + line) <= MAX_LINE_LENGTH:
        return line
    inner_indent = indent + "  "
    if isinstance(value, dict):
        parts = [
            f"{json.dumps(key)}: {format_compact_json(item, inner_indent)}"
            for key, item in value.items()
        ]
    else:
        parts = [format_compact_json(item, inner_indent) for item in value]
    return f"{line[0]}\n{inner_indent}" + f",\n{inner_indent}".join(parts) + f"\n{indent}{line[-1]}"


def _customize_document(document: Json) -> Json:
    """Add the security scheme and error responses to an OpenAPI `document`, and simplify it."""
    components = document["components"]
    components["securitySchemes"] = {
        "key": {"type": "http", "scheme": "bearer", "description": "`evalr-server keys create`"}
    }
    problem = ProblemDetails.model_json_schema(ref_template=_SCHEMA_PREFIX + "{model}")
    schemas = {**problem.pop("$defs"), "ProblemDetails": problem, **components["schemas"]}
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    components["schemas"] = {name: _simplify_schema(schemas[name]) for name in sorted(schemas)}
    content = {PROBLEM_MEDIA_TYPE: {"schema": {"$ref": _SCHEMA_PREFIX + "ProblemDetails"}}}
    components["responses"] = {
        name: {"description": description, "content": content}
        for name, description in _ERROR_RESPONSES.values()
    }
    for operation in _iterate_operations(document.get("webhooks", {})):
        _simplify_operation(operation)
    operations = list(_iterate_operations(document["paths"]))
    for operation in operations:
        _simplify_operation(operation)
        operation["responses"] |= {
            status: {"$ref": f"#/components/responses/{_ERROR_RESPONSES[status][0]}"}
            for status in _list_error_statuses(operation)
        }
    components["parameters"] = _extract_shared_parameters(operations)
    _require_response_fields(document, operations)
    return document


def _iterate_operations(paths: Json) -> Iterator[Json]:
    """Yield the operation of each HTTP method of each of the OpenAPI `paths`."""
    return (operation for methods in paths.values() for operation in methods.values())


def _list_error_statuses(operation: Json) -> list[str]:
    """Return the error statuses to document for `operation`, given its security and its inputs."""
    if "security" not in operation:
        return ["503", "default"]
    parameter_names = {parameter["name"] for parameter in operation.get("parameters", [])} - {
        "limit",
        "cursor",
    }
    if "requestBody" in operation:
        return list(_ERROR_RESPONSES)
    impossible = {"413"} if parameter_names else {"404", "409", "410", "413"}
    return [status for status in _ERROR_RESPONSES if status not in impossible]


def _simplify_operation(operation: Json) -> None:
    """Remove FastAPI's default 422 response, titles and null types from `operation`, in place."""
    operation["summary"] = operation["summary"].capitalize()
    responses = operation["responses"]
    if "HTTPValidationError" in str(responses.get("422")):
        del responses["422"]
    for status, response in responses.items():
        if response["description"] == "Successful Response":
            response["description"] = HTTPStatus(int(status)).phrase
    for message in (operation.get("requestBody", {}), *responses.values()):
        for media_type, content in message.get("content", {}).items():
            content["schema"] = _simplify_schema(_remove_null_type(content["schema"]))
            if media_type.startswith("text/"):
                # Python's generator writes code that fails for text with the format `binary`.
                content["schema"].pop("format", None)
    for parameter in operation.get("parameters", []):
        parameter["schema"] = _simplify_schema(_remove_null_type(parameter["schema"]))
        parameter["schema"].pop("description", None)
        if not parameter["required"]:
            del parameter["required"]


def _remove_null_type(schema: Json) -> Json:
    """Remove the `null` alternative: clients omit a parameter or a body instead."""
    match schema:
        case {"anyOf": [member, {"type": "null"}], **rest}:
            return member | rest
        case _:
            return schema


def _simplify_schema(schema: Json) -> Json:
    """Remove titles, which only repeat names, and mark free-form objects as open."""
    simplified = {key: value for key, value in schema.items() if key != "title"}
    for key, value in simplified.items():
        if key == "properties":
            simplified[key] = {name: _simplify_schema(field) for name, field in value.items()}
        elif key in ("anyOf", "oneOf", "prefixItems"):
            simplified[key] = [_simplify_schema(member) for member in value]
        elif key in ("items", "additionalProperties") and isinstance(value, dict):
            simplified[key] = _simplify_schema(value)
    if simplified.get("type") == "object" and "properties" not in simplified:
        # TypeScript's generator reads a bare object as an empty one.
        simplified.setdefault("additionalProperties", True)
    return simplified


def _require_response_fields(document: Json, operations: list[Json]) -> None:
    """Mark every field of a response-only schema required, even if it has a default."""
    schemas = document["components"]["schemas"]
    request_parts = [
        document.get("webhooks"),
        *(operation.get("requestBody") for operation in operations),
    ]
    request_schemas = {"ProblemDetails"}
    for part in request_parts:
        names = set(re.findall(_SCHEMA_PREFIX + r"([\w-]+)", json.dumps(part))) - request_schemas
        request_schemas |= names
        request_parts += (schemas[name] for name in names)
    for name, schema in schemas.items():
        if name not in request_schemas and "properties" in schema:
            schema["required"] = list(schema["properties"])
            for field in schema["properties"].values():
                field.pop("default", None)


def _extract_shared_parameters(operations: list[Json]) -> Json:
    """Replace each frequently repeated parameter with a reference, and return the definitions."""
    parameter_lists = [operation.get("parameters", []) for operation in operations]
    uses = Counter(json.dumps(parameter) for parameter in chain.from_iterable(parameter_lists))
    shared: Json = {}
    for text, count in uses.most_common():
        if count > 2:
            parameter = json.loads(text)
            shared.setdefault(parameter["name"], parameter)
    for parameters in parameter_lists:
        parameters[:] = [
            {"$ref": f"#/components/parameters/{parameter['name']}"}
            if shared.get(parameter["name"]) == parameter
            else parameter
            for parameter in parameters
        ]
    return dict(sorted(shared.items()))
