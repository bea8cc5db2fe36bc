"""The responses of the routes that list and return turns."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from app.db.pagination import Page
from app.log.schemas import TurnOutcome
from app.rules.schemas import RuleOutcome
from app.verdicts.schemas import RecordedVerdict

TurnStatus = Literal["running", TurnOutcome]


class TurnSummary(BaseModel):
    """A turn, with every rule's outcome."""

    workspace_id: str
    thread_id: str
    run_id: str
    agent: str | None
    status: TurnStatus = Field(description="A run that crashed stays `running`")
    started_at: datetime
    ended_at: datetime | None = Field(description="When it ended, or else when it last paused")
    start_seq: int
    end_seq: int | None
    trace_id: str | None
    labels: dict[str, str] = Field(description="From its webhook")
    rules: list[RuleOutcome] = Field(description="What each rule did with it, and why")


class TurnPage(Page[TurnSummary]):
    """One page of turns."""


class TurnFeedback(BaseModel):
    """A piece of feedback in the log, from a person or from the application's own evaluator."""

    id: str = Field(description="The id of its envelope")
    seq: int
    ts: datetime
    actor: dict[str, Any]
    feedback_type: str
    target: dict[str, Any]
    value: dict[str, Any]


class TurnDetails(TurnSummary):
    """A turn, with its messages, its feedback and its verdicts."""

    request: str = Field(description="What the agent was asked")
    reply: str = Field(description="What the agent replied")
    feedback: list[TurnFeedback] = Field(
        description="On the turn and its messages. A verdict that was written back is in `verdicts`"
    )
    verdicts: list[RecordedVerdict] = Field(description="On the turn and on its thread, in order")
