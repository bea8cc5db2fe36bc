"""The connector's overhead in an application: turn latency, and CPU time for sending history.

python -m bench.connector
"""

import asyncio
import time
from contextlib import aclosing
from tempfile import TemporaryDirectory
from typing import NamedTuple

from artifactr.agent import Runner
from artifactr.core import AppEvent, UserActor
from artifactr.sql import SqlStorage, create_sqlite_engine, migrate
from artifactr.workspace import InMemoryStorage, Workspace, Workspaces

from app.demo.agent import create_planner
from bench.harness import measure_median_seconds, measure_seconds, print_result, run_service
from evalr_connector import Connector
from tests.harness.api import ApiClient
from tests.harness.servers import Server

USER = UserActor(id="user_1")
TURN_COUNT = 41
SMALL_ENVELOPE_COUNT = 5_000
LARGE_ENVELOPE_COUNT = 50_000


class EnvelopeCost(NamedTuple):
    """The time that the application spends on sending one envelope."""

    wall_seconds: float
    cpu_seconds: float


async def measure_turn_seconds(runner: Runner[None], workspace: Workspace) -> float:
    """Return the median duration of a scripted turn in a new thread, and close `runner`."""

    async def run_turn(_index: int) -> None:
        thread = await workspace.create_thread()
        run = (await runner.send(workspace, thread.id, "Plan 3 days in Lisbon")).run
        assert run is not None
        await run.wait()

    async with aclosing(runner):  # Its background tasks must end before the database is deleted.
        return await measure_median_seconds(run_turn, TURN_COUNT)


async def benchmark_turn_latency(api: ApiClient) -> None:
    """Compare turn latency with and without a connector.

    Turns run consecutively with no model latency, so each delivery competes with the next turn.
    """
    with TemporaryDirectory() as directory:
        engine = create_sqlite_engine(f"sqlite+aiosqlite:///{directory}/application.db")
        await migrate(engine)
        workspaces = Workspaces(SqlStorage(engine))
        baseline_seconds = await measure_turn_seconds(
            Runner(create_planner(), app=None), await workspaces.open("baseline", "w", actor=USER)
        )
        async with Connector(workspaces, url=api.url, api_key=api.key) as connector:
            await connector.flush()
            connected_seconds = await measure_turn_seconds(
                Runner(create_planner(), app=None, evaluators=[connector]),
                await workspaces.open("default", "w", actor=USER),
            )
        await engine.dispose()
    print_result(
        "A scripted turn on SQLite",
        f"{connected_seconds * 1000:.0f} ms with the connector, "
        f"{baseline_seconds * 1000:.0f} ms without",
        connected_seconds / baseline_seconds,
        at_most=1.25,
    )


async def measure_history_cost(api: ApiClient, envelope_count: int) -> EnvelopeCost:
    """Send an existing log of `envelope_count` envelopes, and return the mean cost of one."""
    workspaces = Workspaces(InMemoryStorage())
    workspace = await workspaces.open("default", f"history-{envelope_count}", actor=USER)
    for index in range(envelope_count):
        await workspace.record(AppEvent(name="note", data=f"{index} " * 50))
    initial_cpu_seconds = time.process_time()
    async with Connector(workspaces, url=api.url, api_key=api.key) as connector:
        wall_seconds = await measure_seconds(connector.flush())
    cpu_seconds = time.process_time() - initial_cpu_seconds
    return EnvelopeCost(wall_seconds / envelope_count, cpu_seconds / envelope_count)


async def benchmark_history_scaling(api: ApiClient) -> None:
    """Compare the CPU time for each envelope of a long history with that of a short one."""
    small = await measure_history_cost(api, SMALL_ENVELOPE_COUNT)
    large = await measure_history_cost(api, LARGE_ENVELOPE_COUNT)
    print_result(
        "CPU for each envelope of a history",
        f"{large.cpu_seconds * 1e6:.0f} µs at {LARGE_ENVELOPE_COUNT:,}, "
        f"{small.cpu_seconds * 1e6:.0f} at {SMALL_ENVELOPE_COUNT:,}; "
        f"{1 / large.wall_seconds:,.0f} a second",
        large.cpu_seconds / small.cpu_seconds,
        at_most=1.5,
    )


async def run_benchmarks(server: Server) -> None:
    """Run this module's benchmarks in a new tenant."""
    async with server.create_client() as api:
        await benchmark_turn_latency(api)
        await benchmark_history_scaling(api)


if __name__ == "__main__":
    with run_service() as server:
        asyncio.run(run_benchmarks(server))
