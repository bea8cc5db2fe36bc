"""Erasure of one thread."""

import asyncio
import random
from collections import defaultdict
from datetime import timedelta

import pytest
from artifactr import core
from artifactr.core.visibility import Visibility, artifact_of
from artifactr.workspace import Workspaces

from tests.harness import simulation
from tests.harness.api import assert_problem
from tests.harness.chats import ChatSimulator, ScriptedThread
from tests.harness.measures import compute_expected_measures, select_expected_keys
from tests.harness.simulation import Note, Rating, read_wire_log, simulate_workspace
from tests.privacy.helpers import (
    fetch_derived_rows,
    fetch_stored_log,
    find_columns_containing,
    run_erasure,
)


@pytest.fixture
def hidden(monkeypatch):
    """A list whose last `Visibility` applies to new readers of simulated workspaces."""
    hidden = [Visibility()]

    async def get_visibility(*_):
        return hidden[-1]

    monkeypatch.setattr(
        simulation, "Workspaces", lambda storage: Workspaces(storage, hidden=get_visibility)
    )
    return hidden


def group_threads_by_artifact(log):
    threads = defaultdict(set)
    for envelope in log:
        for artifact in getattr(envelope.event, "artifact_ids", [artifact_of(envelope)]):
            if artifact and envelope.thread_id:
                threads[artifact].add(envelope.thread_id)
    return threads


@pytest.mark.parametrize("seed", range(4))
async def test_remaining_log_equals_what_artifactr_shows_with_the_thread_hidden(
    server, api, hidden, seed
):
    rng, workspace = random.Random(seed), await simulate_workspace(700, seed=seed, skew=seed % 2)
    log, wire_log = await workspace.read(), await read_wire_log(workspace)
    threads = group_threads_by_artifact(log)
    sharing_threads = sorted(
        (sorted(thread_ids) for thread_ids in threads.values() if len(thread_ids) > 1), key=str
    )
    erased = {
        *sharing_threads[0],
        sharing_threads[-1][0],
        *rng.sample(sorted({envelope.thread_id or "" for envelope in log})[1:], 3),
    }
    erased.add(next(envelope.thread_id for envelope in reversed(log) if envelope.thread_id))
    own_artifacts = {artifact for artifact, thread_ids in threads.items() if thread_ids <= erased}
    if seed % 2:
        await api.register_feedback_types(Rating)
    await api.send_envelopes(wire_log)
    if seed > 0:  # The first is erased while the followers are still running.
        await fetch_derived_rows(server, api)

    results = [await run_erasure(api, thread) for thread in rng.sample(sorted(erased), len(erased))]

    hidden.append(Visibility(threads=erased, artifacts=own_artifacts))
    reader = workspace.as_actor(workspace.actor)
    remaining_log = await fetch_stored_log(api)
    assert [core.Envelope(**envelope) for envelope in remaining_log] == await reader.read()
    assert sum(result["envelopes"] for result in results) == len(log) - len(remaining_log)
    assert sum(result["artifacts"] for result in results) == len(own_artifacts)
    assert any(result["shared_artifacts"] for result in results)
    for seconds in (60, 601, 10**7):
        query = {"threshold": 0.2, "now": max(envelope.ts for envelope in await reader.read())}
        expected = await compute_expected_measures(reader, window=timedelta(0, seconds), **query)
        assert (
            select_expected_keys(
                await api.get_json("/measures", window=seconds, wait=90, **query), expected
            )
            == expected
        )

    assert (await api.send_envelopes(wire_log))["duplicates"] == len(wire_log)
    derived = await fetch_derived_rows(server, api)
    await api.request_json("POST", "/workspaces/w/reset")
    for start in range(0, len(wire_log), 90):
        await api.send_envelopes(wire_log[start : start + 90])
    assert await fetch_stored_log(api) == remaining_log
    assert await fetch_derived_rows(server, api) == derived


async def test_later_envelopes_of_an_erased_thread_are_dropped_except_shared_edits(server, api):
    chat = await ScriptedThread.create()
    user = chat.user
    await user.commit(core.CreateThread(thread_id="other"))
    await user.create(Note(text="Ours"), artifact_id="shared", thread_id="other")
    await chat.send_envelopes(api)
    await run_erasure(api, "t")
    head = await user.head_seq()

    agent = await chat.start_turn("run", "zq-later question")
    await agent.create(Note(text="zq-later note"), artifact_id="new", thread_id="t")
    edit = {"base_version": 1, "patch": core.diff({"text": "Ours"}, {"text": "Ours, edited"})}
    await agent.commit(core.EditArtifact(artifact_id="shared", thread_id="t", **edit))
    await chat.complete_turn("zq-later answer")
    await chat.add_rating(core.ArtifactTarget(artifact_id="new", version=1), 1, comment="zq-later")
    later = await read_wire_log(user, head)
    for envelope in later[:-1]:
        await api.send_envelopes([envelope])
    turn = {"workspace_id": "w", **chat.run, "outcome": "completed", "labels": {"a": "zq-later"}}
    receipt = await api.request_json("POST", "/webhooks/turn-ended", turn | {"envelopes": later})

    assert (receipt["head_seq"], receipt["turn"]) == (await user.head_seq(), "recorded")
    assert (receipt["accepted"], receipt["duplicates"]) == (0, len(later) - 1)
    assert "erased" in receipt["warnings"][0]
    version = await api.get_json("/workspaces/w/artifacts/shared/versions/2")
    assert (version["text"], version["thread_id"]) == ("Ours, edited", None)
    assert await find_columns_containing(server, "zq-later") == set()
    assert_problem(
        await api.post("/workspaces/w/events", json=[later[0] | {"id": "x"}]), 409, "diverged"
    )


async def test_unreadable_event_is_erased_with_its_artifact(server, api):
    chat = await ScriptedThread.create()
    await chat.user.create(Note(text="Mine"), artifact_id="a", thread_id="t")
    log = await read_wire_log(chat.user)
    invalid_events = [
        {"type": kind, "artifact_id": "a", "x": "zq-odd"} for kind in ("artifact_changed", "new")
    ]
    for event in invalid_events * 2:
        log.append(log[0] | {"seq": len(log) + 1, "thread_id": None, "event": event})
    await api.send_envelopes(log[:-2])

    await run_erasure(api, "t")
    await api.send_envelopes(log)

    assert await fetch_stored_log(api) == []
    assert await find_columns_containing(server, "zq-odd") == set()


async def test_webhooks_concurrent_with_the_erasure_store_nothing(server, api):
    chats = await ChatSimulator.open(api)
    runs = [await chats.add_turn("zq-racing", thread="a/b") for _ in range(30)]
    log = await chats.take_unsent_envelopes()
    await api.send_envelopes(log[:1])

    async def post_webhooks():
        for run_id in runs:
            end = max(envelope["seq"] for envelope in log if envelope["run_id"] == run_id)
            await chats.post_webhook(run_id, envelopes=log[:end], labels={"said": "zq-racing"})

    await asyncio.gather(post_webhooks(), run_erasure(api, "a/b"), post_webhooks())

    assert (await api.get_json("/workspaces/w"))["head_seq"] == len(log)
    assert await find_columns_containing(server, "zq-racing") == set()


async def test_erasing_an_unknown_thread_requires_the_unseen_parameter(api, other_api):
    chats = await ChatSimulator.open(api)
    await chats.add_turn(thread="here")
    await chats.send_envelopes()

    assert "unseen=true" in assert_problem(await api.delete("/workspaces/w/threads/coming"), 404)
    for path in ("/workspaces/w/threads/here", "/workspaces/w"):
        assert_problem(await other_api.delete(path), 404)
    assert_problem(await other_api.post("/workspaces/w/reset"), 404)
    assert (await run_erasure(api, "coming", unseen=True))["envelopes"] == 0
    await chats.add_turn(thread="coming")
    await chats.send_envelopes()

    assert {envelope["thread_id"] for envelope in await fetch_stored_log(api)} == {"here"}
    assert (await run_erasure(api, "coming"))["envelopes"] == 0
