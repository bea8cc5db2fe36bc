"""Experiment throughput, and how memory and comparison time scale with the number of items.

python -m bench.experiments [ITEMS]

ITEMS is the size of the largest experiment, 100,000 by default.
"""

import asyncio
import subprocess
import sys
import time
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any, NamedTuple

import uvicorn
from starlette.types import Receive, Scope, Send

from app.demo.agent import ARTIFACT_TYPES, create_planner
from bench.harness import (
    JsonObject,
    get_memory_mb,
    load_log,
    measure_seconds,
    parse_size_argument,
    print_result,
    run_service,
)
from evalr_connector.protocol import EndpointListing, ReplayCall, ReplaySeed, ServedCandidate
from evalr_connector.replays import Candidate, replay
from tests.experiments.helpers import QUALITY_TYPE, save_expression_judge
from tests.harness.api import ApiClient
from tests.harness.endpoints import ENDPOINT_ENV, build_endpoint_config
from tests.harness.servers import Server, find_free_port
from tests.harness.simulation import read_wire_log, simulate_workspace

ENVELOPE_COUNT = 14_000
SMALL_ITEM_COUNT = 1000
MAX_REPETITIONS = 100
TARGET_ITEMS_PER_SECOND = 500
REPLAY_COUNT = 2000
REPLAY_CONCURRENCY = 32
REPLAY_LATENCY_SECONDS = 0.2
RECORDED_CANDIDATE = {"kind": "recorded"}
REMOTE_CANDIDATE = {"kind": "remote", "endpoint": "app", "name": "slow"}


class ExperimentRun(NamedTuple):
    """The measurements of one finished experiment."""

    experiment_id: str
    item_count: int
    completed_count: int
    seconds: float
    peak_memory_mb: float


async def serve_candidate_stub(port: int) -> None:
    """Serve an endpoint that returns one precomputed replay after `REPLAY_LATENCY_SECONDS`.

    The stub runs no agent for a request, so that the benchmark measures only the service.
    """
    call = ReplayCall(example_id="e", seed=ReplaySeed(prompt="Plan 3 days in Lisbon"))
    reply = await replay(Candidate(create_planner(), app=None, types=ARTIFACT_TYPES), call)
    listing = EndpointListing(judges=[], candidates=[ServedCandidate(name="slow")])
    body_by_method = {
        "POST": reply.model_dump_json().encode(),
        "GET": listing.model_dump_json().encode(),
    }

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        while (await receive()).get("more_body"):
            pass
        await asyncio.sleep(REPLAY_LATENCY_SECONDS if scope["method"] == "POST" else 0)
        body = body_by_method[scope["method"]]
        headers = [(b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    config = uvicorn.Config(
        handle_request, port=port, lifespan="off", log_config=None, access_log=False
    )
    config.load()
    print("ready", flush=True)
    await uvicorn.Server(config).serve()


@contextmanager
def run_candidate_stub() -> Generator[str]:
    """Run `serve_candidate_stub` in a subprocess, and yield its URL."""
    port = find_free_port()
    command = [sys.executable, "-m", "bench.experiments", "serve", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout and process.stdout.readline()
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


async def measure_experiment(
    server: Server, api: ApiClient, candidate: JsonObject, item_count: int, **fields: Any
) -> ExperimentRun:
    """Run an experiment with as many repetitions as give about `item_count` items."""
    dataset = await api.get_json("/datasets/turns")
    request = {
        "name": "bench",
        "dataset": "turns",
        "candidate": candidate,
        "judges": ["echo"],
        "repetitions": min(max(round(item_count / dataset["examples"]), 1), MAX_REPETITIONS),
        **fields,
    }
    start_time = time.perf_counter()
    peak_memory_mb = 0.0
    job = await api.request_json("POST", "/experiments", request)
    while not job["ended_at"]:
        job = await api.get_json(f"/jobs/{job['id']}", wait=0.5)
        peak_memory_mb = max(peak_memory_mb, get_memory_mb(server))
    result = job["result"]
    assert job["status"] == "succeeded" and not result["unscored"], job
    return ExperimentRun(
        experiment_id=result["id"],
        item_count=result["total"],
        completed_count=result["counts"]["completed"],
        seconds=time.perf_counter() - start_time,
        peak_memory_mb=peak_memory_mb,
    )


async def benchmark_remote_candidate(server: Server, api: ApiClient) -> None:
    """Compare the replay rate with the ideal rate for the stub's latency and the concurrency."""
    run = await measure_experiment(
        server, api, REMOTE_CANDIDATE, REPLAY_COUNT, concurrency=REPLAY_CONCURRENCY
    )
    rate = run.completed_count / run.seconds
    ideal_rate = REPLAY_CONCURRENCY / REPLAY_LATENCY_SECONDS
    details = f"{rate:.0f} replays a second, {REPLAY_CONCURRENCY} at a time"
    print_result("Share of the ideal rate", details, rate / ideal_rate, at_least=0.9)


async def benchmark_comparison(api: ApiClient, small: ExperimentRun, large: ExperimentRun) -> None:
    """Compare the time per item of a large experiment's comparison with a small one's."""

    async def measure_comparison(run: ExperimentRun) -> float:
        path = f"/experiments/{run.experiment_id}/comparison"
        return await measure_seconds(api.get_json(path, baseline=small.experiment_id))

    await measure_comparison(small)  # Warm-up: the first request imports libraries.
    small_seconds = await measure_comparison(small)
    large_seconds = await measure_comparison(large)
    print_result(
        "Comparison time per item",
        f"{small_seconds:.2f} s for {small.item_count:,}, "
        f"{large_seconds:.2f} s for {large.item_count:,}",
        (large_seconds / large.item_count) / (small_seconds / small.item_count),
        at_most=1,
    )


async def run_benchmarks(server: Server, large_item_count: int) -> None:
    """Run this module's benchmarks on a dataset of simulated turns."""
    async with server.create_client() as api:
        await load_log(api, await read_wire_log(await simulate_workspace(ENVELOPE_COUNT, seed=7)))
        await api.run_job("/datasets", {"name": "turns", "input": "turn"})
        await api.request_json("PUT", "/feedback-types/quality", QUALITY_TYPE)
        await save_expression_judge(api, rating="size(tool_calls) > 0 ? 5 : 1")

        small = await measure_experiment(server, api, RECORDED_CANDIDATE, SMALL_ITEM_COUNT)
        large = await measure_experiment(server, api, RECORDED_CANDIDATE, large_item_count)
        rate = large.item_count / large.seconds
        print_result(
            f"The recorded candidate, against {TARGET_ITEMS_PER_SECOND} a second",
            f"{rate:,.0f} items a second over {large.item_count:,}",
            rate / TARGET_ITEMS_PER_SECOND,
            at_least=1,
        )
        details = ", ".join(
            f"{run.peak_memory_mb:.0f} MB at {run.item_count:,}" for run in (small, large)
        )
        print_result("Memory", details, large.peak_memory_mb / small.peak_memory_mb, at_most=1.15)
        await benchmark_remote_candidate(server, api)
        await benchmark_comparison(api, small, large)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        asyncio.run(serve_candidate_stub(int(sys.argv[2])))
    else:
        with (
            run_candidate_stub() as url,
            run_service(config=build_endpoint_config("app", url), env=ENDPOINT_ENV) as server,
        ):
            asyncio.run(run_benchmarks(server, parse_size_argument(default=100_000)))
