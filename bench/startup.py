"""The start-up time of `serve` with its embedded Postgres, and its idle memory and CPU use.

python -m bench.startup
"""

import re
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Generator
from contextlib import contextmanager
from typing import NamedTuple

import psutil

from bench.harness import MEGABYTE, get_cpu_seconds, print_result
from tests.harness.servers import CLI_COMMAND, build_environment

WARM_START_COUNT = 3
IDLE_SAMPLE_SECONDS = 10
TARGET_STARTUP_SECONDS = 3
TARGET_IDLE_MEMORY_MB = 350


class StartedService(NamedTuple):
    """A running service, and the time from its launch to its first `/readyz` response."""

    api_process: psutil.Process
    url: str
    startup_seconds: float


@contextmanager
def start_service(data_directory: str) -> Generator[StartedService]:
    """Run `evalr-server serve` on the embedded Postgres in `data_directory`."""
    env = build_environment(EVALR_DATA_DIR=data_directory, EVALR_LOG_LEVEL="warning")
    command = [*CLI_COMMAND, "serve", "--port", "0"]
    start_time = time.perf_counter()
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            [url] = re.findall(r"http://\S+", process.stdout.readline())
            urllib.request.urlopen(f"{url}/readyz").close()
            yield StartedService(psutil.Process(process.pid), url, time.perf_counter() - start_time)
        finally:
            process.terminate()


def sum_cpu_seconds(processes: list[psutil.Process]) -> float:
    """Return the total CPU time of the `processes` that are still running."""
    return sum(get_cpu_seconds(process) for process in processes if process.is_running())


def benchmark_idle_usage(service: StartedService) -> None:
    """Wait for the worker to start, and measure the idle service's memory and CPU use."""
    while b'"alive":true' not in urllib.request.urlopen(f"{service.url}/readyz").read():
        time.sleep(0.1)
    time.sleep(IDLE_SAMPLE_SECONDS / 2)
    processes = [service.api_process, *service.api_process.children(recursive=True)]
    initial_cpu_seconds = sum_cpu_seconds(processes)
    time.sleep(IDLE_SAMPLE_SECONDS)
    cpu_utilization = (sum_cpu_seconds(processes) - initial_cpu_seconds) / IDLE_SAMPLE_SECONDS

    service_bytes = 0
    postgres_bytes = 0
    for process in [service.api_process, *service.api_process.children(recursive=True)]:
        if process.name() == "postgres":
            # Postgres processes share most of their memory, which RSS would count repeatedly.
            postgres_bytes += process.memory_full_info().pss
        else:
            service_bytes += process.memory_info().rss
    print_result(
        f"The idle API and worker against {TARGET_IDLE_MEMORY_MB} MB",
        f"{service_bytes / MEGABYTE:.0f} MB, Postgres {postgres_bytes / MEGABYTE:.0f} MB more, "
        f"{cpu_utilization:.1%} of a core in all",
        service_bytes / MEGABYTE / TARGET_IDLE_MEMORY_MB,
        at_most=1,
    )


def run_benchmarks() -> None:
    """Measure one cold start, `WARM_START_COUNT` warm starts, and idle usage after the last."""
    startup_seconds = []
    cpu_seconds = []
    with tempfile.TemporaryDirectory() as data_directory:
        with start_service(data_directory) as service:
            print(f"The first start: {service.startup_seconds:.1f} s")
        for start_number in range(1, WARM_START_COUNT + 1):
            with start_service(data_directory) as service:
                startup_seconds.append(service.startup_seconds)
                cpu_seconds.append(get_cpu_seconds(service.api_process))
                if start_number == WARM_START_COUNT:
                    benchmark_idle_usage(service)
    median_seconds = statistics.median(startup_seconds)
    print_result(
        f"A warm start against {TARGET_STARTUP_SECONDS} s",
        f"{median_seconds:.1f} s, the API's CPU {statistics.median(cpu_seconds):.1f} s",
        median_seconds / TARGET_STARTUP_SECONDS,
        at_most=1,
    )


if __name__ == "__main__":
    run_benchmarks()
