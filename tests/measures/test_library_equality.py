"""The measures equal those of evalr and artifactr for the same log."""

import random
from datetime import timedelta

import pytest
from evalr import measures
from hypothesis import given, settings
from hypothesis import strategies as st

from app.measures.text_difference import compute_share_changed
from tests.harness.measures import compute_expected_measures, select_expected_keys
from tests.harness.simulation import read_wire_log, simulate_workspace


@pytest.mark.parametrize("seed", range(6))
async def test_measures_equal_the_library_for_any_batch_boundaries(api, seed):
    rng = random.Random(seed)
    workspace = await simulate_workspace(500, seed=seed, skew=seed > 0)
    log = await read_wire_log(workspace)
    # Also split between envelope accepted proposal's version and its resolution.
    boundaries = [
        envelope["seq"] - 1 for envelope in log if envelope["event"]["type"] == "proposal_resolved"
    ]
    boundaries = sorted({*boundaries, *rng.sample(range(1, len(log)), seed * 6), len(log)})
    for start, end in zip([0, *boundaries], boundaries, strict=False):
        await api.send_envelopes(log[start:end])
        assert (await api.get_json("/measures", wait=90))["settled"]

    newest_timestamp = max(envelope.ts for envelope in await workspace.read())
    for window_seconds in (0, 60, 601, rng.randrange(5000), 10**7):
        query = {
            "threshold": rng.choice([0, 0.05, 0.2, 0.5, 1]),
            "window": timedelta(0, window_seconds),
        }
        query["now"] = newest_timestamp + timedelta(seconds=rng.choice([0, 60, 600]))
        expected = await compute_expected_measures(workspace, **query)
        actual = await api.get_json("/measures", **query | {"window": window_seconds})
        assert select_expected_keys(actual, expected) == expected, query


async def test_patches_are_applied_when_envelopes_have_no_rendering(api):
    workspace = await simulate_workspace(600, seed=7)
    log = await read_wire_log(workspace)
    await api.send_envelopes(
        [
            {name: value for name, value in envelope.items() if name != "rendered"}
            for envelope in log
        ]
    )
    changes = [envelope for envelope in log if "rendered" in envelope]
    for envelope in changes[::3]:
        event, rendered = envelope["event"], envelope["rendered"]
        path = f"/workspaces/w/artifacts/{event['artifact_id']}/versions/{event['version']}"
        version = await api.get_json(path)
        assert version["data"] == rendered["data"]
        if event["kind"] == "sim_note":
            assert version["text"] == rendered["text"]
            assert version["proposed_text"] == rendered.get("proposed_text")
        else:
            assert version["text"].startswith('{\n  "points": [\n    "')


TEXTS = st.one_of(st.text("ab \n", max_size=80), st.text(max_size=60))


@settings(max_examples=500, derandomize=True, deadline=None)
@given(TEXTS, TEXTS, TEXTS)
def test_share_changed_equals_evalr(shared, before, after):
    for pair in [(before, after), (shared + before + shared, after + shared)]:
        assert compute_share_changed(*pair) == measures.share_changed(*pair)
