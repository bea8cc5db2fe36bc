"""A feedback type: its model, its scores, and whether a judge can produce it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from artifactr.evals import TaskCompletion
from evalr.core import (
    ScoreConfig,
    UnsupportedField,
    canonical_fields,
    score_configs,
    verdict_fields,
)
from pydantic import BaseModel
from pydantic_core import to_json

from app.base.errors import InvalidRequest
from app.catalog.schema_models import Schema, rebuild_model
from app.catalog.schemas import FeedbackTypeDetails, TargetKind

# Each schema becomes a class, which is slow to create and is never freed.
MAX_SCHEMA_FIELDS = 200
MAX_SCHEMA_BYTES = 200_000


@dataclass(frozen=True)
class FeedbackType:
    """A feedback type. Its fields are JSON, so a judge or a dataset can store an immutable copy."""

    name: str
    targets: Sequence[TargetKind]
    schema: Schema

    @cached_property
    def model(self) -> type[BaseModel]:
        """The Pydantic model that `schema` describes."""
        return rebuild_model(self.schema, self.name)

    @property
    def score_configs(self) -> tuple[ScoreConfig, ...]:
        """The configuration of each field that produces a score."""
        return score_configs(self.model, type_name=self.name)

    @property
    def not_judgeable_reason(self) -> str | None:
        """The reason why no judge can produce this type, or `None` if a judge can."""
        try:
            verdict_fields(self.model)
        except UnsupportedField:
            scored_fields = {config.field for config in self.score_configs}
            field = next(name for name in self.model.model_fields if name not in scored_fields)
            return (
                f"The field `{field}` of `{self.name}` cannot be judged: a verdict's fields are "
                "booleans, choices, numbers or plain strings."
            )
        return None

    def require_judgeable(self) -> None:
        """Raise `InvalidRequest` if no judge can produce this type."""
        if reason := self.not_judgeable_reason:
            raise InvalidRequest(reason, code="not_judgeable")

    def is_equivalent_to(self, other: FeedbackType) -> bool:
        """Return whether this type is judgeable, and has the targets and fields of `other`."""
        return (
            self.not_judgeable_reason is None
            and list(self.targets) == list(other.targets)
            and canonical_fields(self.model) == canonical_fields(other.model)
        )

    def build_details(self) -> FeedbackTypeDetails:
        """Build the API's representation of this type."""
        return FeedbackTypeDetails.model_validate(
            {
                "name": self.name,
                "targets": self.targets,
                "schema": self.schema,
                "scores": [config.name for config in self.score_configs],
                "not_judgeable": self.not_judgeable_reason,
            }
        )

    def validate_schema(self) -> None:
        """Raise `InvalidRequest` unless `schema` describes a model, within the size limits."""
        properties = self.schema.get("properties")
        if not isinstance(properties, dict):
            message = "must be an object, with one entry for each field"
            raise InvalidRequest.for_field("schema.properties", message)
        if len(properties) > MAX_SCHEMA_FIELDS or len(to_json(self.schema)) > MAX_SCHEMA_BYTES:
            message = f"has over {MAX_SCHEMA_FIELDS} fields or {MAX_SCHEMA_BYTES:,} bytes"
            raise InvalidRequest.for_field("schema", message)
        try:
            self.model.model_json_schema()
            self.build_details()
        except Exception as error:  # Pydantic raises many types of error for an invalid model.
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            message = f"does not describe a model ({cause})"
            raise InvalidRequest.for_field("schema", message) from None
        if dropped_names := properties.keys() - self.model.model_fields.keys():
            field = f"schema.properties.{min(dropped_names)}"
            raise InvalidRequest.for_field(field, "cannot be the name of a field")


TASK_COMPLETION = FeedbackType("task_completion", ["thread"], TaskCompletion.model_json_schema())
"""The built-in type, which every tenant has."""
