"""Generates four weeks of the trip planner's logs, by running its agents on a simulated clock.

During one of those weeks, most travellers get the faulty prompt `v2`.
"""

import heapq
import random
from collections.abc import Iterator
from contextlib import aclosing
from datetime import UTC, datetime, timedelta

from artifactr.agent import EndedTurn, Runner
from artifactr.workspace import Storage, Workspaces

from app.demo.agent import ARTIFACT_TYPES, create_faulty_planner, create_planner
from app.demo.travellers import SimulatedVisit
from evalr_connector import Connector

HISTORY_DAYS = 28
V2_RELEASE_AGE = timedelta(days=17)
V2_ROLLBACK_AGE = timedelta(days=10)
V2_TRAFFIC_SHARE = 0.65


class SimulatedClock:
    """A clock that returns `simulated_time` while that is set, and otherwise the real time."""

    simulated_time: datetime | None = None

    def __call__(self) -> datetime:
        """Return the current time."""
        return self.simulated_time or datetime.now(UTC)


async def generate_history(
    storage: Storage, clock: SimulatedClock, *, url: str, api_key: str, visits_per_day: int
) -> None:
    """Simulate `HISTORY_DAYS` of visits in `storage`, and send their logs to the service at `url`.

    `clock` must be the clock of `storage`. Returns once the service has received every envelope.
    """
    rng = random.Random(7)
    now = clock()
    workspaces = Workspaces(storage, types=ARTIFACT_TYPES)

    def get_labels(turn: EndedTurn) -> dict[str, str]:
        # Only one visit advances at a time, so the turn belongs to the visit last dequeued below.
        return {"prompt": prompt}

    connector = Connector(workspaces, url=url, api_key=api_key, labels=get_labels)
    runners = {
        "v1": Runner(create_planner(), app=None, evaluators=[connector]),
        "v2": Runner(create_faulty_planner(), app=None, evaluators=[connector]),
    }
    async with connector, aclosing(runners["v1"]), aclosing(runners["v2"]):
        # A heap of visits by the time of their next action, so that timestamps never decrease.
        schedule = []
        for index, start_time in enumerate(_generate_start_times(rng, now, visits_per_day)):
            is_v2_deployed = V2_ROLLBACK_AGE < now - start_time < V2_RELEASE_AGE
            prompt = "v2" if is_v2_deployed and rng.random() < V2_TRAFFIC_SHARE else "v1"
            visit = await SimulatedVisit.create(workspaces, runners[prompt], random.Random(index))
            heapq.heappush(schedule, (start_time, index, prompt, visit.perform_actions()))
        while schedule and schedule[0][0] < now:
            action_time, index, prompt, delays = heapq.heappop(schedule)
            clock.simulated_time = action_time
            delay = await anext(delays, None)
            if delay is not None:
                heapq.heappush(schedule, (action_time + delay, index, prompt, delays))
        clock.simulated_time = None
        await connector.flush()


def _generate_start_times(
    rng: random.Random, now: datetime, visits_per_day: int
) -> Iterator[datetime]:
    """Divide the history into one equal interval per visit, and yield a random time in each."""
    visit_count = HISTORY_DAYS * visits_per_day
    for index in range(visit_count):
        yield now - timedelta(days=HISTORY_DAYS) * (1 - (index + rng.random()) / visit_count)
