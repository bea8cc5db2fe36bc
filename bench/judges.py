"""The call rate of model judges, API latency during a training, and the scaling of measurements.

python -m bench.judges
"""

import asyncio
import statistics
import subprocess
import sys
import time
from collections.abc import Generator
from contextlib import contextmanager
from typing import NamedTuple

import psutil

from bench.harness import JsonObject, get_cpu_seconds, measure_seconds, print_result, run_service
from tests.harness.api import ApiClient
from tests.harness.servers import Server
from tests.judges.helpers import (
    GOOD_VERDICT,
    QUALITY_TYPE,
    define_decision_judge,
    define_expression_judge,
    define_llm_judge,
    import_examples,
    save_judge,
)
from tests.stubs.models import API_KEY, build_model_config

MODEL_LATENCY_SECONDS = 0.2
CONCURRENCY = 64
CALL_COUNT = 6400
SMALL_EXAMPLE_COUNT = 5000
LARGE_EXAMPLE_COUNT = 50_000
LATENCY_SAMPLE_SECONDS = 8
"""Long enough to include the start of a training's process."""
LONG_REPLY = "The ferry leaves at nine, and the museum by the harbour opens an hour later. " * 25


class JobCost(NamedTuple):
    """The elapsed time of a job, and the CPU time that the worker used during it."""

    wall_seconds: float
    cpu_seconds: float


@contextmanager
def run_model_stub(latency_seconds: float) -> Generator[str]:
    """Run the model stub in a subprocess, and yield its URL."""
    command = [sys.executable, "-m", "tests.stubs.models", "0", str(latency_seconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().strip()
        finally:
            process.kill()


async def create_dataset(
    api: ApiClient, name: str, example_count: int, reply: str = LONG_REPLY
) -> None:
    """Import the dataset `name`, with `example_count` labelled examples that contain `reply`."""
    examples = [
        (
            {"number": index, "reply": reply},
            GOOD_VERDICT | {"rating": 1 + index % 5, "correct": index % 3 > 0},
        )
        for index in range(example_count)
    ]
    await import_examples(api, examples, name)


async def time_measurement(
    server: Server, api: ApiClient, judge_name: str, request: JsonObject
) -> JobCost:
    """Run a measurement job for the judge `judge_name`, and return its cost."""
    children = psutil.Process(server.process.pid).children()
    [worker] = [child for child in children if "worker" in child.cmdline()]
    start_time = time.perf_counter()
    initial_cpu_seconds = get_cpu_seconds(worker)
    job = await api.run_job(f"/judges/{judge_name}/measurements", request)
    assert not job["result"]["errors"], job
    return JobCost(time.perf_counter() - start_time, get_cpu_seconds(worker) - initial_cpu_seconds)


async def benchmark_call_rate(server: Server, api: ApiClient) -> None:
    """Compare each model judge's call rate with the ideal rate for the latency and concurrency."""
    await save_judge(api, define_llm_judge("slow"), "slow")
    await save_judge(api, define_decision_judge("jev"), "jev")
    await create_dataset(api, "warm-up", CONCURRENCY)
    await create_dataset(api, "calls", CALL_COUNT)
    ideal_rate = CONCURRENCY / MODEL_LATENCY_SECONDS
    for title, judge_name, budget in [
        ("An llm judge", "slow", None),
        ("An llm judge under max_cost", "slow", {"max_cost": 1000}),
        ("A decision judge", "jev", None),
    ]:
        await time_measurement(server, api, judge_name, {"dataset": "warm-up"})
        request = {"dataset": "calls", "concurrency": CONCURRENCY, "budget": budget}
        cost = await time_measurement(server, api, judge_name, request)
        rate = CALL_COUNT / cost.wall_seconds
        print_result(
            f"{title}, {CONCURRENCY} calls at a time, of the ideal rate",
            f"{rate:.0f} calls/s, {cost.cpu_seconds / CALL_COUNT * 1000:.1f} ms of CPU each",
            rate / ideal_rate,
            at_least=0.9,
        )


async def measure_read_latency(api: ApiClient) -> float:
    """Return the median latency of sequential reads during `LATENCY_SAMPLE_SECONDS`."""
    deadline = time.monotonic() + LATENCY_SAMPLE_SECONDS
    latencies = []
    while time.monotonic() < deadline:
        latencies.append(await measure_seconds(api.get_json("/judges/slow")))
    return statistics.median(latencies)


async def benchmark_latency_during_training(api: ApiClient) -> None:
    """Compare read latency during a training with that of an idle service."""
    idle_seconds = await measure_read_latency(api)
    job = await api.request_json("POST", "/judges/slow/trainings", {"dataset": "calls"})
    busy_seconds = max(await measure_read_latency(api), await measure_read_latency(api))
    job = await api.request_json("POST", f"/jobs/{job['id']}/cancel")
    assert job["status"] == "cancelled" and job["progress"]["done"], job
    print_result(
        "A read during a training, against an idle service",
        f"{busy_seconds * 1000:.2f} ms against {idle_seconds * 1000:.2f} ms",
        busy_seconds / idle_seconds,
        at_most=1.25,
    )


async def benchmark_measurement_scaling(server: Server, api: ApiClient) -> None:
    """Compare the duration of an expression judge's measurement at two dataset sizes."""
    await save_judge(api, define_expression_judge("1 + number % 4", "number % 2 == 0"), "free")
    await create_dataset(api, "small", SMALL_EXAMPLE_COUNT, reply="Yes.")
    small = await time_measurement(server, api, "free", {"dataset": "small"})
    await create_dataset(api, "large", LARGE_EXAMPLE_COUNT, reply="Yes.")
    large = await time_measurement(server, api, "free", {"dataset": "large"})
    print_result(
        f"Measuring {LARGE_EXAMPLE_COUNT:,} examples, against {SMALL_EXAMPLE_COUNT:,}",
        f"{large.wall_seconds:.1f} s against {small.wall_seconds:.1f} s",
        large.wall_seconds / small.wall_seconds,
        at_most=12,
    )


async def run_benchmarks(server: Server) -> None:
    """Run this module's benchmarks in a new tenant."""
    async with server.create_client() as api:
        await api.request_json("PUT", "/feedback-types/quality", QUALITY_TYPE)
        await benchmark_call_rate(server, api)
        await benchmark_latency_during_training(api)
        await benchmark_measurement_scaling(server, api)


if __name__ == "__main__":
    with run_model_stub(MODEL_LATENCY_SECONDS) as url:
        config = build_model_config(url, "slow") + build_model_config(url, "jev", "typesafe")
        with run_service(config=config, env={"STUB_KEY": API_KEY}) as server:
            asyncio.run(run_benchmarks(server))
