"""Shared by all benchmarks: a service with default settings, log loading, timing and reporting."""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any

import psutil

from app.db.embedded import run_embedded_postgres
from tests.harness.api import ApiClient
from tests.harness.servers import Server

type JsonObject = dict[str, Any]

BATCH_SIZE = 5000
MEGABYTE = 2**20


def parse_size_argument(default: int) -> int:
    """Return the first command-line argument as an integer, or `default` if there is none."""
    return int(sys.argv[1]) if len(sys.argv) > 1 else default


@contextmanager
def run_service(**server_options: Any) -> Generator[Server]:
    """Run `evalr-server serve` on a new embedded Postgres. `server_options` go to `Server`."""
    with (
        tempfile.TemporaryDirectory() as directory,
        run_embedded_postgres(Path(directory, "data")) as database_url,
    ):
        server = Server(Path(directory), database_url, **server_options)
        try:
            yield server.start()
        finally:
            server.stop()


def encode_batches(log: Iterable[JsonObject]) -> Iterator[bytes]:
    """Yield `log` as JSON arrays of up to `BATCH_SIZE` envelopes."""
    return (json.dumps(batch).encode() for batch in batched(log, BATCH_SIZE))


async def load_log(api: ApiClient, log: Iterable[JsonObject], workspace_id: str = "w") -> None:
    """Send `log` to the service, and wait until the measures include it."""
    for body in encode_batches(log):
        (await api.post(f"/workspaces/{workspace_id}/events", content=body)).raise_for_status()
    await wait_for_measures(api)


async def wait_for_measures(api: ApiClient) -> None:
    """Wait until the measures include every stored envelope."""
    while not (await api.get_json("/measures", wait=300))["settled"]:
        pass


async def measure_seconds(operation: Awaitable[object]) -> float:
    """Await `operation` and return the elapsed seconds."""
    start_time = time.perf_counter()
    await operation
    return time.perf_counter() - start_time


async def measure_median_seconds(
    operation: Callable[[int], Awaitable[object]], call_count: int = 21
) -> float:
    """Return the median duration of `call_count` sequential calls to `operation`.

    Each call receives its index, with which it can vary its request to avoid a cache.
    """
    durations = [await measure_seconds(operation(index)) for index in range(call_count)]
    return statistics.median(durations)


async def measure_uncached_seconds(api: ApiClient, path: str, **params: Any) -> float:
    """Return the median latency of a measures route, with a different `window` in each request."""
    return await measure_median_seconds(
        lambda index: api.get_json(path, window=3601 + index, **params)
    )


def compute_p95(values: list[float]) -> float:
    """Return the 95th percentile of `values`."""
    return statistics.quantiles(values, n=20)[-1]


async def run_concurrently(task_count: int, operation: Callable[[int], Awaitable[object]]) -> None:
    """Run `operation(index)` concurrently for each index below `task_count`."""
    await asyncio.gather(*map(operation, range(task_count)))


def get_memory_mb(server: Server) -> float:
    """Return the resident memory of the API process and its direct children, without Postgres."""
    api_process = psutil.Process(server.process.pid)
    processes = [api_process, *api_process.children()]
    return sum(process.memory_info().rss for process in processes) / MEGABYTE


def get_cpu_seconds(process: psutil.Process) -> float:
    """Return the user and system CPU time of `process`, excluding its children."""
    cpu_times = process.cpu_times()
    return cpu_times.user + cpu_times.system


def print_result(
    title: str, details: str, ratio: float, *, at_least: float = 0, at_most: float = 0
) -> None:
    """Print `ratio` and whether it meets its target, which is either `at_least` or `at_most`."""
    is_met = ratio <= at_most if at_most else ratio >= at_least
    target = f"at most {at_most:g}" if at_most else f"at least {at_least:g}"
    outcome = "met" if is_met else "MISSED"
    print(f"{title}: {details}; ratio {ratio:,.2f}, target {target}: {outcome}")
