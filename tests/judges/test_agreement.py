"""Live agreement, and the statistics behind the agreement intervals."""

import math
import random
from collections import Counter

import numpy as np
import pytest
from artifactr import core
from evalr.core import accuracy, cohen_kappa, mean_absolute_error, spearman

from app.stats.agreement import (
    Observation,
    build_categorical_statistics,
    build_numeric_statistics,
    compute_categorical_intervals,
)
from tests.harness.simulation import Rating, read_wire_log, simulate_workspace
from tests.harness.verdicts import record_verdicts
from tests.judges.helpers import save_judge


@pytest.mark.parametrize("seed", range(30))
def test_weighted_statistics_equal_those_of_evalr(seed):
    rng = random.Random(seed)
    scale = range(1, rng.randint(1, 6) + 1)
    pairs = [(rng.choice(scale), rng.choice([None, *scale])) for _ in range(25)]
    counts = Counter(Observation(label, prediction, 0.0) for label, prediction in pairs)
    weights = np.array(list(counts.values()), dtype=float)

    with np.errstate(all="ignore"):
        actual = build_categorical_statistics(list(counts))(weights)
        actual |= build_numeric_statistics(list(counts))(weights)

    complete_columns = list(zip(*[pair for pair in pairs if pair[1] is not None], strict=True))
    expected = {
        "accuracy": accuracy(*zip(*pairs, strict=True)),
        "kappa": cohen_kappa(*zip(*pairs, strict=True)),
        "mean_absolute_error": mean_absolute_error(*complete_columns),
        "spearman": spearman(*complete_columns),
    }
    for name, value in expected.items():
        assert actual[name] == pytest.approx(math.nan if value is None else value, nan_ok=True)


def test_clustered_observations_have_a_wider_interval_than_independent_ones():
    observations = [Observation(True, index < 140, float(index < 140)) for index in range(200)]
    threads = [index // 20 for index in range(200)]

    independent = compute_categorical_intervals(observations, range(200))["accuracy"]
    clustered = compute_categorical_intervals(observations, threads)["accuracy"]

    assert clustered.high - clustered.low > 3 * (independent.high - independent.low)


def test_perfect_accuracy_has_an_interval_of_nonzero_width():
    intervals = compute_categorical_intervals([Observation(True, True, 1.0)] * 10, range(10))

    assert intervals["accuracy"].low == pytest.approx(0.025**0.1)
    assert "kappa" not in intervals


async def test_live_agreement_is_reported_by_version_on_targets_that_both_rated(api, server):
    log = await read_wire_log(await simulate_workspace(1500, seed=3))
    await api.register_feedback_types(Rating)
    await api.send_envelopes(log)
    definition = {"kind": "expression", "feedback_type": "rating", "input": "turn"}
    low_version, high_version, unused_version = [
        (await save_judge(api, definition | {"fields": {"stars": stars}}))["version"]
        for stars in "153"
    ]
    labels = {
        (event["target"]["run_id"], envelope["actor"]["id"]): event["value"]["stars"]
        for envelope in log
        if (event := envelope["event"]).get("feedback_type") == "rating"
        and event["target"]["kind"] == "turn"
        and envelope["actor"]["kind"] == "user"
    }
    thread_ids = {
        envelope["run_id"]: envelope["thread_id"]
        for envelope in log
        if envelope["event"]["type"] == "run_started"
    }
    alternate_run_ids = list(thread_ids)[::2]

    def build_verdicts(version, stars, run_ids):
        shared = {"evaluator": "judge", "feedback_type": "rating", "seq": 1, "version": version}
        return [
            shared
            | {"target": core.TurnTarget(run_id=run_id), "value": {"stars": stars}}
            | {"thread_id": thread_ids[run_id], "run_id": run_id}
            for run_id in run_ids
        ]

    await record_verdicts(
        server,
        api,
        *build_verdicts(low_version, 1, thread_ids),
        *build_verdicts(high_version, 5, alternate_run_ids),
    )

    items = (await api.get_json("/judges/judge/agreement"))["items"]

    assert [item["version"] for item in items] == [unused_version, high_version, low_version]
    unused, partial, complete = (item["agreement"]["fields"]["stars"] for item in items)
    assert (unused["n"], unused["score"]) == (0, None)
    assert complete["n"] == len(labels) > 10
    assert complete["mean_absolute_error"] == pytest.approx(np.mean(list(labels.values())) - 1)
    assert partial["n"] == sum(run_id in alternate_run_ids for run_id, _ in labels)
    path = f"/judges/judge@{low_version}/agreement"
    for period in ({"since": "2030-01-01"}, {"until": "2000-01-01"}):
        empty = await api.get_json(path, workspace="w", **period)
        assert [item["agreement"]["n"] for item in empty["items"]] == [0]
