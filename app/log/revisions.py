"""Computes an artifact version's data and text from its envelope and the previous version."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from artifactr import core
from pydantic_core import to_json

from app.log.envelopes import Rendered, SentEnvelope

MAX_DATA_BYTES = 16 * 1024 * 1024
MAX_COPY_GROWTH_FACTOR = 20
"""The result of a patch with `copy` operations is at most this many times its inputs' size."""

_TRACEPARENT_PATTERN = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")

type JsonObject = dict[str, Any]
type ArtifactChange = core.ArtifactCreated | core.ArtifactChanged | core.ArtifactArchived
type Rendering = Literal["custom", "plain", "assumed"]
"""The source of a version's text. `custom` and `plain`: the application's text differs from the
default text, or equals it. `assumed`: the application sent none, so the default text is used."""


@dataclass(slots=True)
class Revision:
    """A row of `revisions`, without its workspace."""

    artifact_id: str
    version: int
    seq: int
    at: datetime
    kind: str
    thread_id: str | None
    run_id: str | None
    trace_id: str | None
    actor: JsonObject
    author: JsonObject
    proposal_id: str | None
    amended: bool
    archived: bool
    data: JsonObject | None
    text: str | None
    proposed_text: str | None
    rendering: Rendering


def build_revision(
    envelope: SentEnvelope,
    event: ArtifactChange,
    previous: Revision | None,
    proposal: core.Envelope | None,
) -> Revision:
    """Build the revision that `event` creates. Data or text that cannot be computed is `None`.

    `previous` is the artifact's latest known revision. `proposal` is the `proposal_created`
    envelope of the proposal that `event` accepts, if any.
    """
    rendered = envelope.rendered or Rendered()
    if previous and previous.version != event.version - 1:
        previous = None
    previous_data = previous.data if previous else None
    data = rendered.data if rendered.data is not None else _apply_change(event, previous_data)
    text, rendering = _resolve_text(rendered, data, previous)
    if isinstance(event, core.ArtifactArchived) and previous and rendered.text is None:
        text, rendering = previous.text, previous.rendering
    proposed_text = rendered.proposed_text
    if (
        proposed_text is None
        and rendering != "custom"
        and proposal
        and isinstance(proposal.event, core.ProposalCreated)
    ):
        proposed_text = _render_default_text(_apply_change(proposal.event.change, previous_data))
    return Revision(
        artifact_id=event.artifact_id,
        version=event.version,
        seq=envelope.seq,
        at=envelope.occurred_at,
        kind=event.kind,
        thread_id=envelope.thread_id,
        run_id=envelope.run_id,
        trace_id=parse_trace_id(envelope.traceparent),
        actor=envelope.actor.model_dump(),
        author=(proposal or envelope).actor.model_dump(),
        proposal_id=event.proposal_id,
        amended=False,  # Set from the `proposal_resolved` event, which comes later.
        archived=isinstance(event, core.ArtifactArchived),
        data=data,
        text=text,
        proposed_text=proposed_text,
        rendering=rendering,
    )


def parse_trace_id(traceparent: str | None) -> str | None:
    """Return the trace id in a W3C `traceparent`, or `None` if it is missing or malformed."""
    match = _TRACEPARENT_PATTERN.match(traceparent or "")
    return match[1] if match else None


def _resolve_text(
    rendered: Rendered, data: JsonObject | None, previous: Revision | None
) -> tuple[str | None, Rendering]:
    """Return a revision's text, and how it was rendered: `plain`, `custom` or `assumed`.

    Without the application's text, it is the default text of `data`, or `None` if the application
    failed to render it or gave `previous` a custom text.
    """
    default_text = _render_default_text(data)
    if rendered.text is not None:
        return rendered.text, "plain" if rendered.text == default_text else "custom"
    if rendered.error is not None or (previous and previous.rendering == "custom"):
        return None, "custom"
    return default_text, "assumed"


def _render_default_text(data: JsonObject | None) -> str | None:
    """Return the string field `text` of `data`, or else `data` as indented JSON."""
    if data is None:
        return None
    text = data.get("text")
    return text if isinstance(text, str) else to_json(data, indent=2).decode()


def _apply_change(
    change: ArtifactChange | core.ProposedChange, data: JsonObject | None
) -> JsonObject | None:
    """Return an artifact's `data` after `change`, or `None` if it is unknown."""
    match change:
        case core.ArtifactCreated() | core.CreateArtifact():
            return change.data
        case core.ArtifactChanged() | core.EditArtifact() if data is not None:
            return _apply_patch(data, change.patch)
        case _:
            return data


def _apply_patch(data: JsonObject, patch: core.Patch) -> JsonObject | None:
    """Return the patched `data`, or `None` if the patch fails or its result is too large."""
    steps: list[core.Patch] = [patch]
    max_bytes = MAX_DATA_BYTES
    if isinstance(patch, core.JsonPatch) and any(op.get("op") == "copy" for op in patch.ops):
        # Each copy can double the data, so the size is checked after every operation.
        steps = [core.JsonPatch(ops=(op,)) for op in patch.ops]
        max_bytes = min(max_bytes, MAX_COPY_GROWTH_FACTOR * len(to_json([data, patch])))
    try:
        for step in steps:
            data = core.apply_patch(data, step)
            if not isinstance(data, dict) or len(to_json(data)) > max_bytes:
                return None
    except Exception:  # jsonpatch raises arbitrary errors for a malformed operation.
        return None
    return data
