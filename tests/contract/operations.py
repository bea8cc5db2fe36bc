"""The operations of the OpenAPI document, each with a request built from its examples."""

from dataclasses import dataclass
from urllib.parse import quote

REFERENCE_FIELDS = {"dataset", "judge", "judges", "feedback_type", "input", "model", "endpoint"}
"""The request body fields that refer to a stored resource by name."""

_LOG_FILTER_PARAMETERS = {"workspace", "run_id"}


@dataclass
class Operation:
    """One method of one path. `spec` is its operation object in the OpenAPI `document`."""

    method: str
    path: str
    spec: dict
    document: dict

    def __str__(self):
        return f"{self.method} {self.path}"

    @property
    def scopes(self):
        """The scopes that each grant access. It is empty for a public operation."""
        return [requirement["key"][0] for requirement in self.spec.get("security", [])]

    @property
    def parameters(self):
        """The parameter objects, with references resolved."""
        return [self._resolve_reference(parameter) for parameter in self.spec.get("parameters", [])]

    @property
    def body_schema(self):
        """The schema of the JSON request body, or `None` if there is none."""
        content = self.spec.get("requestBody", {}).get("content", {})
        return content.get("application/json", {}).get("schema")

    def build_request(self, resource_ids):
        """Return the keyword arguments of httpx's `request`, for the resources `resource_ids`."""
        path_values, query_values = self.get_parameter_values(resource_ids)
        encoded_values = {name: quote(str(value), safe="") for name, value in path_values.items()}
        return {
            "method": self.method,
            "url": self.path.format_map(encoded_values),
            "params": query_values,
            "json": self.body_schema and self._build_example(self.body_schema, "the body"),
        }

    def get_parameter_values(self, resource_ids):
        """Return the path values and the query values of the required and log filter parameters."""
        path_values, query_values = {}, {}
        for parameter in self.parameters:
            if parameter.get("required") or parameter["name"] in _LOG_FILTER_PARAMETERS:
                values = path_values if parameter["in"] == "path" else query_values
                values[parameter["name"]] = self._get_parameter_value(parameter, resource_ids)
        return path_values, query_values

    def _get_parameter_value(self, parameter, resource_ids):
        name = parameter["name"]
        for key in (f"{self.path.split('/')[1]} {name}", name):
            if key in resource_ids:
                return resource_ids[key]
        assert parameter["in"] != "path", f"{self}: `populate_tenant` returns no value for `{name}`"
        return self._build_example(parameter["schema"], name)

    def _build_example(self, schema, name):
        match schema if "examples" in schema else self._resolve_reference(schema):
            case {"examples": [value, *_]} | {"enum": [value, *_]} | {"const": value}:
                return value
            case {"oneOf": [first_schema, *_]} | {"anyOf": [first_schema, *_]}:
                return self._build_example(first_schema, name)
            case {"properties": fields, **keywords}:
                keys_with_examples = [key for key, field in fields.items() if "examples" in field]
                keys = [*keywords.get("required", []), *keys_with_examples]
                return {key: self._build_example(fields[key], key) for key in keys}
            case {"type": "array", "items": item_schema, **keywords}:
                item_count = keywords.get("minItems", 0)
                return [self._build_example(item_schema, name) for _ in range(item_count)]
        raise AssertionError(f"{self}: the OpenAPI document has no example of {name}")

    def _resolve_reference(self, node):
        if "$ref" not in node:
            return node
        *_, section, name = node["$ref"].split("/")
        return self.document["components"][section][name]


def list_operations(document):
    """Return all operations: reads, then writes, then deletions with the deepest path first."""
    operations = [
        Operation(method.upper(), path, spec, document)
        for path, methods in document["paths"].items()
        for method, spec in methods.items()
    ]
    return sorted(operations, key=_get_sort_key)


def _get_sort_key(operation):
    if operation.method == "DELETE" or operation.path.endswith("/reset"):
        return 2, -operation.path.count("/")
    return operation.method != "GET", 0
