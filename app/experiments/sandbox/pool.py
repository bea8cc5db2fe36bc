"""A worker's sandboxes, which start on demand and stop when they have been idle."""

import asyncio
import itertools
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

from pydantic_ai import ModelResponse
from pydantic_core import to_json

from app.base.processes import ChildProcess, ChildProcessExited
from app.experiments.sandbox.messages import CancelReplay, ModelCall, StartReplay
from app.service import Service
from evalr_connector.protocol import ReplayReply

logger = logging.getLogger(__name__)

CHILD_MODULE = "app.experiments.sandbox.child"

IDLE_TIMEOUT_SECONDS = 10.0
"""How long a sandbox outlives its last replay, since starting one takes a few seconds."""


class SandboxExited(Exception):
    """The sandbox's process exited before the replay ended."""


class Sandbox:
    """One child process, over whose pipe any number of replays are multiplexed."""

    def __init__(self, artifact_types: list[dict[str, Any]]) -> None:
        self._child: ChildProcess | None = None
        self._startup_ended = asyncio.Event()
        self._user_count = 0
        self._idle_timer: asyncio.TimerHandle | None = None
        self._replay_ids = itertools.count(1)
        self._inboxes: dict[int, asyncio.Queue[ModelCall | ReplayReply | SandboxExited]] = {}
        self.task = asyncio.create_task(self._run_child(artifact_types))
        """Ends when the process exits. Cancelling it kills the process."""

    @property
    def is_stopping(self) -> bool:
        """Whether the process has exited or is being killed."""
        return self.task.done() or self.task.cancelling() > 0

    @asynccontextmanager
    async def suspend_idle_timeout(self) -> AsyncGenerator[None]:
        """Wait until the process has started, and keep it running until the block exits."""
        if self._idle_timer:
            self._idle_timer.cancel()
        self._user_count += 1
        try:
            await self._startup_ended.wait()
            yield
        finally:
            self._user_count -= 1
            if not self._user_count:
                loop = asyncio.get_running_loop()
                self._idle_timer = loop.call_later(IDLE_TIMEOUT_SECONDS, self.task.cancel)

    async def run_replay(
        self,
        start_message: StartReplay,
        handle_model_call: Callable[[ModelCall], Awaitable[ModelResponse]],
    ) -> ReplayReply:
        """Run one replay and return its reply, or raise `SandboxExited`.

        The replay is cancelled if this call is, or if `handle_model_call` raises.
        """
        child = self._child
        if child is None:
            raise SandboxExited
        replay_id = next(self._replay_ids)
        inbox = self._inboxes[replay_id] = asyncio.Queue()
        try:
            child.send_message((replay_id, start_message))
            while isinstance(message := await inbox.get(), ModelCall):
                child.send_message((replay_id, await handle_model_call(message)))
        finally:
            del self._inboxes[replay_id]
            child.send_message((replay_id, CancelReplay()))
        if isinstance(message, SandboxExited):
            raise message
        return message

    async def _run_child(self, artifact_types: list[dict[str, Any]]) -> None:
        """Start the process, and route its messages to the replays' inboxes until it exits."""
        try:
            async with aclosing(await ChildProcess.start(CHILD_MODULE)) as child:
                child.send_message(artifact_types)
                await child.receive_message()
                self._child = child
                self._startup_ended.set()
                while True:
                    replay_id, message = await child.receive_message()
                    if replay_id in self._inboxes:
                        self._inboxes[replay_id].put_nowait(message)
        except (ChildProcessExited, OSError) as error:
            logger.warning("A replay sandbox exited", extra={"cause": str(error)})
        finally:
            self._child = None
            self._startup_ended.set()
            for inbox in self._inboxes.values():
                inbox.put_nowait(SandboxExited())


class SandboxPool:
    """A service's sandboxes, by tenant and artifact types. They stop when the service closes."""

    def __init__(self, service: Service) -> None:
        self._sandboxes: dict[bytes, Sandbox] = {}
        service.exit_stack.push_async_callback(self._stop_sandboxes)

    @asynccontextmanager
    async def acquire_sandbox(
        self, tenant: str, artifact_types: list[dict[str, Any]]
    ) -> AsyncGenerator[Sandbox]:
        """Yield the shared sandbox for a tenant's artifact types, starting it if necessary."""
        key = to_json([tenant, artifact_types])
        sandbox = self._sandboxes.get(key)
        if sandbox is None or sandbox.is_stopping:
            sandbox = self._sandboxes[key] = Sandbox(artifact_types)
            sandbox.task.add_done_callback(lambda _: self._remove_sandbox(key, sandbox))
        async with sandbox.suspend_idle_timeout():
            yield sandbox

    def _remove_sandbox(self, key: bytes, sandbox: Sandbox) -> None:
        """Remove an exited `sandbox` from the pool, unless another has replaced it at `key`."""
        if self._sandboxes.get(key) is sandbox:  # Otherwise a new one has replaced it.
            del self._sandboxes[key]

    async def _stop_sandboxes(self) -> None:
        tasks = [sandbox.task for sandbox in self._sandboxes.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
