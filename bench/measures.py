"""The latency of `/measures` compared with the library's, and of the dashboard's other queries.

python -m bench.measures [ENVELOPES]

It measures at a tenth of ENVELOPES and at ENVELOPES, which is 1,000,000 by default.
"""

import asyncio
import statistics
import time
from datetime import UTC, datetime, timedelta
from typing import Any

from bench.harness import (
    JsonObject,
    compute_p95,
    load_log,
    measure_uncached_seconds,
    parse_size_argument,
    print_result,
    run_service,
)
from bench.load_generator import WEBHOOK_PATH, build_webhook_bodies, post_bodies
from bench.logs import RepeatedWorkspace, generate_workspace, repeat_log
from tests.harness.api import ApiClient
from tests.harness.measures import compute_expected_measures, select_expected_keys
from tests.harness.servers import Server
from tests.harness.simulation import read_wire_log

SMALL_COPY_COUNT = 2
LARGE_COPY_COUNT = 20
DASHBOARD_COUNT = 50
DASHBOARD_REFRESH_SECONDS = 5.0
SERIES_PARAMS = {
    "interval": "day",
    "tz": "Europe/Berlin",
    "since": "2026-03-01",
    "until": "2026-05-30",
}


async def insert_turn_labels(server: Server) -> None:
    """Insert a labelled webhook row for each turn. Posting the webhooks would take minutes."""
    await server.fetch_rows(
        """INSERT INTO webhooks (workspace, run_id, thread_id, labels)
           SELECT workspace, run_id, thread_id, json_build_object('release', (start_seq % 7)::text)
           FROM turns ON CONFLICT DO NOTHING"""
    )


async def benchmark_against_library(
    api: ApiClient, workspace: RepeatedWorkspace, target_speedup: int
) -> float:
    """Compare `/measures` with the library in result and speed, and return its median latency."""
    now = datetime.now(UTC)
    start_time = time.perf_counter()
    expected = await compute_expected_measures(
        workspace, window=timedelta(hours=1), threshold=0.2, now=now
    )
    library_seconds = time.perf_counter() - start_time
    assert select_expected_keys(await api.get_json("/measures", now=now), expected) == expected
    service_seconds = await measure_uncached_seconds(api, "/measures")
    details = f"{service_seconds * 1000:.1f} ms, the library {library_seconds:.1f} s"
    print_result("/measures", details, library_seconds / service_seconds, at_least=target_speedup)
    return service_seconds


async def benchmark_dashboard_queries(api: ApiClient, baseline_seconds: float) -> None:
    """Compare each other measures route with `baseline_seconds`, the latency of `/measures`."""

    async def benchmark_route(title: str, path: str, *, at_most: float, **params: Any) -> None:
        seconds = await measure_uncached_seconds(api, path, **params)
        print_result(title, f"{seconds * 1000:.1f} ms", seconds / baseline_seconds, at_most=at_most)

    await benchmark_route("A series of 90 days", "/measures/series", at_most=3, **SERIES_PARAMS)
    for dimension in ("workspace", "agent", "artifact_kind", "label:release"):
        title = f"A breakdown by {dimension}"
        await benchmark_route(title, "/measures/breakdown", at_most=3, by=dimension)
    await benchmark_route("A page of threads", "/measures/threads", at_most=1, outcome="dropped")
    await benchmark_route(
        "A page of revisions", "/measures/revisions", at_most=1, outcome="rewritten"
    )


async def benchmark_webhooks_under_load(
    server: Server, api: ApiClient, log: list[JsonObject]
) -> None:
    """Compare webhook latency with and without `DASHBOARD_COUNT` dashboards polling."""

    async def simulate_dashboard(index: int) -> None:
        await asyncio.sleep(index * DASHBOARD_REFRESH_SECONDS / DASHBOARD_COUNT)
        while True:
            await asyncio.gather(
                api.get_json("/measures"),
                api.get_json("/measures/series", **SERIES_PARAMS),
                asyncio.sleep(DASHBOARD_REFRESH_SECONDS),
            )

    async def measure_latencies(workspace_id: str) -> list[float]:
        bodies = build_webhook_bodies(repeat_log(log[:5000], range(1)), workspace_id)
        return await post_bodies(server.port, WEBHOOK_PATH, api.key, bodies, delay_seconds=0.025)

    idle_latencies = await measure_latencies("idle")
    tasks = [asyncio.create_task(simulate_dashboard(index)) for index in range(DASHBOARD_COUNT)]
    loaded_latencies = await measure_latencies("loaded")
    for task in tasks:
        task.cancel()
    for name, compute in (("median", statistics.median), ("95th percentile", compute_p95)):
        idle_seconds = compute(idle_latencies)
        loaded_seconds = compute(loaded_latencies)
        print_result(
            f"A webhook's {name} under {DASHBOARD_COUNT} dashboards",
            f"{loaded_seconds * 1000:.1f} ms, alone {idle_seconds * 1000:.1f} ms",
            loaded_seconds / idle_seconds,
            at_most=2,
        )


async def run_benchmarks(server: Server, envelope_count: int) -> None:
    """Run this module's benchmarks, ending with `envelope_count` envelopes in one workspace."""
    workspace = await generate_workspace(envelope_count // LARGE_COPY_COUNT)
    log = await read_wire_log(workspace)
    async with server.create_client() as api:

        async def load_and_benchmark(copy_indexes: range, target_speedup: int) -> float:
            await load_log(api, repeat_log(log, copy_indexes))
            await insert_turn_labels(server)
            all_copies = RepeatedWorkspace(workspace, repeat_log(log, range(copy_indexes.stop)))
            print(f"At {copy_indexes.stop * len(log):,} envelopes:")
            return await benchmark_against_library(api, all_copies, target_speedup)

        await load_and_benchmark(range(SMALL_COPY_COUNT), target_speedup=500)
        baseline_seconds = await load_and_benchmark(
            range(SMALL_COPY_COUNT, LARGE_COPY_COUNT), target_speedup=1000
        )
        await benchmark_dashboard_queries(api, baseline_seconds)
        await benchmark_webhooks_under_load(server, api, log)


if __name__ == "__main__":
    with run_service() as server:
        asyncio.run(run_benchmarks(server, parse_size_argument(default=1_000_000)))
