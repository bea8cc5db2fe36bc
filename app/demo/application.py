"""A complete example of an artifactr application that evalr-server evaluates: a trip planner.

It integrates with the service in two places. The `Connector` sends its logs and writes verdicts
back. The `evaluation_router` lets the service call its judge and replay turns against its agents.
"""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, asynccontextmanager
from typing import Annotated

from artifactr.agent import Runner
from artifactr.core import Actor, Feedback, UserActor
from artifactr.fastapi import artifactr_router
from artifactr.workspace import InMemoryStorage, Storage, Workspaces
from evalr.measures import Transcript
from fastapi import FastAPI
from fastapi.requests import HTTPConnection
from pydantic import Field

from app.demo.agent import ARTIFACT_TYPES, create_faulty_planner, create_planner
from evalr_connector import Candidate, Connector, evaluation_router


class Usefulness(Feedback, name="usefulness", targets={"turn", "thread"}):
    """How useful the planner was to the traveller."""

    rating: Annotated[int, Field(ge=1, le=5, description="From 1, useless, to 5, just right")]
    reason: str | None = None


def covers_the_request(thread: Transcript) -> Usefulness:
    """Rate a thread by how many words of the last request are in the reply or the itinerary.

    The function's name is the name under which the service calls this judge.
    """
    requests = [turn.text for turn in thread.turns if turn.role == "person"] or [""]
    replies = [turn.text for turn in thread.turns[-1:] if turn.role == "agent"]
    output = " ".join([*replies, thread.result or ""])
    expected_words = set(re.findall(r"\w+", requests[-1].lower())) - {"plan", "add", "pack"}
    missing_words = expected_words - set(re.findall(r"\w+", output.lower()))
    return Usefulness(
        rating=5 - round(4 * len(missing_words) / max(len(expected_words), 1)),
        reason=f"Not covered: {', '.join(sorted(missing_words))}" if missing_words else None,
    )


async def resolve_actor(connection: HTTPConnection) -> tuple[str, Actor]:
    """Return the tenant, and the user in the `X-User` header, without authenticating either.

    A real application verifies its own session here.
    """
    name = connection.headers.get("x-user", "traveller")
    return "default", UserActor(id=name, name=name)


def create_application(
    *,
    url: str,
    api_key: str,
    secret: str,
    storage: Storage | None = None,
    poll_interval: float = 1.0,
) -> FastAPI:
    """Create the trip planner's ASGI application.

    Its `state` exposes its `workspaces`, `runner` and `connector`.

    Args:
        url: The base URL of evalr-server.
        api_key: An API key with the scope `ingest`.
        secret: The secret with which the service signs its requests to `/evaluation`.
        storage: The storage of the workspaces. Defaults to `InMemoryStorage`.
        poll_interval: Seconds between the connector's polls of an active workspace.
    """
    agent = create_planner()
    workspaces = Workspaces(storage or InMemoryStorage(), types=ARTIFACT_TYPES)
    connector = Connector(
        workspaces,
        url=url,
        api_key=api_key,
        tenant="default",
        labels={"prompt": "v1"},
        poll_interval=poll_interval,
    )
    runner = Runner(agent, app=None, evaluators=[connector])

    @asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncGenerator[None]:
        # The runner closes first, so that the connector still sends the turns that it stops.
        async with connector, aclosing(runner):
            yield

    application = FastAPI(title="Trip planner", lifespan=manage_lifespan)
    application.include_router(artifactr_router(workspaces, runner, resolve_actor=resolve_actor))
    application.include_router(
        evaluation_router(
            secret=secret,
            candidates={
                "current": Candidate(agent, app=None, types=ARTIFACT_TYPES, version="v1"),
                "hasty": Candidate(
                    create_faulty_planner(), app=None, types=ARTIFACT_TYPES, version="v2"
                ),
            },
            judges=[covers_the_request],
        ),
        prefix="/evaluation",
    )
    application.state.workspaces = workspaces
    application.state.runner = runner
    application.state.connector = connector
    return application
