"""Dataset import rate, and build time compared with artifactr's and at ten times the size.

python -m bench.datasets [ENVELOPES]
"""

import asyncio
import csv
import io
import json
import random
import time
from typing import Any, NamedTuple
from unittest.mock import AsyncMock, patch

from artifactr.evals import LogFeedbackSource, completion_transcript
from artifactr.workspace import Workspace
from evalr.measures import Transcript

from bench.harness import (
    JsonObject,
    get_memory_mb,
    load_log,
    measure_seconds,
    parse_size_argument,
    print_result,
    run_service,
)
from bench.logs import SEED, generate_workspace, repeat_log
from tests.harness.api import ApiClient
from tests.harness.servers import Server
from tests.harness.simulation import VOCABULARY, Rating, read_wire_log

IMPORT_ROW_COUNT = 10_000
TARGET_IMPORTS_PER_SECOND = 5000
LIBRARY_SAMPLE_STRIDE = 50


class BuildResult(NamedTuple):
    """The measurements of one dataset build."""

    seconds: float
    peak_memory_mb: float
    example_count: int


async def measure_build(server: Server, api: ApiClient, name: str, **fields: Any) -> BuildResult:
    """Build the dataset `name` from ratings, sampling the service's memory while the job runs."""
    request = {
        "name": name,
        "feedback_type": "rating",
        "input": "transcript",
        "keep_superseded": True,
        **fields,
    }
    start_time = time.perf_counter()
    peak_memory_mb = 0.0
    build_task = asyncio.create_task(api.run_job("/datasets", request))
    while not build_task.done():
        peak_memory_mb = max(peak_memory_mb, get_memory_mb(server))
        await asyncio.wait([build_task], timeout=0.25)
    seconds = time.perf_counter() - start_time
    return BuildResult(seconds, peak_memory_mb, build_task.result()["result"]["examples"])


async def estimate_library_seconds(workspace: Workspace, api: ApiClient, name: str) -> float:
    """Estimate how long `LogFeedbackSource` takes to build the dataset `name`.

    A full run takes many minutes, so this times evenly spaced examples and extrapolates. It also
    asserts that their inputs equal the service's.
    """
    log = await workspace.read()
    ratings = [
        envelope for envelope in log if getattr(envelope.event, "feedback_type", None) == "rating"
    ]
    skipped_seqs = {
        envelope.seq for index, envelope in enumerate(ratings) if index % LIBRARY_SAMPLE_STRIDE
    }
    # A skipped rating changes its type and stays in the log, so the log's length is unchanged.
    type_change = {"feedback_type": "other"}
    sampled_log = [
        envelope.model_copy(update={"event": envelope.event.model_copy(update=type_change)})
        if envelope.seq in skipped_seqs
        else envelope
        for envelope in log
    ]
    source = LogFeedbackSource(
        workspace, feedback_type=Rating, input_type=Transcript, input=completion_transcript
    )
    with patch.object(workspace, "read", AsyncMock(return_value=sampled_log)):
        start_time = time.perf_counter()
        library_examples = [example async for example in source.examples()]
        sample_seconds = time.perf_counter() - start_time
    service_examples = await api.list_items(f"/datasets/{name}/examples", limit=1000)
    input_by_seq = {example["metadata"]["seq"]: example["input"] for example in service_examples}
    for example in library_examples:
        assert input_by_seq[example.metadata["seq"]] == example.input.model_dump()
    return sample_seconds * len(service_examples) / len(library_examples)


async def benchmark_build(server: Server, api: ApiClient, envelope_count: int) -> None:
    """Compare a build with the library's, and with a build from ten times `envelope_count`."""
    workspace = await generate_workspace(envelope_count)
    log = await read_wire_log(workspace)
    await load_log(api, log)
    await measure_build(server, api, "warm-up", targets=["artifact"])
    small = await measure_build(server, api, "small")
    library_seconds = await estimate_library_seconds(workspace, api, "small")
    print_result(
        "Building",
        f"{small.example_count:,} examples in {small.seconds:.2f} s, "
        f"the library {library_seconds:.1f} s",
        library_seconds / small.seconds,
        at_least=200,
    )

    await load_log(api, repeat_log(log, range(10), "large"), "large")
    large = await measure_build(server, api, "large", workspaces=["large"])
    details = f"{large.example_count:,} examples in {large.seconds:.1f} s"
    print_result("Building ten times as much", details, large.seconds / small.seconds, at_most=12)
    details = f"{large.peak_memory_mb:.0f} MB against {small.peak_memory_mb:.0f} MB"
    print_result("Its memory", details, large.peak_memory_mb / small.peak_memory_mb, at_most=1.25)


def generate_rows() -> list[JsonObject]:
    """Return `IMPORT_ROW_COUNT` random rows of about 1 KB each."""
    rng = random.Random(SEED)

    def generate_text() -> str:
        return " ".join(rng.choices(VOCABULARY, k=84))

    return [
        {
            "id": f"row-{index}",
            "question": generate_text(),
            "answer": generate_text(),
            "stars": rng.randint(1, 5),
        }
        for index in range(IMPORT_ROW_COUNT)
    ]


def format_csv(rows: list[JsonObject]) -> str:
    """Return `rows` as CSV with a header."""
    output = io.StringIO()
    writer = csv.DictWriter(output, fieldnames=rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return output.getvalue()


def format_json_lines(rows: list[JsonObject]) -> str:
    """Return `rows` as JSON Lines, one example a line."""
    examples = (
        {
            "id": row["id"],
            "input": {"question": row["question"], "answer": row["answer"]},
            "verdict": {"stars": row["stars"]},
        }
        for row in rows
    )
    return "\n".join(map(json.dumps, examples))


async def import_file(api: ApiClient, name: str, content: bytes) -> None:
    """Import `content` as the dataset `name`, and wait for the job to finish."""
    response = await api.post(f"/datasets/{name}/import?feedback_type=rating", content=content)
    job = await api.wait_for_job(response.json())
    assert job["result"]["examples"] == IMPORT_ROW_COUNT


async def benchmark_import(api: ApiClient) -> None:
    """Measure the import rate of each file format."""
    for name, format_rows in (("csv", format_csv), ("jsonl", format_json_lines)):
        content = format_rows(generate_rows()).encode()
        rate = IMPORT_ROW_COUNT / await measure_seconds(import_file(api, name, content))
        details = f"{rate:,.0f} a second against {TARGET_IMPORTS_PER_SECOND:,}"
        print_result(f"Importing {name}", details, rate / TARGET_IMPORTS_PER_SECOND, at_least=1)


async def run_benchmarks(server: Server, envelope_count: int) -> None:
    """Run this module's benchmarks in a new tenant."""
    async with server.create_client() as api:
        await api.register_feedback_types(Rating)
        await benchmark_import(api)
        await benchmark_build(server, api, envelope_count)


if __name__ == "__main__":
    with run_service() as server:
        asyncio.run(run_benchmarks(server, parse_size_argument(default=100_000)))
