"""The cost of worst-case request bodies, compared with that of the largest realistic delivery.

python -m bench.limits

Each body goes to a new service, whose peak memory and slowest `/healthz` response are recorded.
"""

import asyncio
import gzip
import json
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import psutil

from app.log.batches import MAX_BATCH_ENVELOPES
from bench.harness import MEGABYTE, measure_seconds, print_result, run_service
from bench.logs import generate_log, repeat_log
from tests.harness.servers import Server

EVENTS_PATH = "/workspaces/w/events"
IMPORT_PATH = "/datasets/d/import?feedback_type="
SAMPLE_INTERVAL_SECONDS = 0.02
INVALID_ENVELOPE_TEMPLATE = (
    b'[{"seq": 1, "id": "e", "ts": "2026-01-01T00:00:00Z", "workspace_id": "w",'
    b' "actor": {"kind": "system"}, "event": {"type": "run_started", "message_ids": [%s1]}}]'
)


class RequestCost(NamedTuple):
    """The response status of one request, and its effect on the API process."""

    status: int
    peak_memory_mb: float
    max_health_check_seconds: float

    def __str__(self) -> str:
        return (
            f"{self.status}, {self.peak_memory_mb:,.0f} MB, "
            f"/healthz in up to {self.max_health_check_seconds:.1f} s"
        )


def generate_worst_cases() -> Iterator[tuple[str, str, bytes]]:
    """Yield the title, path and body of each worst-case request, within or beyond the limits."""
    yield "1 GB of spaces", EVENTS_PATH, gzip.compress(b" " * 2**24) * 64
    yield "40,000,000 empty lists", EVENTS_PATH, b"[%s1]" % (b"[]," * 40_000_000)
    yield "8,000,000 empty lists", EVENTS_PATH, b"[%s1]" % (b"[]," * 8_000_000)
    nested_object = b'{"a":' * 100 + b"1" + b"}" * 100 + b","
    yield "8,000,000 nested objects", EVENTS_PATH, b"[%s1]" % (nested_object * 80_000)
    yield "100,000,000 empty lines", EVENTS_PATH, b"\n" * 100_000_000
    for error_count in (16_000_000, 990_000):
        body = INVALID_ENVELOPE_TEMPLATE % (b"1," * error_count)
        yield f"an envelope with {error_count:,} errors", EVENTS_PATH, body
    yield "a NaN after 16,000,000 numbers", EVENTS_PATH, b"[%sNaN]" % (b"1," * 16_000_000)
    yield "a body with 99,000 errors", "/keys", b'{"scopes": [%s1]}' % (b"1," * 99_000)
    yield "a table of 60,000,000 cells", IMPORT_PATH, b"id;a\n" + b"1;" * 60_000_000


async def measure_request(server: Server, path: str, body: bytes) -> RequestCost:
    """Post `body` to `path`, sampling memory and `/healthz` latency until the response arrives."""
    process = psutil.Process(server.process.pid)
    memory_samples = [0]
    max_health_check_seconds = 0.0

    async def sample_memory() -> None:
        while True:
            memory_samples.append(process.memory_info().rss)
            await asyncio.sleep(SAMPLE_INTERVAL_SECONDS)

    async with server.create_client() as api:
        sampler_task = asyncio.create_task(sample_memory())
        request_task = asyncio.create_task(api.post(path, content=body))
        while not request_task.done():
            health_check_seconds = await measure_seconds(api.get("/healthz"))
            max_health_check_seconds = max(max_health_check_seconds, health_check_seconds)
            await asyncio.sleep(SAMPLE_INTERVAL_SECONDS)
        sampler_task.cancel()
        status = request_task.result().status_code
        return RequestCost(status, max(memory_samples) / MEGABYTE, max_health_check_seconds)


def measure_on_new_service(path: str, body: bytes) -> RequestCost:
    """Return the result of `measure_request` on a new service without a worker."""
    with run_service(with_worker=False) as server:
        return asyncio.run(measure_request(server, path, body))


async def build_largest_delivery() -> bytes:
    """Return a batch of simulated envelopes, three quarters of the maximum count."""
    log = await generate_log(2000)
    envelopes = islice(repeat_log(log, range(MAX_BATCH_ENVELOPES)), MAX_BATCH_ENVELOPES * 3 // 4)
    return json.dumps(list(envelopes), separators=(",", ":")).encode()


def run_benchmarks() -> None:
    """Compare each worst case's peak memory with that of the largest realistic delivery."""
    delivery = asyncio.run(build_largest_delivery())
    baseline = measure_on_new_service(EVENTS_PATH, delivery)
    print(f"A log of {len(delivery) // MEGABYTE} MB: {baseline}")
    for title, path, body in generate_worst_cases():
        cost = measure_on_new_service(path, body)
        print_result(title, str(cost), cost.peak_memory_mb / baseline.peak_memory_mb, at_most=3)


if __name__ == "__main__":
    run_benchmarks()
