"""Throughput and latency from a webhook to its verdict, with an expression judge and one worker.

python -m bench.rules [COPIES]

The large workspace is COPIES times the small one: by default 100, for 1,000,000 envelopes.
"""

import asyncio
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import NamedTuple

from bench.harness import (
    JsonObject,
    compute_p95,
    load_log,
    measure_seconds,
    parse_size_argument,
    print_result,
    run_service,
)
from bench.load_generator import WEBHOOK_PATH, build_webhook_bodies, post_bodies
from bench.logs import generate_log, repeat_log
from tests.harness.api import ApiClient
from tests.harness.servers import Server
from tests.harness.simulation import Rating

ENVELOPE_COUNT = 10_000
THROUGHPUT_TURN_COUNT = 2000
LATENCY_TURN_COUNT = 100
TARGET_TURNS_PER_SECOND = 300
TARGET_P95_SECONDS = 0.1


class RuleResult(NamedTuple):
    """The throughput and latency of a rule in one workspace."""

    turns_per_second: float
    p95_seconds: float


def get_current_position() -> int:
    """Return a feed cursor for the present, since a new `position` is at least the time in µs."""
    return time.time_ns() // 1000


async def wait_for_verdicts(
    api: ApiClient, workspace_id: str, cursor: int, verdict_count: int
) -> int:
    """Wait for `verdict_count` verdicts after `cursor`, and return the last one's `position`."""
    path = f"/workspaces/{workspace_id}/verdicts"
    while verdict_count:
        verdicts = (await api.get_json(path, cursor=cursor, wait=60, limit=1000))["items"]
        assert verdicts, f"No verdict arrived within 60 s; {verdict_count} are missing"
        cursor = verdicts[-1]["position"]
        verdict_count -= len(verdicts)
    return cursor


async def measure_throughput(
    server: Server, api: ApiClient, workspace_id: str, webhooks: Iterator[bytes]
) -> float:
    """Return the turns judged per second while one connection sends webhooks without a delay."""
    bodies = list(islice(webhooks, THROUGHPUT_TURN_COUNT))
    cursor = get_current_position()
    seconds = await measure_seconds(
        asyncio.gather(
            post_bodies(server.port, WEBHOOK_PATH, api.key, bodies),
            wait_for_verdicts(api, workspace_id, cursor, THROUGHPUT_TURN_COUNT),
        )
    )
    return THROUGHPUT_TURN_COUNT / seconds


async def measure_p95_latency(
    server: Server, api: ApiClient, workspace_id: str, webhooks: Iterator[bytes]
) -> float:
    """Return the 95th percentile of the seconds from sending a webhook to reading its verdict."""
    cursor = get_current_position()
    latencies = []
    for body in islice(webhooks, LATENCY_TURN_COUNT):
        await asyncio.sleep(0.05)
        start_time = time.perf_counter()
        await post_bodies(server.port, WEBHOOK_PATH, api.key, [body])
        cursor = await wait_for_verdicts(api, workspace_id, cursor, 1)
        latencies.append(time.perf_counter() - start_time)
    return compute_p95(latencies)


async def benchmark_workspace(
    server: Server, api: ApiClient, workspace_id: str, log: list[JsonObject], copy_count: int
) -> RuleResult:
    """Load `copy_count` copies of `log`, create a rule, and measure it on further turns."""
    await load_log(api, repeat_log(log, range(copy_count), workspace_id), workspace_id)
    rule = {
        "judges": ["j"],
        "workspaces": [workspace_id],
        "outcomes": ["completed", "failed", "stopped"],
    }
    creation_seconds = await measure_seconds(
        api.request_json("PUT", f"/rules/{workspace_id}", rule)
    )
    live_envelopes = (
        envelope | {"ts": datetime.now(UTC).isoformat()}
        for envelope in repeat_log(log, range(copy_count, copy_count + 10), workspace_id)
    )
    webhooks = build_webhook_bodies(live_envelopes, workspace_id)
    rate = await measure_throughput(server, api, workspace_id, webhooks)
    p95_seconds = await measure_p95_latency(server, api, workspace_id, webhooks)

    size = f"{copy_count * len(log):,} envelopes"
    print(f"Creating a rule over {size}: {creation_seconds * 1000:.0f} ms")
    details = f"{rate:.0f} a second"
    print_result(f"Turns, {size}", details, rate / TARGET_TURNS_PER_SECOND, at_least=1)
    details = f"{p95_seconds * 1000:.0f} ms at the 95th percentile"
    print_result(f"One verdict, {size}", details, p95_seconds / TARGET_P95_SECONDS, at_most=1)
    return RuleResult(rate, p95_seconds)


async def run_benchmarks(server: Server, copy_count: int) -> None:
    """Compare a rule in a small workspace with one in a workspace `copy_count` times as large."""
    log = await generate_log(ENVELOPE_COUNT)
    async with server.create_client() as api:
        await api.register_feedback_types(Rating)
        judge = {
            "kind": "expression",
            "feedback_type": "rating",
            "input": "turn",
            "fields": {"stars": "size(reply) % 5 + 1"},
        }
        await api.request_json("PUT", "/judges/j", judge)
        small = await benchmark_workspace(server, api, "small", log, 1)
        large = await benchmark_workspace(server, api, "large", log, copy_count)
    details = "large against small"
    ratio = large.turns_per_second / small.turns_per_second
    print_result("Turns a second", details, ratio, at_least=0.8)
    print_result("One verdict", details, large.p95_seconds / small.p95_seconds, at_most=1.25)


if __name__ == "__main__":
    with run_service() as server:
        asyncio.run(run_benchmarks(server, parse_size_argument(default=100)))
