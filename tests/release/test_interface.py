"""The OpenAPI document, the command line and the settings keep what the release had."""

import copy

import pytest

from tests.release.interface import describe_interface
from tests.release.recording import assert_no_differences, find_differences

TYPE_KEYWORDS = ["type", "format", "const", "default"]
LOWER_BOUNDS = ["minimum", "exclusiveMinimum", "minLength", "minItems"]
UPPER_BOUNDS = ["maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"]


class OpenApiComparison:
    """Finds the changes between two OpenAPI documents that break a client of the released one.

    Each method yields one line for each such change. `is_request` says that the client writes the
    value, and otherwise it reads it.
    """

    def __init__(self, released, current):
        self.released, self.current = released, current
        self._compared_references = set()

    def compare_documents(self):
        for name in self.released["components"]["schemas"]:
            if name not in self.current["components"]["schemas"]:
                yield f"schema {name}: missing"
        for section in ("paths", "webhooks"):
            for route, operations in self.released[section].items():
                for method, released in operations.items():
                    path = f"{method.upper()} {route}"
                    current = self.current[section].get(route, {}).get(method)
                    if current is None:
                        yield f"{path}: missing"
                    else:
                        is_webhook = section == "webhooks"
                        yield from self._compare_operations(released, current, path, is_webhook)

    def _compare_operations(self, released, current, path, is_webhook):
        names = {key: released[key] for key in ("operationId", "tags") if key in released}
        yield from find_differences(names, current, path)
        for requirement in released.get("security", []):
            if requirement not in current.get("security", []):
                yield f"{path}: no longer accepts {requirement}"
        # The service sends a webhook's request, so the client reads it and writes the response.
        yield from self._compare_schemas(
            build_request_schema(self.released, released),
            build_request_schema(self.current, current),
            path,
            is_request=not is_webhook,
        )
        yield from self._compare_schemas(
            build_response_schema(self.released, released),
            build_response_schema(self.current, current),
            path,
            is_request=is_webhook,
        )

    def _compare_schemas(self, released, current, path, is_request):
        if released.get("$ref") != current.get("$ref"):
            yield f"{path}: refers to {current.get('$ref')}, not {released.get('$ref')}"
            return
        if reference := released.get("$ref"):
            if (reference, is_request) in self._compared_references:
                return
            self._compared_references.add((reference, is_request))
            path = reference.rpartition("/")[2]
            released = resolve_reference(self.released, released)
            current = resolve_reference(self.current, current)
        yield from compare_keywords(released, current, path, is_request)
        current_children = list_child_schemas(current)
        for name, child in list_child_schemas(released).items():
            if name in current_children:
                child_path = f"{path} > {name}"
                yield from self._compare_schemas(
                    child, current_children[name], child_path, is_request
                )
            else:
                yield f"{path} > {name}: missing"


def resolve_reference(document, value):
    """Return the component that `value` refers to, or `value` if it is not a reference."""
    if "$ref" not in value:
        return value
    section, name = value["$ref"].split("/")[2:]
    return document["components"][section][name]


def build_request_schema(document, operation):
    """Return an object schema with a property for each parameter and body of `operation`."""
    properties, required = {}, []
    for reference in operation.get("parameters", []):
        parameter = resolve_reference(document, reference)
        name = f"{parameter['in']} parameter {parameter['name']}"
        properties[name] = parameter["schema"]
        if parameter.get("required"):
            required.append(name)
    body = operation.get("requestBody", {})
    for media_type, content in body.get("content", {}).items():
        properties[f"body {media_type}"] = content.get("schema", {})
    if body.get("required"):
        required.append("body")
    return {"properties": properties, "required": required}


def build_response_schema(document, operation):
    """Return an object schema with a property for each status and media type of `operation`."""
    properties = {}
    for status, reference in operation["responses"].items():
        contents = resolve_reference(document, reference).get("content", {"empty": {}})
        for media_type, content in contents.items():
            properties[f"response {status} {media_type}"] = content.get("schema", {})
    return {"properties": properties}


def list_child_schemas(schema):
    """Return the schemas nested directly in `schema`, by a name that ignores their order."""
    children = dict(schema.get("properties", {}))
    for keyword in ("items", "additionalProperties"):
        if isinstance(schema.get(keyword), dict):
            children[f"({keyword})"] = schema[keyword]
    for index, item in enumerate(schema.get("prefixItems", [])):
        children[f"(item {index})"] = item
    return children | list_variants(schema)


def list_variants(schema):
    """Return the members of a union, by their schema name or type."""
    variants = {}
    for variant in schema.get("anyOf", schema.get("oneOf", [])):
        name = f"({variant.get('$ref', variant.get('type'))})"
        while name in variants:
            name += "'"
        variants[name] = variant
    return variants


def compare_keywords(released, current, path, is_request):
    """Yield the breaking changes in one schema, without those in the schemas nested in it."""
    for keyword in TYPE_KEYWORDS:
        if released.get(keyword) != current.get(keyword):
            yield f"{path}: {keyword} is {current.get(keyword)!r}, not {released.get(keyword)!r}"
    released_values, current_values = set(released.get("enum", [])), set(current.get("enum", []))
    released_required = set(released.get("required", []))
    current_required = set(current.get("required", []))
    changes = {"lost the enum values": released_values - current_values}
    if is_request:
        changes["newly requires"] = current_required - released_required
        changes["is newly limited to"] = set() if released_values else current_values
        changes["has a stricter"] = list_stricter_bounds(released, current)
    else:
        changes["no longer always has"] = released_required - current_required
        changes["gained the enum values"] = released_values and current_values - released_values
        changes["gained the variants"] = list_variants(current).keys() - list_variants(released)
    for change, names in changes.items():
        if names:
            yield f"{path}: {change} {sorted(names, key=str)}"


def list_stricter_bounds(released, current):
    """Return the keywords by which `current` rejects a size or number that `released` accepts."""
    return [
        keyword
        for keywords, sign in ((LOWER_BOUNDS, 1), (UPPER_BOUNDS, -1))
        for keyword in keywords
        if keyword in current
        and (keyword not in released or sign * current[keyword] > sign * released[keyword])
    ]


def test_openapi_document_is_compatible_with_the_released_one(deployment, recording):
    current = deployment.clients["default"].get_json("/openapi.json")
    assert_no_differences(OpenApiComparison(recording["openapi"], current).compare_documents())


@pytest.mark.parametrize(
    ("path", "value", "expected_message"),
    [
        ("paths /keys", {}, "POST /keys: missing"),
        ("paths /keys get operationId", "renamed", "GET /keys > operationId"),
        ("paths /keys get tags", ["renamed"], "GET /keys > tags"),
        ("paths /keys get parameters", [], "query parameter cursor: missing"),
        ("components parameters limit schema maximum", 10, "has a stricter ['maximum']"),
        ("components schemas Job properties", {}, "Job > status: missing"),
        ("components schemas Job properties id type", "integer", "Job > id: type is 'integer'"),
        ("components schemas Job required", [], "Job: no longer always has"),
        ("components schemas ReviewRequest required", ["on"], "newly requires ['on']"),
        ("components schemas TurnEnded properties outcome enum", ["paused"], "lost the enum"),
        ("components schemas GateFailure properties code enum", ["new"], "gained the enum"),
    ],
)
def test_openapi_comparison_reports_a_breaking_change(recording, path, value, expected_message):
    changed = copy.deepcopy(recording["openapi"])
    *parent_keys, key = path.split()
    parent = changed
    for parent_key in parent_keys:
        parent = parent[parent_key]
    parent[key] = value
    differences = OpenApiComparison(recording["openapi"], changed).compare_documents()
    assert expected_message in "\n".join(differences)


def test_released_commands_and_options_exist(recording):
    released, current = recording["commands"], describe_interface()["commands"]
    assert_no_differences(find_differences(released, current))
    new_required_parameters = [
        f"{command} {name}"
        for command, parameters in released.items()
        for name, parameter in current[command].items()
        if parameter["required"] and name not in parameters
    ]
    assert new_required_parameters == []


def test_released_settings_exist(recording):
    assert "EVALR_DATABASE_URL" in recording["settings"]
    assert set(recording["settings"]) - set(describe_interface()["settings"]) == set()
