"""The service's scores, compared with artifactr's on random workspaces."""

import random
from collections import Counter, defaultdict
from itertools import pairwise
from statistics import fmean

import pytest
from artifactr.core import FeedbackGiven, feedback_types
from artifactr.scores import score_values

from tests.harness.simulation import Rating, read_wire_log, simulate_workspace
from tests.scores.helpers import (
    compute_mirror_scores,
    fetch_aggregates,
    get_langfuse_scores,
    index_by_id,
    list_scores,
    wait_until_delivered,
)


async def send_in_random_batches(api, workspace, seed):
    """Send the log in random batches, and register `Rating` after a random one of them."""
    rng, log = random.Random(seed), await read_wire_log(workspace)
    boundaries = [0, *sorted(rng.sample(range(1, len(log)), 8)), len(log)]
    registration_boundary = rng.choice(boundaries[1:])
    for start, end in pairwise(boundaries):
        await api.send_envelopes(log[start:end])
        await api.get_json("/scores/status", wait=rng.choice([0, 120]))
        if end == registration_boundary:
            await api.register_feedback_types(Rating)


@pytest.mark.parametrize("seed", range(3))
async def test_langfuse_receives_exactly_the_scores_of_feedback_mirror(mirrored_api, project, seed):
    workspace = await simulate_workspace(1500, seed=seed, skew=True)
    await send_in_random_batches(mirrored_api, workspace, seed)
    await wait_until_delivered(mirrored_api)

    expected = index_by_id(await compute_mirror_scores(workspace, mirrored_api.tenant))
    assert {score.source["target"] for score in expected.values()} == Rating.targets
    assert index_by_id(get_langfuse_scores(project)) == expected
    scores = await list_scores(mirrored_api, limit=17)
    assert len({score["id"] for score in scores}) == len(scores)
    assert {score["id"] for score in scores if score["langfuse"] == "delivered"} == expected.keys()
    assert {score["langfuse"] for score in scores if score["id"] not in expected} == {"unattached"}


@pytest.mark.parametrize("seed", range(3, 6))
async def test_aggregates_count_only_the_latest_feedback_per_actor_and_target(api, seed):
    workspace = await simulate_workspace(1500, seed=seed, skew=True)
    await send_in_random_batches(api, workspace, seed)

    log = await workspace.read()
    envelopes = [envelope for envelope in log if isinstance(envelope.event, FeedbackGiven)]
    latest_envelopes = {
        (envelope.actor.participant, envelope.event.feedback_type, envelope.event.target): envelope
        for envelope in envelopes
    }
    assert len(latest_envelopes) < len(envelopes)
    values = defaultdict(list)
    for envelope in latest_envelopes.values():
        feedback_type = feedback_types()[envelope.event.feedback_type]
        for config, value in score_values(feedback_type, envelope.event.value):
            values[config.name, getattr(envelope.actor, "version", None)].append(value)

    aggregates = {
        (aggregate["name"], aggregate["version"]): aggregate
        for aggregate in await fetch_aggregates(api)
    }
    assert {key: aggregate["n"] for key, aggregate in aggregates.items()} == {
        key: len(values[key]) for key in values
    }
    for key, aggregate in aggregates.items():
        counts = {count["value"]: count["n"] for count in aggregate["distribution"] or ()}
        assert aggregate["source"] == ("judge" if aggregate["version"] else "people")
        match aggregate["data_type"]:
            case "NUMERIC":
                assert aggregate["mean"] == fmean(values[key])
                assert counts == Counter(f"{value:g}" for value in values[key])
            case "BOOLEAN":
                assert aggregate["share"] == fmean(values[key])
            case "CATEGORICAL":
                assert counts == Counter(values[key])
            case "TEXT":
                assert aggregate["mean"] is aggregate["share"] is aggregate["distribution"] is None
