"""The cost of creating and labelling a review, and its effect on the latency of the measures.

python -m bench.reviews [ENVELOPES]
"""

import asyncio
import time

from bench.harness import (
    JsonObject,
    measure_median_seconds,
    measure_uncached_seconds,
    parse_size_argument,
    print_result,
    run_service,
    wait_for_measures,
)
from bench.load_generator import WEBHOOK_PATH, build_webhook_bodies, post_bodies
from bench.logs import generate_log
from bench.measures import SERIES_PARAMS
from tests.harness.api import ApiClient
from tests.harness.reviews import create_review, label_items, put_completion_judge
from tests.harness.rules import DISTANT_PAST, get_rule_counts, put_rule
from tests.harness.servers import Server

REVIEW_SIZE = 300
INITIAL_LABEL_COUNT = 200
PARAMS_BY_PATH = {"/measures": {}, "/measures/series": SERIES_PARAMS}


async def load_judged_threads(server: Server, api: ApiClient, envelope_count: int) -> int:
    """Load a simulated log, judge its threads' completion, and return how many were judged."""
    log = await generate_log(envelope_count)
    await post_bodies(server.port, WEBHOOK_PATH, api.key, build_webhook_bodies(log))
    await api.send_envelopes(log[-1000:])  # No webhook carries those after the last turn.
    await wait_for_measures(api)
    await put_completion_judge(api, completed="size(turns) > 3")
    await put_rule(api, judges=["done"], on="thread", since=DISTANT_PAST, write_back=False)
    while "queued" in (counts := await get_rule_counts(api)):  # noqa: ASYNC110
        await asyncio.sleep(1)
    return counts["judged"]


def build_label(item: JsonObject) -> JsonObject:
    """Return a label for a review item that marks two items in three as completed."""
    return {"completed": item["position"] % 3 > 0, "quality": 3}


async def run_benchmarks(server: Server, envelope_count: int) -> None:
    """Run this module's benchmarks on a log of `envelope_count` envelopes."""
    async with server.create_client() as api:
        thread_count = await load_judged_threads(server, api, envelope_count)
        baseline_seconds = {
            path: await measure_uncached_seconds(api, path, **params)
            for path, params in PARAMS_BY_PATH.items()
        }
        measures_seconds = baseline_seconds["/measures"]

        start_time = time.perf_counter()
        review_path = await create_review(api, REVIEW_SIZE)
        seconds = time.perf_counter() - start_time
        details = f"{seconds * 1000:.0f} ms from {thread_count:,} threads"
        print_result("Creating a review", details, seconds / measures_seconds, at_most=30)

        await label_items(api, review_path, INITIAL_LABEL_COUNT, build_label)
        seconds = await measure_median_seconds(
            lambda _: label_items(api, review_path, 1, build_label)
        )
        read_seconds = await measure_median_seconds(lambda _: api.get_json(review_path))
        details = f"{seconds * 1000:.1f} ms"
        print_result("Taking and labelling an item", details, seconds / read_seconds, at_most=6)

        for path, params in PARAMS_BY_PATH.items():
            seconds = await measure_uncached_seconds(api, path, **params)
            details = f"{seconds * 1000:.1f} ms, without {baseline_seconds[path] * 1000:.1f} ms"
            ratio = seconds / baseline_seconds[path]
            print_result(f"{path} with a review", details, ratio, at_most=2.5)
        seconds = await measure_uncached_seconds(api, "/measures/corrected", judge="done")
        details = f"{seconds * 1000:.1f} ms"
        print_result("/measures/corrected", details, seconds / measures_seconds, at_most=5)


if __name__ == "__main__":
    with run_service() as server:
        asyncio.run(run_benchmarks(server, parse_size_argument(default=100_000)))
