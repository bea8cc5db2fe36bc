"""An artifactr application, run as a script with a connector wheel first on `PYTHONPATH`.

    python application.py PORT SERVICE_URL API_KEY SECRET

It uses only the connector's documented API. One turn precedes the connector's start, so that there
is history to send. The source of `rate_reply` and its two types is hashed into a recorded judge
version, so editing them requires a new recording.
"""

import sys
from contextlib import aclosing, asynccontextmanager
from typing import Annotated

import uvicorn
from artifactr import core
from artifactr.agent import ArtifactWorkspace, Runner, Session, function_model
from artifactr.workspace import InMemoryStorage, Workspaces
from fastapi import FastAPI
from pydantic import BaseModel, Field
from pydantic_ai import Agent, ModelResponse, TextPart

import evalr_connector
from evalr_connector import Candidate, Connector, evaluation_router


class Memo(core.MarkdownArtifact, name="release_memo"):
    pass


class Brevity(core.Feedback, name="brevity", targets={"turn"}):
    rating: Annotated[int, Field(ge=1, le=5)]


class Reply(BaseModel):
    reply: str | None


def rate_reply(turn: Reply) -> Brevity:
    return Brevity(rating=5 if len(turn.reply or "") < 40 else 1)


def create_agent(reply):
    """Return an agent that answers every message with `reply`."""
    model = function_model(lambda *_: ModelResponse(parts=[TextPart(reply)]))
    return Agent(model, deps_type=Session[None], capabilities=[ArtifactWorkspace([Memo])])


def create_application(service_url, api_key, secret):
    """Return the application, with routes to run a turn and to read the workspace's log."""
    agent = create_agent("Here is the plan.")
    workspaces = Workspaces(InMemoryStorage(), types=[Memo])
    connector = Connector(
        workspaces, url=service_url, api_key=api_key, labels={"prompt": "v1"}, poll_interval=0.1
    )
    runner = Runner(agent, app=None, evaluators=[connector])

    async def open_workspace():
        return await workspaces.open("default", "live", actor=core.UserActor(id="ana"))

    async def run_turn(turn_runner, thread_id):
        workspace = await open_workspace()
        await workspace.commit(core.CreateThread(thread_id=thread_id))
        run = (await turn_runner.send(workspace, thread_id, "Plan a trip")).run
        await run.wait()
        return run.run_id

    @asynccontextmanager
    async def manage_lifespan(_):
        await (await open_workspace()).create(Memo(text="Pack boots"), artifact_id="memo")
        async with aclosing(Runner(agent, app=None)) as unconnected_runner:
            await run_turn(unconnected_runner, "history")
        async with connector, aclosing(runner):
            yield

    application = FastAPI(lifespan=manage_lifespan)
    verbose_agent = create_agent("Here is the plan, with far more detail than was requested.")
    candidates = {"verbose": Candidate(verbose_agent, app=None, types=[Memo], version="v2")}
    router = evaluation_router(secret=secret, judges=[rate_reply], candidates=candidates)
    application.include_router(router, prefix="/evaluation")

    @application.get("/connector-path")
    async def get_connector_path():
        return evalr_connector.__file__

    @application.post("/turns")
    async def post_turn(thread_id: str):
        return await run_turn(runner, thread_id)

    @application.post("/flush")
    async def flush_connector():
        await connector.flush()

    @application.get("/log")
    async def get_log():
        envelopes = await (await open_workspace()).read()
        return [envelope.model_dump(mode="json") for envelope in envelopes]

    return application


if __name__ == "__main__":
    port, *arguments = sys.argv[1:]
    uvicorn.run(create_application(*arguments), port=int(port), log_level="warning")
