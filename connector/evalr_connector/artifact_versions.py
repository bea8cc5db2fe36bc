"""The stored data and rendered text of artifact versions, which only the application can supply."""

import contextlib
import json
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from artifactr.core import (
    ArtifactArchived,
    ArtifactChanged,
    ArtifactCreated,
    CreateArtifact,
    EditArtifact,
    Envelope,
    ProposalResolved,
    Rejection,
    TextEdits,
    apply_patch,
    load_artifact,
)
from artifactr.workspace import Workspace

type ArtifactData = dict[str, Any]
type VersionEvent = ArtifactCreated | ArtifactChanged | ArtifactArchived

MAX_CACHED_ARTIFACTS = 128


class VersionCache:
    """The data of the last rendered version of the most recently rendered artifacts."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[str, str], tuple[int, ArtifactData]] = OrderedDict()

    def get_data(self, workspace_id: str, artifact_id: str, version: int) -> ArtifactData | None:
        """Return the data of an artifact's `version`, or `None` if that version is not cached."""
        cached_version, data = self._entries.get((workspace_id, artifact_id), (0, None))
        return data if cached_version == version else None

    def set_data(
        self, workspace_id: str, artifact_id: str, version: int, data: ArtifactData
    ) -> None:
        """Replace an artifact's cached version, evicting the oldest entry if the cache is full."""
        key = (workspace_id, artifact_id)
        self._entries[key] = (version, data)
        self._entries.move_to_end(key)
        if len(self._entries) > MAX_CACHED_ARTIFACTS:
            self._entries.popitem(last=False)


class VersionRenderer:
    """Renders the artifact versions in one range of a workspace's log.

    artifactr can only read all of an artifact's revisions at once. To keep the cost of an edit
    independent of that history's length, a simple patch is applied to the cached previous version.
    """

    def __init__(
        self, workspace: Workspace, envelopes: Sequence[Envelope], cache: VersionCache
    ) -> None:
        self._workspace = workspace
        self._workspace_id = workspace.workspace_id
        self._event_by_seq = {envelope.seq: envelope.event for envelope in envelopes}
        self._cache = cache
        self._revisions_by_artifact: dict[str, dict[int, ArtifactData]] = {}

    async def render_version(self, seq: int, event: VersionEvent) -> dict[str, Any]:
        """Return the `rendered` object for the version that `event`, at `seq`, created.

        It has `text` and `data`, and `proposed_text` if a reviewer edited the proposal. A version
        that cannot be loaded or rendered has `error` instead of the texts. Only errors of the
        workspace's storage are raised.
        """
        try:
            proposed_data = await self._load_proposed_data(seq, event)
            data = self._derive_data(event) or await self._load_data(
                event.artifact_id, event.version
            )
        except Rejection as rejection:
            return {"error": rejection.message}
        self._cache.set_data(self._workspace_id, event.artifact_id, event.version, data)
        try:
            texts = {
                field_name: load_artifact(event.kind, content).render_for_agent()
                for field_name, content in (("text", data), ("proposed_text", proposed_data))
                if content is not None
            }
        except Exception as error:  # The application's validators and renderer can raise anything.
            return {"error": f"{type(error).__name__}: {error}", "data": data}
        return texts | {"data": data}

    def _derive_data(self, event: VersionEvent) -> ArtifactData | None:
        """Compute the version's data from `event` and the cache, without reading storage.

        Returns `None` unless the result is certain to equal the stored revision.
        """
        if isinstance(event, ArtifactCreated):
            return event.data
        previous_data = self._cache.get_data(
            self._workspace_id, event.artifact_id, event.version - 1
        )
        if previous_data is None or not isinstance(event, ArtifactChanged):
            return None
        # Some jsonpatch releases record `move` and `remove` operations that do not reproduce the
        # stored data, so only text edits and `replace` operations are applied.
        patch = event.patch
        if isinstance(patch, TextEdits) or all(op.get("op") == "replace" for op in patch.ops):
            with contextlib.suppress(Exception):  # The application's validators can raise anything.
                data = apply_patch(previous_data, patch)
                # Validation can add defaults or coerce values, which changes what was stored.
                if json.dumps(load_artifact(event.kind, data).to_json()) == json.dumps(data):
                    return data
        return None

    async def _load_data(self, artifact_id: str, version: int) -> ArtifactData:
        """Return a version's stored data, reading each artifact's revisions at most once."""
        cached_data = self._cache.get_data(self._workspace_id, artifact_id, version)
        if cached_data is not None:
            return cached_data
        if artifact_id not in self._revisions_by_artifact:
            revisions = await self._workspace.revisions(artifact_id)
            self._revisions_by_artifact[artifact_id] = {
                revision.version: revision.data for revision in revisions
            }
        return self._revisions_by_artifact[artifact_id][version]

    async def _load_proposed_data(self, seq: int, event: VersionEvent) -> ArtifactData | None:
        """Return the data as proposed, or `None` unless a reviewer edited it while accepting it."""
        if event.proposal_id is None:
            return None
        # artifactr commits a proposal's resolution with its version, as the next envelope.
        resolution = self._event_by_seq.get(seq + 1)
        if resolution is None:
            next_envelopes = await self._workspace.read(after_seq=seq, limit=1)
            resolution = next_envelopes[0].event if next_envelopes else None
        if not isinstance(resolution, ProposalResolved) or resolution.changes is None:
            return None
        proposal = await self._workspace.proposal(event.proposal_id)
        match proposal.change:
            case CreateArtifact(data=data):
                return data
            case EditArtifact(patch=patch):
                previous_data = await self._load_data(event.artifact_id, event.version - 1)
                return apply_patch(previous_data, patch)
            case _:
                return None
