"""A target's context: the state of its thread, run and artifacts as of the target's end."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

from artifactr import core
from artifactr.evals import actor_role
from evalr.measures import Turn
from pydantic import BaseModel

type Target = core.TurnTarget | core.MessageTarget | core.ArtifactTarget | core.ThreadTarget
"""What a verdict or a piece of feedback is about."""

ARTIFACT_CHANGE_EVENTS = (core.ArtifactCreated, core.ArtifactChanged, core.ArtifactArchived)

_FIELD_VARIABLES = (
    "target",
    "seq",
    "thread",
    "transcript",
    "events",
    "artifacts",
    "artifacts_before",
    "revision",
    "previous",
    "change",
    "trace_id",
)
_PROPERTY_VARIABLES = ("request", "reply", "status")
CONTEXT_VARIABLES = _FIELD_VARIABLES + _PROPERTY_VARIABLES
"""The attributes of a context that CEL expressions can read."""


class ArtifactSnapshot(BaseModel, frozen=True):
    """One version of an artifact. `text` and `data` are `None` if the log does not give them."""

    id: str
    kind: str
    version: int
    text: str | None = None
    """The text that the agent sees."""
    data: dict[str, Any] | None = None
    archived: bool
    actor: dict[str, Any]
    """Who committed the version: for a proposal, the reviewer."""
    author: dict[str, Any]
    """Who wrote the version: for a proposal, the proposer."""
    proposal_id: str | None = None
    trace_id: str | None = None


class Context(BaseModel):
    """The fields of artifactr's `TargetContext`, and the state that the target started from.

    It has no feedback and nothing after `seq`, so it is the same whenever it is read. Its field
    names, and those of `ArtifactSnapshot`, are hashed into dataset versions and must not change.
    """

    target: core.FeedbackTarget
    seq: int
    thread: core.Thread | None = None
    transcript: list[core.Envelope] = []
    events: list[core.Envelope] = []
    artifacts: list[ArtifactSnapshot] = []
    """The artifacts that the thread followed at `seq`."""
    revision: ArtifactSnapshot | None = None
    trace_id: str | None = None

    request_seqs: list[int] = []
    """The `seq` of each message in `transcript` that requested the target."""
    start_seq: int
    """The `seq` at which work on the request began."""
    mode_before: core.ThreadMode = "edit"
    artifacts_before: list[ArtifactSnapshot] = []
    """The artifacts that the thread followed or the run used, as they were before `start_seq`."""
    also_written: list[ArtifactSnapshot] = []
    """The artifacts that the run wrote and the thread does not follow."""
    previous: ArtifactSnapshot | None = None
    change: core.Envelope | None = None
    """The envelope that created `revision`."""

    @property
    def request(self) -> str:
        """The text of the messages that requested the target."""
        messages = (message for message in self.transcript if message.seq in self.request_seqs)
        return "\n\n".join(turn.text for turn in convert_to_turns(messages))

    @property
    def earlier_messages(self) -> list[Turn]:
        """The conversation before the request."""
        return convert_to_turns(
            message
            for message in self.transcript
            if message.seq < self.start_seq and message.seq not in self.request_seqs
        )

    @property
    def later_messages(self) -> list[Turn]:
        """The messages of any author from `start_seq` on."""
        return convert_to_turns(
            message for message in self.transcript if message.seq >= self.start_seq
        )

    @property
    def reply(self) -> str:
        """The text of the agent's messages from `start_seq` on."""
        return "\n\n".join(turn.text for turn in self.later_messages if turn.role == "agent")

    @property
    def status(self) -> str | None:
        """The run's status at `seq`: running, paused, completed, failed, stopped or `None`."""
        for envelope in reversed(self.events):
            event = envelope.event
            if type(event) is core.RunEnded:
                return event.status
            if type(event) is core.RunPaused:
                return "paused"
            if type(event) is core.RunStarted:
                return "running"
        return None


def filter_events[E](envelopes: Iterable[core.Envelope], *event_classes: type[E]) -> Iterator[E]:
    """Yield the events of `envelopes` whose class is exactly one of `event_classes`."""
    # `isinstance` is several times slower on Pydantic models.
    events = (envelope.event for envelope in envelopes if type(envelope.event) in event_classes)
    return cast("Iterator[E]", events)


def convert_to_turns(envelopes: Iterable[core.Envelope]) -> list[Turn]:
    """Convert each `message_posted` envelope to an evalr `Turn`: a role and a text."""
    return [
        Turn(role=actor_role(envelope.actor), text=envelope.event.content)
        for envelope in envelopes
        if type(envelope.event) is core.MessagePosted
    ]


def build_context_variables(
    context: Context, names: Iterable[str] = CONTEXT_VARIABLES
) -> dict[str, Any]:
    """Return the JSON values of the CEL variables in `names`. Unknown names are ignored."""
    requested = set(names)
    values = context.model_dump(mode="json", include=requested.intersection(_FIELD_VARIABLES))
    return values | {
        name: getattr(context, name) for name in _PROPERTY_VARIABLES if name in requested
    }
