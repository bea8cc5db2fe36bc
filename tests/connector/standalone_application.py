"""An artifactr application that depends only on `evalr-connector` and uvicorn.

    python standalone_application.py PORT

It reads `EVALR_URL`, `EVALR_API_KEY` and `APP_SECRET`. It must not import `app` or `tests`,
because `test_python_versions.py` runs it in an environment without the service's dependencies.
"""

import os
import sys
from contextlib import aclosing, asynccontextmanager

import uvicorn
from artifactr.agent import ArtifactWorkspace, Runner, Session, function_model
from artifactr.core import Feedback, FeedbackGiven, MarkdownArtifact, UserActor
from artifactr.workspace import InMemoryStorage, Workspaces
from evalr.measures import Transcript
from fastapi import FastAPI
from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart, ToolReturnPart

from evalr_connector import Candidate, Connector, evaluation_router


class Memo(MarkdownArtifact, name="standalone_memo"):
    """The artifact that the agent creates in each turn."""


class TextLength(Feedback, name="standalone_text_length", targets={"turn"}):
    character_count: int


def count_characters(transcript: Transcript) -> TextLength:
    """Return the length of the transcript's last message."""
    return TextLength(character_count=len(transcript.turns[-1].text))


def generate_response(messages, agent_info):
    """Call the tool that creates a `Memo`, and reply once the tool has returned."""
    if any(isinstance(part, ToolReturnPart) for part in messages[-1].parts):
        return ModelResponse(parts=[TextPart("Saved.")])
    arguments = {"kind": Memo.kind, "data": {"text": "Buy milk"}}
    return ModelResponse(parts=[ToolCallPart("create_artifact", arguments)])


def create_app():
    """Return the application, with a connector, an evaluation router and routes for the test."""
    agent = Agent(
        function_model(generate_response),
        deps_type=Session[None],
        capabilities=[ArtifactWorkspace([Memo])],
    )
    workspaces = Workspaces(InMemoryStorage())
    connector = Connector(
        workspaces,
        url=os.environ["EVALR_URL"],
        api_key=os.environ["EVALR_API_KEY"],
        labels={"prompt": "v1"},
        poll_interval=0.05,
    )
    runner = Runner(agent, app=None, evaluators=[connector])

    @asynccontextmanager
    async def run_lifespan(app):
        async with connector, aclosing(runner):
            await connector.flush()
            yield

    async def open_workspace():
        return await workspaces.open("default", "w", actor=UserActor(id="ana"))

    app = FastAPI(lifespan=run_lifespan)
    router = evaluation_router(
        secret=os.environ["APP_SECRET"],
        judges=[count_characters],
        candidates={"current": Candidate(agent, app=None)},
    )
    app.include_router(router, prefix="/evaluation")

    @app.get("/python-version")
    async def get_python_version():
        return f"{sys.version_info.major}.{sys.version_info.minor}"

    @app.post("/turns")
    async def run_turn():
        workspace = await open_workspace()
        thread = await workspace.create_thread()
        run = (await runner.send(workspace, thread.id, "Write a memo")).run
        await run.wait()
        return run.run_id

    @app.get("/feedback")
    async def list_feedback():
        log = await (await open_workspace()).read()
        return [envelope for envelope in log if isinstance(envelope.event, FeedbackGiven)]

    return app


if __name__ == "__main__":
    uvicorn.run(create_app(), host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
