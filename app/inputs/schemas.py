"""The request and response models of inputs and contexts."""

from contextlib import suppress
from typing import Annotated, Any, Self

from artifactr import core
from pydantic import BaseModel, Field, ValidationError, model_validator

from app.base.identifiers import MAX_BIGINT
from app.db.pagination import Page
from app.http.schemas import RequestBody
from app.inputs.context import Target
from app.inputs.definitions import Input

MAX_INPUT_FIELDS = 200
_EXAMPLE_EXPRESSION = 'transcript.map(e, e.actor.kind + ": " + e.event.content)'


class InputRequest(RequestBody):
    """The definition of a custom input."""

    fields: dict[str, str] = Field(
        min_length=1,
        max_length=MAX_INPUT_FIELDS,
        description="Each field's CEL, over the context's variables. Judges read them in order",
        examples=[{"messages": _EXAMPLE_EXPRESSION, "documents": "artifacts.map(a, a.text)"}],
    )
    descriptions: dict[str, str] = Field(
        {}, description="Each field's description in a judge's prompt"
    )


class InputDetails(BaseModel):
    """An input: the fields that a judge reads."""

    name: str | None = Field(description="`null` for the columns of an imported file")
    built_in: bool
    fields: dict[str, str | None] = Field(description="Each field, with its CEL if it has any")
    descriptions: dict[str, str]

    @classmethod
    def from_input(cls, judge_input: Input) -> Self:
        """Build the API's representation of `judge_input`."""
        fields = judge_input.model.model_fields
        return cls(
            name=judge_input.name,
            built_in=judge_input.fields is None,
            fields=dict(judge_input.fields or dict.fromkeys(fields)),
            descriptions={
                name: field.description for name, field in fields.items() if field.description
            },
        )


class InputPage(Page[InputDetails]):
    """A page of inputs."""


class ContextQuery(BaseModel):
    """The query parameters that identify one target."""

    run_id: str | None = Field(None, description="Alone, identifies a turn")
    thread_id: str | None = Field(None, description="Alone, identifies a thread")
    message_id: str | None = Field(None, description="With `thread_id`, identifies a message")
    artifact_id: str | None = Field(
        None, description="With `version`, identifies an artifact version"
    )
    version: Annotated[int, Field(ge=1, le=MAX_BIGINT)] | None = None
    seq: Annotated[int, Field(ge=1, le=MAX_BIGINT)] | None = Field(
        None, description="Ignore the log after this `seq`"
    )
    input: str | None = Field(None, description="An input to build from the context")

    @model_validator(mode="after")
    def _validate_target(self) -> Self:
        """Raise `ValueError` unless the ids identify one target."""
        self.build_target()
        return self

    def build_target(self) -> Target:
        """Build the target that the ids identify, or raise `ValueError`."""
        ids = self.model_dump(exclude={"seq", "input"}, exclude_none=True)
        for target_class in (
            core.TurnTarget,
            core.ThreadTarget,
            core.MessageTarget,
            core.ArtifactTarget,
        ):
            with suppress(ValidationError):
                return target_class.model_validate(ids)
        raise ValueError(
            "name one target: `run_id`, or `thread_id`, or `thread_id` and `message_id`, "
            "or `artifact_id` and `version`"
        )


class TargetContext(BaseModel):
    """A target's context. Each field but `input` is a CEL variable in inputs and filters."""

    target: dict[str, Any]
    seq: int = Field(description="The target's last `seq`, as of which the context is read")
    thread: dict[str, Any] | None = Field(
        description="The thread's `id`, `title`, `mode` and `focus`"
    )
    transcript: list[dict[str, Any]] = Field(description="The messages' envelopes, without notices")
    events: list[dict[str, Any]] = Field(description="The run's envelopes, without feedback")
    artifacts: list[dict[str, Any]] = Field(description="The artifacts that the thread followed")
    artifacts_before: list[dict[str, Any]] = Field(
        description="The artifacts as they were before the turn"
    )
    revision: dict[str, Any] | None = Field(description="The version, for an artifact target")
    previous: dict[str, Any] | None = Field(description="The version before `revision`")
    change: dict[str, Any] | None = Field(description="The envelope that created `revision`")
    trace_id: str | None
    request: str = Field(description="The text of the messages that requested the target")
    reply: str = Field(description="The text of the agent's reply")
    status: str | None = Field(description="The run's status as of `seq`")
    input: dict[str, Any] | None = Field(description="What a judge reads, if `input` was set")
