"""Ingest throughput compared with a bare route, while the worker runs its followers.

python -m bench.ingest [COPIES]

The large workspace has COPIES times 10,000 envelopes. The default is 100, and the minimum 10.
"""

import asyncio
import statistics
import subprocess
import sys
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager

import httpx

from bench.harness import (
    BATCH_SIZE,
    JsonObject,
    encode_batches,
    get_memory_mb,
    load_log,
    measure_seconds,
    parse_size_argument,
    print_result,
    run_concurrently,
    run_service,
    wait_for_measures,
)
from bench.load_generator import WEBHOOK_PATH, build_webhook_bodies, post_bodies
from bench.logs import generate_log, repeat_log
from tests.harness.api import ApiClient
from tests.harness.concurrency import wait_until
from tests.harness.servers import Server, find_free_port

ENVELOPE_COUNT = 10_000
CONNECTION_COUNT = 16


@asynccontextmanager
async def run_bare_route(server: Server) -> AsyncGenerator[int]:
    """Run `bench.bare_route` on the database of `server`, and yield its port."""
    port = find_free_port()

    async def is_listening(client: httpx.AsyncClient) -> bool:
        try:
            await client.get(f"http://127.0.0.1:{port}/")
        except httpx.TransportError:
            return False
        return True

    arguments = ["-m", "uvicorn", "bench.bare_route:app", f"--port={port}", "--log-level=error"]
    process = await asyncio.to_thread(
        subprocess.Popen, [sys.executable, *arguments], env=server.env
    )
    try:
        async with httpx.AsyncClient() as client:
            await wait_until(lambda: is_listening(client))
        yield port
    finally:
        process.terminate()
        process.wait()


async def print_follower_lag(api: ApiClient) -> None:
    """Wait until the measures include every stored envelope, and print how long that took."""
    print(f"  the measures caught up {await measure_seconds(wait_for_measures(api)):.1f} s later")


async def benchmark_webhook_rate(
    server: Server, api: ApiClient, bare_port: int, log: list[JsonObject]
) -> None:
    """Compare the rate of concurrent webhooks with the bare route's, one workspace a connection."""
    bodies_by_connection = [
        list(build_webhook_bodies(log[:4000], f"live-{index}")) for index in range(CONNECTION_COUNT)
    ]

    async def post_to_bare_route(index: int) -> None:
        await post_bodies(bare_port, f"/{index}", "", bodies_by_connection[index])

    async def post_to_service(index: int) -> None:
        await post_bodies(server.port, WEBHOOK_PATH, api.key, bodies_by_connection[index])

    webhook_count = sum(map(len, bodies_by_connection))
    bare_seconds = await measure_seconds(run_concurrently(CONNECTION_COUNT, post_to_bare_route))
    service_seconds = await measure_seconds(run_concurrently(CONNECTION_COUNT, post_to_service))
    print_result(
        f"Webhooks, {CONNECTION_COUNT} at a time",
        f"{webhook_count / service_seconds:,.0f} a second, "
        f"the bare route {webhook_count / bare_seconds:,.0f}",
        bare_seconds / service_seconds,
        at_least=0.25,
    )
    await print_follower_lag(api)


async def benchmark_history_rate(
    server: Server, api: ApiClient, bare_port: int, log: list[JsonObject], copy_count: int
) -> None:
    """Send `copy_count` copies of `log` in batches, and compare the rate with the bare route's."""
    bodies = list(encode_batches(repeat_log(log, range(copy_count))))
    envelope_count = copy_count * len(log)
    bare_seconds = await measure_seconds(post_bodies(bare_port, "/100", "", bodies))
    service_seconds = await measure_seconds(
        post_bodies(server.port, "/workspaces/w/events", api.key, bodies)
    )
    print_result(
        f"History, in batches of {BATCH_SIZE:,}",
        f"{envelope_count / service_seconds:,.0f} envelopes a second, "
        f"the bare route {envelope_count / bare_seconds:,.0f}",
        bare_seconds / service_seconds,
        at_least=0.25,
    )
    await print_follower_lag(api)


async def benchmark_scaling(
    server: Server, api: ApiClient, log: list[JsonObject], copy_indexes: range
) -> None:
    """Append more copies of `log`, and measure the effect on memory and on webhook latency."""

    async def measure_webhook_latency(workspace_id: str, copy_index: int) -> float:
        envelopes = list(repeat_log(log, range(copy_index, copy_index + 1)))[:3000]
        bodies = build_webhook_bodies(envelopes, workspace_id)
        return statistics.median(
            await post_bodies(server.port, WEBHOOK_PATH, api.key, bodies, delay_seconds=0.02)
        )

    initial_memory_mb = get_memory_mb(server)
    await load_log(api, repeat_log(log, copy_indexes))
    memory_mb = get_memory_mb(server)
    print_result(
        "Memory",
        f"{memory_mb:.0f} MB at {copy_indexes.stop * len(log):,} envelopes, "
        f"{initial_memory_mb:.0f} MB at a tenth",
        memory_mb / initial_memory_mb,
        at_most=1.25,
    )
    new_seconds = await measure_webhook_latency("new", 0)
    large_seconds = await measure_webhook_latency("w", copy_indexes.stop)
    details = (
        f"{large_seconds * 1000:.1f} ms in that workspace, {new_seconds * 1000:.1f} ms in a new one"
    )
    print_result("One webhook", details, large_seconds / new_seconds, at_most=1.25)


async def run_benchmarks(server: Server, copy_count: int) -> None:
    """Run this module's benchmarks, ending with `copy_count` copies of a log in one workspace."""
    log = await generate_log(ENVELOPE_COUNT)
    initial_copy_count = copy_count // 10
    async with server.create_client() as api, run_bare_route(server) as bare_port:
        await benchmark_webhook_rate(server, api, bare_port, log)
        await benchmark_history_rate(server, api, bare_port, log, initial_copy_count)
        await benchmark_scaling(server, api, log, range(initial_copy_count, copy_count))


if __name__ == "__main__":
    with run_service() as server:
        asyncio.run(run_benchmarks(server, parse_size_argument(default=100)))
