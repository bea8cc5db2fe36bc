"""Builds contexts from an excerpt of a log, which may be stored or come from a replay."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from artifactr import core
from artifactr.evals import actor_role

from app.inputs.context import (
    ARTIFACT_CHANGE_EVENTS,
    ArtifactSnapshot,
    Context,
    Target,
    filter_events,
)
from app.log.batches import validate_batch
from app.log.envelopes import parse_stored_envelope
from app.log.revisions import Revision, build_revision

THREAD_EVENT_TYPES = ("thread_created", "thread_mode_changed", "focus_changed", "message_posted")
"""The events that a context needs from its thread, besides those of its run."""

type Envelopes = Sequence[core.Envelope]


class ArtifactRef(NamedTuple):
    """Refers to an artifact's latest version at or before `seq`."""

    artifact_id: str
    seq: int


@dataclass
class PartialContext:
    """A context whose artifacts are still references, so that one query can load many contexts'."""

    context: Context
    followed_refs: Sequence[ArtifactRef]
    before_refs: Sequence[ArtifactRef]
    also_written_refs: Sequence[ArtifactRef]
    revision_refs: Sequence[ArtifactRef] = ()
    """For an artifact target: the previous version, and the target version."""

    @property
    def artifact_refs(self) -> list[ArtifactRef]:
        """Every reference that `resolve_artifacts` looks up."""
        return [
            *self.followed_refs,
            *self.before_refs,
            *self.also_written_refs,
            *self.revision_refs,
        ]

    def resolve_artifacts(
        self, find_snapshot: Callable[[ArtifactRef], ArtifactSnapshot | None]
    ) -> Context:
        """Set the context's artifacts from `find_snapshot`, and return the context.

        An artifact that did not exist yet, or that is hidden from the log's sender, is omitted.
        """

        def find_snapshots(refs: Iterable[ArtifactRef]) -> list[ArtifactSnapshot]:
            return [snapshot for snapshot in map(find_snapshot, refs) if snapshot is not None]

        context = self.context
        context.artifacts = find_snapshots(self.followed_refs)
        context.artifacts_before = find_snapshots(self.before_refs)
        context.also_written = find_snapshots(self.also_written_refs)
        if self.revision_refs:
            context.previous, context.revision = map(find_snapshot, self.revision_refs)
            context.trace_id = context.revision.trace_id if context.revision else None
        return context


class LogExcerpt:
    """Part of a log, indexed by thread, run, artifact version and proposal."""

    def __init__(self, envelopes: Iterable[core.Envelope]) -> None:
        """Index `envelopes`, which must be distinct and in order of `seq`."""
        self._threads = defaultdict[str | None, list[core.Envelope]](list)
        self._runs = defaultdict[str | None, list[core.Envelope]](list)
        self._changes: dict[tuple[str, int], core.Envelope] = {}
        self._proposals: dict[str | None, core.Envelope] = {}
        for envelope in envelopes:
            event: Any = envelope.event
            if envelope.thread_id is not None and event.type in THREAD_EVENT_TYPES:
                self._threads[envelope.thread_id].append(envelope)
            if envelope.run_id is not None and event.type != "feedback_given":
                self._runs[envelope.run_id].append(envelope)
            if type(event) in ARTIFACT_CHANGE_EVENTS:
                self._changes[event.artifact_id, event.version] = envelope
            elif type(event) is core.ProposalCreated:
                self._proposals[event.proposal_id] = envelope

    def find_proposal(self, proposal_id: str | None) -> core.Envelope | None:
        """Return the `proposal_created` envelope of `proposal_id`, if the excerpt has it."""
        return self._proposals.get(proposal_id)

    def build_partial_context(self, target: Target, max_seq: int) -> PartialContext | None:
        """Build the context as of the target's end, or as of `max_seq` if that is earlier.

        Returns `None` if the target is not in the excerpt at or before `max_seq`.
        """
        if target.kind == "artifact":
            return self._build_artifact_context(target, max_seq)
        if target.kind == "turn":
            run = _truncate_log(self._runs[target.run_id], max_seq)
            run_start = next(filter_events(run, core.RunStarted), None)
            if run_start is None:
                return None
            return self._build_context(target, run_start.thread_id, run, run[-1].seq)
        thread_log = self._threads[target.thread_id]
        if not thread_log or thread_log[0].seq > max_seq:
            return None
        if target.kind == "thread":
            return self._build_context(target, target.thread_id, [], max_seq)
        # artifactr accepts feedback on a message that was never posted.
        seq = min(max_seq, _find_message_seq(thread_log, target.message_id) or max_seq)
        run = _truncate_log(self._runs[target.run_id], seq)
        return self._build_context(target, target.thread_id, run, seq)

    def _build_artifact_context(
        self, target: core.ArtifactTarget, max_seq: int
    ) -> PartialContext | None:
        """Build an artifact version's context, or `None` if it was not written by `max_seq`."""
        change = self._changes.get((target.artifact_id, target.version))
        if change is None or change.seq > max_seq:
            return None
        run = _truncate_log(self._runs[change.run_id], change.seq)
        partial = self._build_context(target, change.thread_id, run, change.seq)
        partial.revision_refs = [
            ArtifactRef(target.artifact_id, change.seq - 1),
            ArtifactRef(target.artifact_id, change.seq),
        ]
        context = partial.context
        context.change = change
        # The reviewer commits an accepted proposal outside any run, so use the proposal's run.
        origin = self.find_proposal(getattr(change.event, "proposal_id", None)) or change
        if actor_role(origin.actor) == "agent":
            transcript = _truncate_log(context.transcript, origin.seq)
            origin_run = self._runs[origin.run_id]
            context.start_seq, context.request_seqs = _locate_request(transcript, origin_run)
        else:
            context.start_seq, context.request_seqs = origin.seq, []
        return partial

    def _build_context(
        self, target: Target, thread_id: str | None, run: Envelopes, seq: int
    ) -> PartialContext:
        """Build the context of any kind of target from its thread and its `run`, as of `seq`."""
        thread_log = _truncate_log(self._threads[thread_id], seq)
        transcript = [
            envelope
            for envelope in thread_log
            if type(envelope.event) is core.MessagePosted and envelope.event.kind == "message"
        ]
        start_seq, request_seqs = _locate_request(transcript, run)
        thread = _build_thread(thread_id, thread_log)
        thread_at_start = _build_thread(thread_id, _truncate_log(thread_log, start_seq))
        trace_ids = [
            event.trace_id for event in filter_events(run, core.RunStarted) if event.trace_id
        ]
        context = Context(
            target=target,
            seq=seq,
            thread=None if thread_id is None else thread,
            transcript=transcript,
            events=list(run),
            trace_id=trace_ids[-1] if trace_ids else None,
            request_seqs=request_seqs,
            start_seq=start_seq,
            mode_before=thread_at_start.mode,
        )
        log_after_start = (envelope for envelope in thread_log if envelope.seq > start_seq)
        focused_ids = [
            artifact_id
            for event in filter_events(log_after_start, core.FocusChanged)
            for artifact_id in event.artifact_ids
        ]
        written_ids = dict.fromkeys(
            event.artifact_id for event in filter_events(run, *ARTIFACT_CHANGE_EVENTS)
        )
        proposed_ids = [
            event.change.artifact_id for event in filter_events(run, core.ProposalCreated)
        ]
        used_ids = dict.fromkeys(
            [*thread_at_start.focus, *focused_ids, *written_ids, *proposed_ids]
        )
        return PartialContext(
            context,
            followed_refs=[ArtifactRef(artifact_id, seq) for artifact_id in thread.focus],
            before_refs=[ArtifactRef(artifact_id, start_seq - 1) for artifact_id in used_ids],
            also_written_refs=[
                ArtifactRef(artifact_id, seq)
                for artifact_id in written_ids
                if artifact_id not in thread.focus
            ],
        )


def build_context_from_log(payloads: Sequence[dict[str, Any]], target: Target) -> Context | None:
    """Build the context of `target` from a whole log in memory, in the form a connector sends.

    The result equals that of `fetch_contexts` on the stored log: `None` if `target` is not in it.

    Raises:
        InvalidRequest: `payloads` are not the envelopes of one workspace, in order.
    """
    if not payloads:
        return None
    rows = validate_batch(payloads, str(payloads[0].get("workspace_id"))).rows
    log = [parse_stored_envelope(body, row.type) for body, row in zip(payloads, rows, strict=True)]
    excerpt = LogExcerpt(log)
    histories = defaultdict[str, list[Revision]](list)
    for envelope in log:
        event = envelope.event
        if isinstance(event, ARTIFACT_CHANGE_EVENTS):
            history = histories[event.artifact_id]
            previous = history[-1] if history else None
            proposal = excerpt.find_proposal(event.proposal_id)
            history.append(build_revision(envelope, event, previous, proposal))

    def find_snapshot(ref: ArtifactRef) -> ArtifactSnapshot | None:
        for revision in reversed(histories[ref.artifact_id]):
            if revision.seq <= ref.seq:
                return _convert_to_snapshot(revision)
        return None

    partial = excerpt.build_partial_context(target, log[-1].seq)
    return partial.resolve_artifacts(find_snapshot) if partial else None


def _convert_to_snapshot(revision: Revision) -> ArtifactSnapshot:
    """Convert a revision to the `ArtifactSnapshot` that a context holds."""
    return ArtifactSnapshot(
        id=revision.artifact_id,
        kind=revision.kind,
        version=revision.version,
        text=revision.text,
        data=revision.data,
        archived=revision.archived,
        actor=revision.actor,
        author=revision.author,
        proposal_id=revision.proposal_id,
        trace_id=revision.trace_id,
    )


def _truncate_log(envelopes: Envelopes, max_seq: int) -> list[core.Envelope]:
    """Return the `envelopes` with `seq <= max_seq`."""
    return [envelope for envelope in envelopes if envelope.seq <= max_seq]


def _find_message_seq(thread_log: Envelopes, message_id: str) -> int | None:
    """Return the `seq` at which the message was posted, or `None` if `thread_log` lacks it."""
    for envelope in thread_log:
        event = envelope.event
        if type(event) is core.MessagePosted and event.message_id == message_id:
            return envelope.seq
    return None


def _build_thread(thread_id: str | None, thread_log: Envelopes) -> core.Thread:
    """Return the thread's title, mode and focus after the last envelope of `thread_log`."""
    title, mode, focus = "", "edit", ()
    for envelope in thread_log:
        event = envelope.event
        if type(event) is core.FocusChanged:
            focus = event.artifact_ids
        elif type(event) is core.ThreadModeChanged:
            mode = event.mode
        elif type(event) is core.ThreadCreated:
            title = event.title
    return core.Thread(id=thread_id or "", title=title, mode=mode, focus=focus)


def _locate_request(transcript: Envelopes, run: Envelopes) -> tuple[int, list[int]]:
    """Return a context's `start_seq` and `request_seqs`.

    The request is the messages that the run's first `run_started` event lists. If it lists none, or
    there is no run, the request is the last consecutive messages that people wrote.
    """
    for envelope in run:
        event = envelope.event
        if type(event) is core.RunStarted:
            messages = _truncate_log(transcript, envelope.seq)
            listed_seqs = [
                message.seq
                for message in messages
                if type(message.event) is core.MessagePosted
                and message.event.message_id in event.message_ids
            ]
            return envelope.seq, listed_seqs or _list_unanswered_seqs(messages)
    last_seq = next(
        (message.seq for message in reversed(transcript) if _is_from_person(message)), 0
    )
    return last_seq + 1, _list_unanswered_seqs(_truncate_log(transcript, last_seq))


def _list_unanswered_seqs(transcript: Envelopes) -> list[int]:
    """Return the `seq` of each of the consecutive messages from people that end `transcript`."""
    return sorted(message.seq for message in takewhile(_is_from_person, reversed(transcript)))


def _is_from_person(envelope: core.Envelope) -> bool:
    return actor_role(envelope.actor) == "person"
