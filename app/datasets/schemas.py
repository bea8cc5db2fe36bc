"""The request and response bodies of the dataset routes."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from app.base.identifiers import ForeignId, Name
from app.base.times import Timestamp
from app.catalog.schemas import TargetKind
from app.datasets.records import Split
from app.db.pagination import Page
from app.http.schemas import RequestBody
from app.inputs.schemas import InputDetails

FileFormat = Literal["jsonl", "csv"]


class DatasetRequest(RequestBody):
    """The recipe of a build: which feedback or turns become examples, and with which input."""

    name: Name = Field(examples=["helpfulness"])
    feedback_type: ForeignId | None = Field(
        None,
        description="One example per feedback of this type. If omitted, one per ended turn",
        examples=["helpfulness"],
    )
    input: str = Field(description="A built-in input or one of your own", examples=["turn"])
    workspaces: list[ForeignId] | None = Field(None, min_length=1, description="By default, all")
    targets: list[TargetKind] | None = Field(None, min_length=1, description="By default, all")
    since: Timestamp | None = Field(
        None, description="The earliest time of a feedback or a turn's end"
    )
    until: Timestamp | None = Field(None, description="The exclusive end of that period")
    filter: str | None = Field(
        None,
        description="CEL over the context's variables, `feedback`, `given_by` and `workspace_id`",
        examples=["size(transcript) > 1"],
    )
    include_evaluators: bool = Field(False, description="Include evaluators' feedback")
    keep_superseded: bool = Field(
        False, description="Keep a rating even if its author rated the same target again"
    )
    only_unrated: bool = Field(
        False, description="Without a feedback type: omit the turns that someone rated"
    )

    @model_validator(mode="after")
    def _validate_selection(self) -> Self:
        if self.since and self.until and self.since >= self.until:
            raise ValueError("`since` must be before `until`")
        if self.feedback_type and self.only_unrated:
            raise ValueError("`only_unrated` is for a dataset without a `feedback_type`")
        if not self.feedback_type and set(self.targets or []) - {"turn"}:
            raise ValueError("without a `feedback_type`, the only target is `turn`")
        return self


class ImportOptions(BaseModel):
    """The query parameters of an import."""

    feedback_type: str | None = Field(
        None, description="The type of the verdicts. Empty for a file that has none"
    )
    format: FileFormat | None = Field(None, description="By default `jsonl` if it starts like JSON")
    input: str | None = Field(None, description="The input that the examples were built with")
    encoding: str | None = Field(
        None, description="The file's encoding, if not UTF-8, UTF-16 or Windows-1252"
    )
    delimiter: str | None = Field(
        None,
        pattern=r'^[^"\r\n]$',
        description="The CSV delimiter, if it cannot be detected from the header",
    )
    decimal: Literal["point", "comma"] | None = Field(
        None, description="The decimal mark, for ambiguous numbers such as 1,234"
    )


class LangfuseSyncRequest(RequestBody):
    """Which examples to copy to Langfuse, and under which name."""

    version: str | None = Field(None, description="By default the latest")
    split: Split | None = Field(None, description="By default every example")
    name: str | None = Field(
        None,
        min_length=1,
        max_length=200,
        description="Its name in Langfuse: by default its own, with `-{split}` for a split",
        examples=["helpfulness"],
    )


class SplitCounts(BaseModel):
    """The number of examples in each split."""

    train: int = Field(description="For training")
    # A field named `validate` would shadow a method of BaseModel.
    validation: int = Field(alias="validate", description="For choosing among candidates")
    test: int = Field(description="For measuring the chosen candidate")


class DatasetDetails(BaseModel):
    """One version of a dataset."""

    name: str
    version: str = Field(description="evalr's hash of the examples")
    feedback_type: str | None
    input: InputDetails = Field(description="The input as it was when the version was created")
    examples: int
    splits: SplitCounts
    recipe: dict[str, Any] | None = Field(
        description="POST it to /datasets to build again. `null` for an import"
    )
    created_at: datetime


class DatasetPage(Page[DatasetDetails]):
    """One page of dataset versions."""


class ExampleDetails(BaseModel):
    """One example: its evalr record and its split."""

    id: str
    split: Split
    input: dict[str, Any]
    verdict: dict[str, Any] | None
    reference: Any
    trace_id: str | None
    metadata: dict[str, Any]


class ExamplePage(Page[ExampleDetails]):
    """One page of examples."""
