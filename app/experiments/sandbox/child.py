"""The sandbox's program. It runs concurrent replays until its parent closes the pipe."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, suppress
from typing import Any

from artifactr.agent import ArtifactWorkspace, Session
from artifactr.core import Artifact
from pydantic_ai import Agent, DeferredToolRequests, ModelMessage, ModelResponse, ModelSettings
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestParameters,
    StreamedResponse,
)

from app.base.processes import ParentChannel
from app.experiments.sandbox.artifacts import define_artifact_class
from app.experiments.sandbox.messages import CancelReplay, ModelCall, StartReplay
from evalr_connector.protocol import ReplayReply
from evalr_connector.replays import Candidate, replay

MAX_TOOL_RETRIES = 3


class ProxyModel(Model):
    """The model of one replay, which forwards every request to the parent process."""

    def __init__(self, channel: ParentChannel, replay_id: int) -> None:
        super().__init__()
        self._channel = channel
        self._replay_id = replay_id
        self.responses = asyncio.Queue[ModelResponse]()

    @property
    def model_name(self) -> str:
        """A placeholder, since only the parent knows the model."""
        return "candidate"

    @property
    def system(self) -> str:
        """A placeholder, since only the parent knows the provider."""
        return "evalr-server"

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        """Send the request to the parent, and wait for its response."""
        self._channel.send_message((self._replay_id, ModelCall(messages, model_request_parameters)))
        return await self.responses.get()

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: Any = None,
    ) -> AsyncGenerator[StreamedResponse]:
        """Yield the response of `request` as a stream that is already complete."""
        response = await self.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(response, model_request_parameters=model_request_parameters)


class ReplayServer:
    """Runs each replay that the parent starts as a task, with one tenant's artifact types."""

    def __init__(self, channel: ParentChannel, artifact_types: list[dict[str, Any]]) -> None:
        self._channel = channel
        self._registered_classes = {
            artifact_type["kind"]: define_artifact_class(**artifact_type)
            for artifact_type in artifact_types
        }
        self._fallback_classes: dict[str, type[Artifact]] = {}
        self._replays: dict[int, tuple[ProxyModel, asyncio.Task[None]]] = {}

    def handle_message(
        self, replay_id: int, message: StartReplay | ModelResponse | CancelReplay
    ) -> None:
        """Start, continue or cancel a replay. A message for one that has ended is ignored."""
        if isinstance(message, StartReplay):
            model = ProxyModel(self._channel, replay_id)
            task = asyncio.create_task(self._run_replay(replay_id, model, message))
            task.add_done_callback(lambda _: self._replays.pop(replay_id))
            self._replays[replay_id] = model, task
        elif replay_id in self._replays:
            model, task = self._replays[replay_id]
            if isinstance(message, CancelReplay):
                task.cancel()
            else:
                model.responses.put_nowait(message)

    async def _run_replay(self, replay_id: int, model: ProxyModel, message: StartReplay) -> None:
        """Run one replay and send its reply to the parent. An error becomes a `failed` reply."""
        try:
            reply = await replay(self._build_candidate(model, message), message.call)
        except Exception as error:
            reply = ReplayReply(
                status="failed", error=f"{type(error).__name__}: {error}", latency=0
            )
        self._channel.send_message((replay_id, reply))

    def _build_candidate(self, model: ProxyModel, message: StartReplay) -> Candidate[None]:
        """Build the replay's agent. A seed's unregistered kinds get classes that hold any data."""
        classes = list(self._registered_classes.values())
        seed_kinds = {artifact.kind for artifact in message.call.seed.artifacts}
        for kind in sorted(seed_kinds - self._registered_classes.keys()):
            if kind not in self._fallback_classes:
                self._fallback_classes[kind] = define_artifact_class(
                    kind, {"type": "object"}, "direct"
                )
            classes.append(self._fallback_classes[kind])
        agent = Agent(
            model,
            instructions=message.instructions or None,
            deps_type=Session[None],
            output_type=[str, DeferredToolRequests],
            capabilities=[ArtifactWorkspace(classes, ask=True)],
            retries=MAX_TOOL_RETRIES,
        )
        return Candidate(agent, app=None, types=classes)


async def serve_replays() -> None:
    """Read the artifact types, then handle the parent's messages until it closes the pipe."""
    channel = ParentChannel()
    with suppress(EOFError):
        server = ReplayServer(channel, artifact_types=channel.receive_message())
        channel.send_message(None)
        while True:
            replay_id, message = await asyncio.to_thread(channel.receive_message)
            server.handle_message(replay_id, message)


if __name__ == "__main__":
    asyncio.run(serve_replays())
