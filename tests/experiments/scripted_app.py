"""An application whose agents follow a test's scripts, behind the real `evaluation_router`."""

from artifactr.agent import ArtifactWorkspace, Session, function_model
from fastapi import FastAPI
from pydantic_ai import Agent, DeferredToolRequests, ModelResponse, TextPart, ToolCallPart

from app.demo.agent import ARTIFACT_TYPES
from evalr_connector import Candidate, evaluation_router
from tests.harness.concurrency import CrossThreadEvent, resolve_awaitable
from tests.harness.endpoints import SIGNING_SECRET

PAUSE = object()
"""A script's reply that makes the agent ask the user a question."""


class ScriptedApp:
    """An ASGI application that serves the candidates `old` and `new`.

    `scripts[name]` maps a prompt to the reply or `PAUSE`, and may be async. The default reply is 5.
    """

    def __init__(self):
        self.reset()

    def reset(self, version="v1"):
        """Forget the scripts and the recorded calls, and serve the candidates at `version`."""
        self.scripts = {}
        self.prompts = []
        self.active_count = 0
        self.max_active_count = 0
        self.client_ports = set()
        self.release_event = CrossThreadEvent()
        self.queued_responses = []
        """HTTP responses that the next replay requests get, in place of a replay."""
        self.deploy_candidates(version)

    def deploy_candidates(self, version, names=("old", "new")):
        """Replace the served candidates with `names` at `version`."""
        self._app = FastAPI()
        candidates = {name: self._build_candidate(name, version) for name in names}
        self._app.include_router(evaluation_router(secret=SIGNING_SECRET, candidates=candidates))

    async def wait_for_release(self, prompt):
        """A script that blocks until `release_event` is set, and then replies 5."""
        await self.release_event.wait_async()
        return 5

    def _build_candidate(self, name, version):
        async def run_script(messages, _):
            prompt = messages[-1].parts[-1].content
            self.prompts.append(prompt)
            self.active_count += 1
            self.max_active_count = max(self.max_active_count, self.active_count)
            try:
                script = self.scripts.get(name, lambda _: 5)
                reply = await resolve_awaitable(script(prompt))
            finally:
                self.active_count -= 1
            question = ToolCallPart("ask_user", {"question": "Which one?"})
            return ModelResponse(parts=[question if reply is PAUSE else TextPart(str(reply))])

        agent = Agent(
            function_model(run_script),
            deps_type=Session[None],
            output_type=[str, DeferredToolRequests],
            capabilities=[ArtifactWorkspace(ARTIFACT_TYPES, ask=True)],
        )
        return Candidate(agent, app=None, types=ARTIFACT_TYPES, version=version)

    async def __call__(self, scope, receive, send):
        if scope["method"] == "POST":
            self.client_ports.add(scope["client"][1])
            if self.queued_responses:
                return await self.queued_responses.pop(0)(scope, receive, send)
        return await self._app(scope, receive, send)


def raise_error(prompt):
    """A script that fails the agent's run."""
    raise RuntimeError(f"cannot do {prompt}")
