"""An envelope in the form that a connector sends, and as a row of the `envelopes` table."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

from artifactr import core
from artifactr.evals import actor_role
from pydantic import BaseModel, JsonValue
from pydantic_core import to_json

UNREADABLE_TYPE = "unreadable"
"""The stored `type` of an envelope whose event failed validation."""


class Rendered(BaseModel):
    """The data and text of an artifact version, as the application's own classes produce them."""

    text: str | None = None
    proposed_text: str | None = None
    data: dict[str, JsonValue] | None = None
    error: str | None = None
    """Why the application could not render the version."""


class SentEnvelope(core.Envelope):
    """An artifactr envelope, with the `rendered` field that a connector adds."""

    rendered: Rendered | None = None

    @property
    def occurred_at(self) -> datetime:
        """`ts` with a time zone. A naive `ts` is taken as UTC, as in artifactr's mirror."""
        return self.ts if self.ts.tzinfo else self.ts.replace(tzinfo=UTC)


class EnvelopeRow(NamedTuple):
    """A row of `envelopes`, without its workspace. `body` is serialized JSON."""

    seq: int
    ts: datetime
    id: str
    type: str
    role: str
    thread_id: str | None
    run_id: str | None
    ref: str | None
    body: bytes


def parse_stored_envelope(body: dict[str, Any], stored_type: str) -> SentEnvelope:
    """Parse a row's `body`. If `stored_type` is `UNREADABLE_TYPE`, its event is `UnknownEvent`."""
    if stored_type == UNREADABLE_TYPE:
        body = {**body, "event": {"type": UNREADABLE_TYPE}, "rendered": None}
    return SentEnvelope.model_validate(body)


def build_envelope_row(envelope: SentEnvelope, body: bytes, *, is_readable: bool) -> EnvelopeRow:
    """Build the row that stores `body`, with the indexed columns taken from `envelope`."""
    event, ref = envelope.event, None
    if type(event) is core.FeedbackGiven:
        ref = event.feedback_type
    elif type(event) is core.ProposalCreated or type(event) is core.ProposalResolved:
        ref = event.proposal_id
    return EnvelopeRow(  # Positional arguments are faster, and this runs for every envelope.
        envelope.seq,
        envelope.occurred_at,
        envelope.id,
        event.type if is_readable else UNREADABLE_TYPE,
        actor_role(envelope.actor),
        envelope.thread_id,
        envelope.run_id,
        ref,
        body,
    )


def serialize_envelope(envelope: SentEnvelope) -> EnvelopeRow:
    """Build a row with a newly serialized body, for an envelope that was modified after parsing."""
    body = envelope.model_dump(mode="json", exclude={"rendered"})
    if envelope.rendered:
        body["rendered"] = envelope.rendered.model_dump(mode="json", exclude_unset=True)
    return build_envelope_row(envelope, to_json(body, inf_nan_mode="null"), is_readable=True)
