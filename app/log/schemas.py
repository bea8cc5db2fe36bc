"""The request and response models of the log's routes."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, SkipValidation, StringConstraints

from app.base.identifiers import MAX_BIGINT, ForeignId
from app.db.pagination import Page
from app.http.schemas import RequestBody

TurnOutcome = Literal["completed", "paused", "failed", "stopped"]
SequenceNumber = Annotated[int, Field(ge=0, le=MAX_BIGINT)]
LabelText = Annotated[str, StringConstraints(max_length=200)]

AFTER_SEQ_DESCRIPTION = (
    "Declares that the batch has every envelope after this `seq` that the sender can see"
)


class TurnEnded(RequestBody):
    """The webhook that reports the end or the pause of a turn."""

    workspace_id: ForeignId = Field(examples=["acme"])
    thread_id: ForeignId = Field(examples=["thr_1"])
    run_id: ForeignId = Field(examples=["run_1"])
    outcome: TurnOutcome
    traceparent: LabelText | None = Field(None, description="The W3C trace context of the turn")
    labels: dict[LabelText, LabelText] | None = Field(
        None, max_length=50, description="Dimensions for the measures, such as a release"
    )
    after_seq: SequenceNumber | None = Field(None, description=AFTER_SEQ_DESCRIPTION)
    envelopes: list[SkipValidation[dict[str, Any]]] | None = Field(
        None, description="artifactr's envelopes, as its `GET /workspaces/{id}/events` returns them"
    )


class Receipt(BaseModel):
    """The result of a delivery, whose envelopes are committed."""

    head_seq: int = Field(description="The last `seq` of the stored log")
    accepted: int
    duplicates: int
    warnings: list[str] = Field(
        description="Events that were stored but not interpreted, or dropped as erased"
    )


class TurnReceipt(Receipt):
    """The result of a webhook, whose envelopes are committed."""

    turn: Literal["recorded", "waiting_for_log"] = Field(
        description="`waiting_for_log` if the turn's last envelope is not stored yet"
    )


class SeenHead(RequestBody):
    """The end of a workspace's log in the application."""

    id: ForeignId = Field(examples=["trips"])
    head_seq: SequenceNumber = Field(
        description="The last `seq` that the connector can see", examples=[42]
    )


class CheckIn(RequestBody):
    """A connector's periodic report of where each workspace's log ends."""

    workspaces: list[SeenHead] = Field(max_length=10_000)
    write_back: bool = Field(
        False, description="Whether the connector writes verdicts back as feedback"
    )


class StoredHead(BaseModel):
    """The end of a workspace's stored log."""

    id: str
    head_seq: int


class StoredHeads(BaseModel):
    """The end of the stored log of each workspace in a check-in."""

    workspaces: list[StoredHead]


class WorkspaceDetails(StoredHead):
    """A workspace, and how current its stored log is."""

    newest_at: datetime | None = Field(description="The latest `ts` of any envelope")
    complete_at: datetime | None = Field(
        description="When the stored log was last known to be complete"
    )


class WorkspacePage(Page[WorkspaceDetails]):
    """A page of workspaces."""


class ArtifactVersion(BaseModel):
    """One version of an artifact."""

    artifact_id: str
    version: int
    kind: str
    at: datetime
    thread_id: str | None
    actor: dict[str, Any] = Field(description="Who committed it: for a proposal, the reviewer")
    author: dict[str, Any] = Field(description="Who wrote it: for a proposal, the proposer")
    archived: bool
    data: dict[str, Any] | None = Field(description="`null` if it could not be computed")
    text: str | None = Field(description="As the agent sees it; `null` if that is unknown")
    proposed_text: str | None = Field(description="What was proposed, if the reviewer changed it")


class EnvelopePage(Page[dict[str, Any]]):
    """A page of envelopes, as they were sent."""
