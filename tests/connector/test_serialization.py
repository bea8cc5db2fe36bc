"""Serialization of envelopes, including the data and text of artifact versions."""

import json
import random
from itertools import batched

import pytest
from artifactr.core import (
    AgentActor,
    AppEvent,
    Artifact,
    MarkdownArtifact,
    ProposeChange,
    RespondToProposal,
    TextEdit,
    TextEdits,
    UserActor,
    create_artifact,
)
from artifactr.evals import artifact_histories
from artifactr.sql import SqlStorage, create_sqlite_engine, migrate
from artifactr.workspace import InMemoryStorage, Workspaces
from pydantic import create_model

from app.demo.agent import Itinerary
from evalr_connector.artifact_versions import VersionCache
from evalr_connector.serialization import serialize_envelopes


class Booking(Artifact, name="connector_booking"):
    """An artifact whose rendering raises when `seats` is 0."""

    seats: int

    def render_for_agent(self):
        return f"{100 / self.seats:.0f} per seat"


@pytest.fixture
async def workspace():
    return await Workspaces(InMemoryStorage()).open("t", "w", actor=UserActor(id="ana"))


async def serialize_log(workspace, batch_size=1000):
    """Return the whole log of `workspace`, serialized in independent batches of `batch_size`."""
    return [
        envelope
        for batch in batched(await workspace.read(), batch_size)
        async for envelope in serialize_envelopes(workspace, batch)
    ]


def build_prefix_patch(text, prefix):
    return TextEdits(edits=(TextEdit(old=text, new=f"{prefix} {text}"),))


@pytest.mark.parametrize("seed", range(5))
async def test_rendered_texts_equal_artifactrs_histories_for_any_batch_size(workspace, seed):
    rng = random.Random(seed)
    thread = await workspace.create_thread()
    agent = workspace.as_actor(AgentActor(thread_id=thread.id))
    change = create_artifact(Itinerary(text="start"), artifact_id="trip")
    text = "start"
    for step in range(12):
        if step and rng.random() < 0.3:
            await rng.choice([agent, workspace]).commit(change)
        else:
            proposal = await agent.commit(ProposeChange(change=change))
            reviewer_patch = rng.choice([None, build_prefix_patch(text, f"reviewed{step}")])
            await workspace.commit(
                RespondToProposal(
                    proposal_id=proposal.proposal_id, decision="accept", changes=reviewer_patch
                )
            )
        itinerary = await workspace.artifact("trip")
        text = f"step{step} {itinerary.data.text}"
        change = itinerary.edit_text(itinerary.data.text, text)

    envelopes = await serialize_log(workspace, batch_size=rng.randint(1, 4))
    versions = [envelope.pop("rendered") for envelope in envelopes if "rendered" in envelope]
    texts = [
        version[key] for version in versions for key in ("proposed_text", "text") if key in version
    ]
    [history] = await artifact_histories(workspace)
    assert texts == [revision.text for revision in history.revisions]
    expected_data = [revision.data for revision in await workspace.revisions("trip")]
    assert [version["data"] for version in versions] == expected_data
    assert envelopes == [envelope.model_dump(mode="json") for envelope in await workspace.read()]


async def test_rendering_error_is_reported_for_that_version_only(workspace):
    await workspace.create(Booking(seats=0))
    await workspace.create(Booking(seats=4))
    failed, succeeded = [envelope["rendered"] for envelope in await serialize_log(workspace)]
    assert failed == {"error": "ZeroDivisionError: division by zero", "data": {"seats": 0}}
    assert succeeded == {"text": "25 per seat", "data": {"seats": 4}}


async def test_surrogates_non_finite_numbers_and_deep_nesting_are_replaced(workspace):
    nested = "innermost"
    for _ in range(220):
        nested = [nested]
    numbers = [float("nan"), float("inf"), 1.5]
    payload = {"key \ud83d": "a\ud83db", "numbers": numbers, "nested": nested}
    await workspace.record(AppEvent(name="unstorable", data=payload))
    [envelope] = await serialize_log(workspace)
    sanitized = envelope["event"]["data"]
    assert sanitized["key \ufffd"] == "a\ufffdb"
    assert sanitized["numbers"] == [None, None, 1.5]
    assert 150 < json.dumps(sanitized["nested"]).count("[") < 195


async def test_edit_of_a_cached_version_does_not_read_revisions(workspace, monkeypatch):
    await workspace.create(Itinerary(text="0"), artifact_id="trip")
    monkeypatch.delattr(type(workspace), "revisions")
    version_cache = VersionCache()
    texts = []
    for step in range(3):
        log_tail = await workspace.read(last=1)
        async for envelope in serialize_envelopes(workspace, log_tail, version_cache):
            texts.append(envelope["rendered"]["text"])
        itinerary = await workspace.artifact("trip")
        await workspace.commit(itinerary.edit_text(str(step), str(step + 1)))
    assert texts == ["0", "1", "2"]


async def test_data_equals_the_stored_revision_after_the_type_gains_a_field():
    def define_note_type(**fields):
        return create_model("ConnectorNote", __base__=MarkdownArtifact, **fields)

    engine = create_sqlite_engine("sqlite+aiosqlite://")
    await migrate(engine)
    workspace = await Workspaces(SqlStorage(engine)).open("t", "w", actor=UserActor(id="ana"))
    original_type = define_note_type()
    await workspace.create(original_type(text="a"), artifact_id="note")
    define_note_type(pinned=(bool, False))
    note = await workspace.artifact("note")
    await workspace.commit(note.edit_text("a", "b"))
    version_data = [envelope["rendered"]["data"] for envelope in await serialize_log(workspace)]
    await engine.dispose()
    assert version_data == [{"text": "a"}, {"text": "b", "pinned": False}]
