"""Runs the demo: generates the history, starts live traffic, and prints each step's results."""

import asyncio
import random
from collections.abc import Callable

from artifactr.workspace import InMemoryStorage
from fastapi import FastAPI

from app.base.concurrency import run_in_background
from app.demo.application import create_application
from app.demo.client import DemoClient
from app.demo.environment import DemoEnvironment, serve_application
from app.demo.history import HISTORY_DAYS, SimulatedClock, generate_history
from app.demo.steps import STEPS
from app.demo.travellers import SimulatedVisit

MAX_VISIT_GAP_SECONDS = 6.0
MAX_ACTION_DELAY_SECONDS = 3.0


async def run_scenario(
    environment: DemoEnvironment,
    url: str,
    print_line: Callable[[str], None],
    *,
    visits_per_day: int,
    keep_running: bool,
) -> None:
    """Run every step of the demo against the service at `url`, reporting through `print_line`.

    With `keep_running`, live traffic continues after the last step until the task is cancelled.
    """
    api_key = environment.api_key
    link_line = f"Dashboard: {url}/#key={api_key}"
    print_line(f"{link_line}\n")
    print_line(f"1. Play {HISTORY_DAYS} days of a trip planner, whose connector sends its logs")
    clock = SimulatedClock()
    storage = InMemoryStorage(clock=clock)
    await generate_history(storage, clock, url=url, api_key=api_key, visits_per_day=visits_per_day)
    application = create_application(
        url=url, api_key=api_key, secret=environment.endpoint_secret, storage=storage
    )
    async with (
        DemoClient(url, api_key) as client,
        serve_application(application, environment.application_socket),
    ):
        workspaces = (await client.get_json("/workspaces"))["items"]
        thread_count = HISTORY_DAYS * visits_per_day
        event_count = sum(workspace["head_seq"] for workspace in workspaces)
        print_line(
            f"   {thread_count} threads, {event_count:,} events, {len(workspaces)} workspaces"
        )
        async with run_in_background(_generate_live_traffic(application)):
            for step_number, (heading, run_step) in enumerate(STEPS, 2):
                print_line(f"{step_number}. {heading}")
                async for line in run_step(client):
                    print_line(f"   {line}")
            print_line("\nThat is the whole loop.")
            if keep_running:
                print_line(link_line)
                print_line(f"For curl: export EVALR_URL={url} EVALR_API_KEY={api_key}")
                print_line(
                    "Simulated travellers keep coming. Ctrl-C stops the demo and deletes its data."
                )
                await asyncio.Event().wait()


async def _generate_live_traffic(application: FastAPI) -> None:
    """Simulate one visit after another in real time, with shortened delays, until cancelled."""
    rng = random.Random()
    state = application.state
    while True:
        visit = await SimulatedVisit.create(state.workspaces, state.runner, rng)
        async for delay in visit.perform_actions():
            await asyncio.sleep(min(delay.total_seconds(), MAX_ACTION_DELAY_SECONDS))
        await asyncio.sleep(rng.uniform(0, MAX_VISIT_GAP_SECONDS))
