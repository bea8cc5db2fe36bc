"""Score queries and mirroring in a long log, compared with artifactr's mirror and evalr's sink.

python -m bench.scores [ENVELOPES]
"""

import asyncio
import time
from typing import Any

from artifactr.workspace import Workspace
from evalr.langfuse import LangfuseScoreSink

from app.integrations.langfuse.clients import create_sdk_client
from bench.harness import (
    load_log,
    measure_median_seconds,
    measure_seconds,
    parse_size_argument,
    print_result,
    run_service,
)
from bench.logs import generate_workspace, repeat_log
from tests.harness.api import ApiClient
from tests.harness.servers import Server
from tests.harness.simulation import Rating, read_wire_log
from tests.scores.helpers import compute_mirror_scores, fetch_aggregates, wait_until_delivered
from tests.stubs.langfuse import run_langfuse_stub

SMALL_ENVELOPE_COUNT = 10_000


async def measure_query_seconds(api: ApiClient, path: str, **params: Any) -> float:
    """Return the median latency of a GET request to `path`."""
    return await measure_median_seconds(lambda _: api.get_json(path, **params), call_count=11)


async def benchmark_aggregates(api: ApiClient, workspace: Workspace, copy_count: int) -> None:
    """Compare `/scores/aggregates` with one pass of artifactr's mirror over the log.

    The mirror is timed on `workspace`, and its time is multiplied by `copy_count`.
    """
    library_seconds = copy_count * await measure_seconds(
        compute_mirror_scores(workspace, api.tenant)
    )
    score_count = sum(aggregate["n"] for aggregate in await fetch_aggregates(api))
    service_seconds = await measure_query_seconds(api, "/scores/aggregates")
    print_result(
        "Aggregates",
        f"{service_seconds * 1000:.1f} ms for {score_count:,} scores, "
        f"the mirror's pass {library_seconds:.2f} s",
        library_seconds / service_seconds,
        at_least=20,
    )


async def benchmark_query_scaling(large_api: ApiClient, small_api: ApiClient) -> None:
    """Compare the latency of score queries in the large tenant with that in the small one."""
    for title, path, params in [
        ("A page", "/scores", {}),
        ("A page of one judge", "/scores", {"name": "rating.flaw", "version": "2"}),
        ("A page of refused scores", "/scores", {"langfuse": "refused"}),
        ("A thread's aggregates", "/scores/aggregates", {"thread_id": "thread_1_0"}),
    ]:
        large_seconds = await measure_query_seconds(large_api, path, **params)
        small_seconds = await measure_query_seconds(small_api, path, **params)
        print_result(
            title,
            f"{large_seconds * 1000:.1f} ms, "
            f"in {SMALL_ENVELOPE_COUNT:,} envelopes {small_seconds * 1000:.1f} ms",
            large_seconds / small_seconds,
            at_most=3,
        )


async def benchmark_mirroring(api: ApiClient, workspace: Workspace, sdk_project: Any) -> None:
    """Compare the rate at which the service and evalr's sink send scores to Langfuse.

    The service's time runs from the outbox to Langfuse's response. The sink sends from memory, and
    does not confirm delivery.
    """
    start_time = time.perf_counter()
    job = await api.run_job("/scores/resend")
    await wait_until_delivered(api)
    service_rate = job["result"]["queued"] / (time.perf_counter() - start_time)
    scores = await compute_mirror_scores(workspace, "sdk")
    sink = LangfuseScoreSink(await create_sdk_client(sdk_project))
    sink_seconds = await measure_seconds(sink.record(scores)) + await measure_seconds(sink.flush())
    sink_rate = len(scores) / sink_seconds
    details = f"{service_rate:,.0f} scores a second, evalr's sink {sink_rate:,.0f}"
    print_result("Mirroring", details, service_rate / sink_rate, at_least=1)


async def run_benchmarks(server: Server, envelope_count: int, sdk_project: Any) -> None:
    """Run this module's benchmarks, with `envelope_count` envelopes in the large tenant."""
    workspace = await generate_workspace(SMALL_ENVELOPE_COUNT)
    log = await read_wire_log(workspace)
    large_copy_count = max(1, envelope_count // SMALL_ENVELOPE_COUNT)
    async with (
        server.create_client("large") as large_api,
        server.create_client("small") as small_api,
    ):
        for api, copy_count in ((small_api, 1), (large_api, large_copy_count)):
            await api.register_feedback_types(Rating)
            await load_log(api, repeat_log(log, range(copy_count)))
            await wait_until_delivered(api)
        await benchmark_aggregates(large_api, workspace, large_copy_count)
        await benchmark_query_scaling(large_api, small_api)
        await benchmark_mirroring(large_api, workspace, sdk_project)


if __name__ == "__main__":
    with run_langfuse_stub() as langfuse:
        projects = {tenant: langfuse.add_project(tenant) for tenant in ("sdk", "large", "small")}
        with run_service(config=langfuse.config, env=langfuse.env) as server:
            envelope_count = parse_size_argument(default=100_000)
            asyncio.run(run_benchmarks(server, envelope_count, projects["sdk"]))
