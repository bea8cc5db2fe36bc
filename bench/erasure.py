"""Thread erasure in a small and a large workspace, and the cost of rebuild, reset and reload.

python -m bench.erasure [ENVELOPES]
"""

import asyncio

from bench.harness import (
    get_memory_mb,
    load_log,
    measure_median_seconds,
    measure_seconds,
    parse_size_argument,
    print_result,
    run_service,
)
from bench.logs import generate_log, repeat_log
from tests.harness.servers import Server
from tests.privacy.helpers import run_command, run_erasure

SMALL_ENVELOPE_COUNT = 2000


async def run_benchmarks(server: Server, envelope_count: int) -> None:
    """Run this module's benchmarks, with `envelope_count` envelopes in the large workspace."""
    log = await generate_log(SMALL_ENVELOPE_COUNT)
    copy_count = envelope_count // SMALL_ENVELOPE_COUNT
    first_copy = repeat_log(log, range(1))
    thread_ids = list(
        dict.fromkeys(envelope["thread_id"] for envelope in first_copy if envelope["thread_id"])
    )
    async with server.create_client() as small_api, server.create_client() as large_api:

        async def measure_large_load() -> float:
            return await measure_seconds(load_log(large_api, repeat_log(log, range(copy_count))))

        await load_log(small_api, repeat_log(log, range(1)))
        load_seconds = await measure_large_load()
        small_seconds = await measure_median_seconds(
            lambda index: run_erasure(small_api, thread_ids[index])
        )
        large_seconds = await measure_median_seconds(
            lambda index: run_erasure(large_api, thread_ids[index])
        )
        print_result(
            "Erasing a thread",
            f"{large_seconds * 1000:.0f} ms, "
            f"{small_seconds * 1000:.0f} ms in a workspace 1/{copy_count} the size",
            large_seconds / small_seconds,
            at_most=2,
        )

        def print_ratio_to_load(title: str, seconds: float, *, at_most: float) -> None:
            details = f"{seconds:.1f} s, the first load {load_seconds:.1f} s"
            print_result(title, details, seconds / load_seconds, at_most=at_most)

        seconds = await measure_seconds(
            run_command(server, "rebuild", "--tenant", large_api.tenant)
        )
        print_ratio_to_load("A rebuild", seconds, at_most=2)
        seconds = await measure_seconds(large_api.run_job("/workspaces/w/reset"))
        print_ratio_to_load("A reset", seconds, at_most=0.5)
        seconds = await measure_large_load()
        print_ratio_to_load("Reloading the log, with erased threads", seconds, at_most=1.5)
        initial_memory_mb = get_memory_mb(server)
        seconds = await measure_seconds(run_erasure(large_api))
        print_ratio_to_load("Erasing the workspace", seconds, at_most=0.5)
        memory_mb = get_memory_mb(server)
        details = f"{memory_mb:.0f} MB, {initial_memory_mb:.0f} MB before"
        print_result("Memory", details, memory_mb / initial_memory_mb, at_most=1.1)


if __name__ == "__main__":
    with run_service() as server:
        asyncio.run(run_benchmarks(server, parse_size_argument(default=200_000)))
