"""Builds artifact classes from registered schemas. Only the sandbox's child may import this."""

import json
from copy import deepcopy
from types import new_class
from typing import Any, ClassVar

from artifactr.core import Artifact, WritePolicy
from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from pydantic import ConfigDict, model_validator
from referencing import Registry


class SchemaArtifact(Artifact, abstract=True):
    """An artifact that holds any data that its JSON Schema allows."""

    model_config = ConfigDict(extra="allow")

    registered_schema: ClassVar[dict[str, Any]]

    @model_validator(mode="before")
    @classmethod
    def _validate_against_schema(cls, data: Any) -> Any:
        """Validate `data`, and return it with defaults and in the schema's property order."""
        schema = cls.registered_schema
        # The empty registry prevents a `$ref` from being fetched over the network.
        validator = Draft202012Validator(schema, registry=Registry())
        if error := best_match(validator.iter_errors(data)):
            raise ValueError(f"{error.json_path}: {error.message}")
        declared_values = {
            name: data[name] if name in data else subschema["default"]
            for name, subschema in schema.get("properties", {}).items()
            if name in data or (isinstance(subschema, dict) and "default" in subschema)
        }
        return declared_values | data

    @classmethod
    def model_json_schema(cls, *_args: Any, **_options: Any) -> dict[str, Any]:
        """Return a copy of the registered schema."""
        return deepcopy(cls.registered_schema)

    def render_for_agent(self) -> str:
        """Return the `text` field or else the JSON, like the service's default rendering."""
        data = self.to_json()
        text = data.get("text")
        return text if isinstance(text, str) else json.dumps(data, indent=2, ensure_ascii=False)


def define_artifact_class(
    kind: str, schema: dict[str, Any], write_policy: WritePolicy
) -> type[Artifact]:
    """Define the class of `kind`, which artifactr registers for the whole process."""
    namespace = {"__module__": __name__, "registered_schema": schema, "write_policy": write_policy}
    return new_class(
        "Registered", (SchemaArtifact,), {"name": kind}, lambda body: body.update(namespace)
    )
