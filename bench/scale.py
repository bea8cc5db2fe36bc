"""A large load in ten rounds, to check that an envelope's cost does not grow with the database.

python -m bench.scale [WORKSPACES]

One tenant gets WORKSPACES logs of 10,000 envelopes: by default 1,000, which needs 15 GB of disk.
"""

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import batched

import psutil

from bench.harness import (
    JsonObject,
    get_memory_mb,
    measure_median_seconds,
    parse_size_argument,
    print_result,
    run_concurrently,
    run_service,
)
from bench.load_generator import post_bodies
from bench.logs import generate_log, repeat_log
from tests.harness.api import ApiClient
from tests.harness.concurrency import wait_until
from tests.harness.servers import Server
from tests.harness.simulation import Rating

ENVELOPES_PER_WORKSPACE = 10_000
ROUND_COUNT = 10
SENDER_COUNT = 2
REQUESTS_PER_ROUTE = 5
WORKSPACE_QUERIES: list[tuple[str, JsonObject]] = [
    ("/measures", {"workspace": "w0"}),
    ("/measures/series", {"workspace": "w0"}),
    ("/workspaces/w0/turns", {}),
    ("/workspaces/w0/events", {}),
    ("/scores", {"workspace": "w0"}),
]
TENANT_QUERIES: list[tuple[str, JsonObject]] = [
    ("/status", {}),
    ("/workspaces", {}),
    ("/scores", {}),
    ("/scores/aggregates", {}),
    ("/measures/threads", {"outcome": "dropped"}),
    ("/measures", {}),
    ("/measures/series", {}),
]


def get_component_cpu_seconds(server: Server) -> dict[str, float]:
    """Return the CPU time of the API, Postgres and the worker, including exited child processes.

    Unlike elapsed time, CPU time hardly depends on the machine's other load.
    """
    cpu_seconds = {"API": 0.0, "Postgres": 0.0, "worker": 0.0}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.name() == "postgres":
                component = "Postgres"
            else:
                component = "API" if process.pid == server.process.pid else "worker"
            times = process.cpu_times()
            cpu_seconds[component] += (
                times.user + times.system + times.children_user + times.children_system
            )
    return cpu_seconds


def get_cpu_seconds_since(server: Server, initial: dict[str, float]) -> dict[str, float]:
    """Return the CPU time that each component has used since the snapshot `initial`."""
    return {
        component: max(seconds - initial[component], 0)
        for component, seconds in get_component_cpu_seconds(server).items()
    }


async def is_caught_up(api: ApiClient) -> bool:
    """Return whether every follower has processed every stored envelope."""
    status = await api.get_json("/status")
    return not any(follower["envelopes"] for follower in status["followers"])


async def benchmark_round(
    server: Server, api: ApiClient, envelopes: Sequence[JsonObject], workspace_count: int
) -> float:
    """Append `envelopes` to each workspace, print the rates, and return the total CPU seconds."""
    template = json.dumps(envelopes).encode()

    async def send_batches(sender_index: int) -> None:
        for index in range(sender_index, workspace_count, SENDER_COUNT):
            body = template.replace(b'_0"', b'_%d"' % index).replace(b'"w0"', b'"w%d"' % index)
            await post_bodies(server.port, f"/workspaces/w{index}/events", api.key, [body])

    initial_cpu_seconds = get_component_cpu_seconds(server)
    start_time = time.perf_counter()
    await run_concurrently(SENDER_COUNT, send_batches)
    store_seconds = time.perf_counter() - start_time
    await wait_until(lambda: is_caught_up(api), timeout=3600)
    follow_seconds = time.perf_counter() - start_time
    cpu_seconds = get_cpu_seconds_since(server, initial_cpu_seconds)

    [(database_bytes,)] = await server.fetch_rows("SELECT pg_database_size(current_database())")
    envelope_count = len(envelopes) * workspace_count
    cpu_per_envelope = ", ".join(
        f"{component} {seconds / envelope_count * 1e6:.0f}"
        for component, seconds in cpu_seconds.items()
    )
    print(
        f"{envelopes[-1]['seq'] * workspace_count:,} envelopes: "
        f"stored {envelope_count / store_seconds:,.0f} a second, "
        f"followed {envelope_count / follow_seconds:,.0f}; "
        f"CPU microseconds each: {cpu_per_envelope}; "
        f"{database_bytes / 2**30:.1f} GB on disk, {get_memory_mb(server):.0f} MB of memory",
        flush=True,
    )
    return sum(cpu_seconds.values())


async def benchmark_queries(server: Server, api: ApiClient) -> None:
    """Print the median latency and mean CPU time of each workspace and tenant query."""

    async def send_query(path: str, params: JsonObject, index: int) -> None:
        # The measures are cached by their parameters, so each request has a different window.
        window = {"window": 3601 + index} if path.startswith("/measures") else {}
        await api.get_json(path, **params, **window)

    for path, params in WORKSPACE_QUERIES + TENANT_QUERIES:
        initial_cpu_seconds = get_component_cpu_seconds(server)
        seconds = await measure_median_seconds(
            partial(send_query, path, params), REQUESTS_PER_ROUTE
        )
        cpu_seconds = sum(get_cpu_seconds_since(server, initial_cpu_seconds).values())
        cpu_ms = cpu_seconds / REQUESTS_PER_ROUTE * 1000
        print(f"  GET {path} {params or ''}: {seconds * 1000:.0f} ms, CPU {cpu_ms:.0f} ms")


async def run_benchmarks(server: Server, workspace_count: int) -> None:
    """Load `workspace_count` workspaces in rounds, and compare the last round with the first."""
    log = (await generate_log(ENVELOPES_PER_WORKSPACE))[:ENVELOPES_PER_WORKSPACE]
    rounds = batched(repeat_log(log, range(1), "w0"), ENVELOPES_PER_WORKSPACE // ROUND_COUNT)
    round_cpu_seconds = []
    async with server.create_client("large") as api:
        await api.register_feedback_types(Rating)
        for round_number, envelopes in enumerate(rounds, start=1):
            round_cpu_seconds.append(await benchmark_round(server, api, envelopes, workspace_count))
            if round_number in (1, ROUND_COUNT):
                await benchmark_queries(server, api)
    first_seconds, last_seconds = round_cpu_seconds[0], round_cpu_seconds[-1]
    details = f"{last_seconds:.0f} s, the first {first_seconds:.0f} s"
    print_result("CPU time of the last tenth", details, last_seconds / first_seconds, at_most=1.5)


if __name__ == "__main__":
    with run_service() as server:
        asyncio.run(run_benchmarks(server, parse_size_argument(default=1000)))
