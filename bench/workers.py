"""Verdicts per second with 1, 2 and 4 workers, when model latency is the bottleneck.

python -m bench.workers
"""

import asyncio
import time
from datetime import UTC, datetime

from bench.harness import load_log, print_result, run_service
from bench.logs import generate_log, repeat_log
from tests.harness.api import ApiClient
from tests.harness.concurrency import wait_until
from tests.harness.servers import Server
from tests.harness.simulation import Rating
from tests.stubs.models import ModelStub, Reply

WORKER_COUNTS = (1, 2, 4)
MODEL_LATENCY_SECONDS = 2.0
CONCURRENCY_PER_WORKER = 32
SAMPLE_SECONDS = 16


async def measure_verdict_rate(api: ApiClient, stub: ModelStub, worker_count: int) -> float:
    """Return the verdicts per second, once all `worker_count` workers are calling the model."""

    async def get_judged_count() -> int:
        return (await api.get_json("/rules/r"))["counts"]["judged"]

    await wait_until(lambda: len(stub.in_flight) > (worker_count - 0.5) * CONCURRENCY_PER_WORKER)
    await asyncio.sleep(2 * MODEL_LATENCY_SECONDS)
    initial_count = await get_judged_count()
    start_time = time.perf_counter()
    await asyncio.sleep(SAMPLE_SECONDS)
    return (await get_judged_count() - initial_count) / (time.perf_counter() - start_time)


async def run_benchmarks(server: Server, stub: ModelStub) -> None:
    """Queue a backlog of turns for a rule, and compare each worker count's rate with one's."""
    log = await generate_log(2000)
    workers = [server.start_worker()]
    async with server.create_client() as api:
        await api.register_feedback_types(Rating)
        judge = {"kind": "llm", "feedback_type": "rating", "input": "turn", "model": "slow"}
        await api.request_json("PUT", "/judges/j", judge)
        await api.request_json("PUT", "/rules/r", {"judges": ["j"], "budget": {"max_cost": 1000}})
        now = datetime.now(UTC).isoformat()
        await load_log(api, (envelope | {"ts": now} for envelope in repeat_log(log, range(40))))
        rate_by_worker_count = {}
        for worker_count in WORKER_COUNTS:
            workers += [server.start_worker() for _ in range(worker_count - len(workers))]
            rate = await measure_verdict_rate(api, stub, worker_count)
            rate_by_worker_count[worker_count] = rate
            print_result(
                f"Workers: {worker_count}",
                f"{rate:.1f} verdicts a second",
                rate / rate_by_worker_count[1],
                at_least=0.85 * worker_count,
            )


if __name__ == "__main__":
    with ModelStub(lambda _: Reply(delay=MODEL_LATENCY_SECONDS)) as stub:
        config = stub.build_config("slow", max_concurrency=CONCURRENCY_PER_WORKER)
        with run_service(config=config, env=stub.env, with_worker=False) as server:
            asyncio.run(run_benchmarks(server, stub))
