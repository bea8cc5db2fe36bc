"""Series, breakdowns, lists and exports are consistent with the total."""

import asyncio
import csv
import io
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from app.measures.periods import compute_period_boundaries
from tests.harness.api import assert_problem
from tests.harness.concurrency import call_in_thread
from tests.harness.simulation import read_wire_log, simulate_workspace


@pytest.fixture(scope="module")
def tenant(server):
    """A tenant with two workspaces that span several weeks, and a `release` label on turns."""

    async def create_tenant():
        async with server.create_client() as api:
            for seed, name in enumerate(["one", "two"]):
                log = await read_wire_log(
                    await simulate_workspace(900, seed=seed, workspace_id=name, time_scale=60)
                )
                await api.send_envelopes(log)
                run_ends = [
                    envelope for envelope in log if envelope["event"]["type"] == "run_ended"
                ]
                for end in run_ends[:40]:
                    turn = {key: end[key] for key in ("workspace_id", "thread_id", "run_id")}
                    turn |= {"outcome": "completed", "labels": {"release": f"v:{end['seq'] % 2}"}}
                    await api.request_json("POST", "/webhooks/turn-ended", turn)
            await api.get_json("/measures", wait=90)
            return api.tenant

    return call_in_thread(asyncio.run, create_tenant())


@pytest.fixture
async def api(server, tenant):
    async with server.create_client(tenant, "read") as api:
        yield api


async def fetch_items(api, path, **query):
    return (await api.get_json(path, **query))["items"]


def collect_counts(metrics):
    """Return every non-zero count in a response, by its dotted path."""
    if isinstance(metrics, list):
        metrics = {f"{item['name']}@{item['version']}": item for item in metrics}
    counts = {}
    for name, value in metrics.items():
        if isinstance(value, dict | list):
            counts |= {f"{name}.{path}": count for path, count in collect_counts(value).items()}
        elif type(value) is int and value:
            counts[name] = value
    return counts


def sum_counts(items):
    """Return the sum over `items` of each count, by its path."""
    parts = [collect_counts(item) for item in items]
    return {path: sum(part.get(path, 0) for part in parts) for part in parts for path in part}


@pytest.mark.parametrize("interval", ["hour", "day", "week", "month"])
async def test_periods_add_up_to_the_total(api, interval):
    query = {"tz": "Asia/Kathmandu", "window": "2h", "now": "2026-05-01"}
    items = await fetch_items(api, "/measures/series", interval=interval, **query)
    assert sum_counts(items) == collect_counts(await api.get_json("/measures", **query))
    assert all(before["end"] == after["start"] for before, after in pairwise(items))
    assert all(item["start"].endswith(":00:00+05:45") for item in items)
    assert (items[0]["provisional"], items[-1]["provisional"]) == (False, True)


async def test_period_equals_the_total_between_its_boundaries(api):
    items = await fetch_items(
        api, "/measures/series", tz="America/New_York", since="2026-03-07", until="2026-03-10"
    )
    starts = ["2026-03-07T00:00:00-05:00", "2026-03-08T00:00:00-05:00", "2026-03-09T00:00:00-04:00"]
    assert [item["start"] for item in items] == starts
    for item in items:
        assert collect_counts(item) == collect_counts(
            await api.get_json("/measures", since=item["start"], until=item["end"])
        )
        assert collect_counts(item)


@pytest.mark.parametrize(
    ("zone", "day", "expected_hours"),
    [
        ("Europe/Berlin", "2026-03-29", [1] * 23),
        ("Europe/Berlin", "2026-10-25", [1] * 25),
        ("America/Santiago", "2026-09-06", [1] * 23),
        ("Australia/Lord_Howe", "2026-10-04", [1, 1, 0.5, *[1] * 21]),
        ("Australia/Lord_Howe", "2026-04-05", [1, 1.5, *[1] * 22]),
    ],
)
def test_periods_follow_utc_offset_changes(zone, day, expected_hours):
    noon = datetime.fromisoformat(f"{day}T12:00").replace(tzinfo=ZoneInfo(zone)).astimezone(UTC)
    start, end = compute_period_boundaries(noon, noon, "day", ZoneInfo(zone))
    boundaries = compute_period_boundaries(
        start, end - timedelta(seconds=1), "hour", ZoneInfo(zone)
    )
    assert [
        (later - earlier) / timedelta(hours=1) for earlier, later in pairwise(boundaries)
    ] == expected_hours
    assert (boundaries[0], boundaries[-1]) == (start, end)


async def test_series_with_too_many_periods_is_rejected(api):
    response = await api.get("/measures/series?interval=hour&since=1990-01-01")
    assert "10,000 periods" in assert_problem(response, 422)


@pytest.mark.parametrize(
    ("by", "expected_values"),
    [
        ("workspace", {"one", "two"}),
        ("agent", {"ada", "bo", "editor", None}),
        ("artifact_kind", {"sim_note", "sim_agenda", None}),
        ("label:release", {"v:0", "v:1", None}),
    ],
)
async def test_breakdown_sums_to_the_total_and_each_group_equals_its_filter(
    api, by, expected_values
):
    items = await fetch_items(api, "/measures/breakdown", by=by)
    assert {item["value"] for item in items} == expected_values
    assert sum_counts(items) == collect_counts(await api.get_json("/measures"))
    for item in items:
        value = item["value"] or ""
        filters = {"label": f"release:{value}"} if by.startswith("label") else {by: value}
        assert collect_counts(item) == collect_counts(await api.get_json("/measures", **filters))


async def test_list_lengths_equal_the_counts(api):
    async def count_listed(resource, **query):
        items = await api.list_items(f"/measures/{resource}", limit=7, window="3h", **query)
        assert len({str(item) for item in items}) == len(items) > 0
        return len(items)

    total = await api.get_json("/measures", window="3h")
    drop_off, rewrites, completion = total["drop_off"], total["rewrites"], total["completion"]
    for outcome in ("continued", "dropped", "no_reply", "unresolved_proposal"):
        assert await count_listed("threads", outcome=outcome) == drop_off[outcome]
    assert (
        await count_listed("threads", outcome="dropped", completed=True)
        == drop_off["dropped_but_completed"]
    )
    assert (
        await count_listed("threads", outcome="dropped", last_turn="completed")
        == drop_off["dropped_by_last_turn"]["completed"]
    )
    assert await count_listed("threads", completed=True) == completion["people"]["completed"]
    judge = completion["evaluators"][0]
    assert (
        await count_listed("threads", evaluator=f"{judge['name']}@{judge['version']}")
        == judge["threads"]
    )
    assert await count_listed("revisions", outcome="rewritten") == rewrites["rewritten"]
    assert await count_listed("revisions", outcome="rejected") == rewrites["rejected_proposals"]


async def test_series_is_exported_as_flat_rows_and_csv(api):
    query = {"interval": "week", "until": "2026-06-01"}
    items = await fetch_items(api, "/measures/series", **query)
    rows = await api.get_json("/measures/series/rows", **query)
    assert [row["drop_off_rate"] for row in rows] == [item["drop_off"]["rate"] for item in items]
    assert len({tuple(row) for row in rows}) == 1
    response = await api.get("/measures/series.csv", params=query)
    assert response.headers["content-type"].startswith("text/csv")
    assert list(csv.DictReader(io.StringIO(response.text))) == [
        {name: "" if value is None else str(value) for name, value in row.items()} for row in rows
    ]
