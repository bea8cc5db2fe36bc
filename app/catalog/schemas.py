"""The request and response models of feedback types and artifact types."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from app.db.pagination import Page
from app.http.schemas import RequestBody

TargetKind = Literal["turn", "message", "artifact", "thread"]
WritePolicy = Literal["direct", "propose"]

_EXAMPLE_FEEDBACK_SCHEMA = {
    "type": "object",
    "properties": {"rating": {"type": "integer", "minimum": 1, "maximum": 5}},
    "required": ["rating"],
}
_EXAMPLE_ARTIFACT_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}

# A field named `schema` would shadow a method of BaseModel.
JsonSchema = Annotated[
    dict[str, Any],
    Field(alias="schema", description="The output of Pydantic's `model_json_schema()`"),
]


class FeedbackTypeRequest(RequestBody):
    """The definition of a feedback type."""

    targets: list[TargetKind] = Field(
        min_length=1, description="The kinds of target that it applies to"
    )
    json_schema: JsonSchema = Field(examples=[_EXAMPLE_FEEDBACK_SCHEMA])


class FeedbackTypeDetails(BaseModel):
    """A registered feedback type."""

    name: str
    targets: list[TargetKind]
    json_schema: JsonSchema
    scores: list[str] = Field(description="The names of its scores, each `{type}.{field}`")
    not_judgeable: str | None = Field(
        description="Why no judge can produce it; `null` if a judge can"
    )


class FeedbackTypePage(Page[FeedbackTypeDetails]):
    """A page of feedback types."""


class ArtifactTypeRequest(RequestBody):
    """The definition of an artifact type."""

    json_schema: JsonSchema = Field(examples=[_EXAMPLE_ARTIFACT_SCHEMA])
    write_policy: WritePolicy = Field("direct", description="How agents' changes are applied")


class ArtifactType(BaseModel):
    """A registered artifact type."""

    kind: str
    json_schema: JsonSchema
    write_policy: WritePolicy


class ArtifactTypePage(Page[ArtifactType]):
    """A page of artifact types."""
