"""The lifetime of the sandbox's process."""

import asyncio
from contextlib import AsyncExitStack, aclosing
from types import SimpleNamespace

import psutil
import pytest
from pydantic_ai import ModelResponse, TextPart

from app.base.processes import ChildProcess, ChildProcessExited
from app.experiments.sandbox import pool
from app.experiments.sandbox.messages import ModelCall, StartReplay
from evalr_connector.protocol import ReplayCall, ReplaySeed

START_MESSAGE = StartReplay("", ReplayCall(example_id="e", seed=ReplaySeed(prompt="Hello")))


def find_sandbox_processes():
    """Return the sandboxes that are children of the test's own process."""
    children = psutil.Process().children()
    return [
        child
        for child in children
        if child.status() != psutil.STATUS_ZOMBIE and pool.CHILD_MODULE in child.cmdline()
    ]


async def return_model_response(_call):
    return ModelResponse(parts=[TextPart("Done")])


async def test_child_exits_during_a_replay_when_the_parent_closes_the_pipe():
    async with aclosing(await ChildProcess.start(pool.CHILD_MODULE)) as child, asyncio.timeout(90):
        child.send_message([])
        await child.receive_message()
        child.send_message((1, START_MESSAGE))
        _, message = await child.receive_message()
        assert isinstance(message, ModelCall)
        child._writer.close()
        with pytest.raises(ChildProcessExited, match="exit status 0"):
            while True:
                await child.receive_message()


async def test_pool_replaces_a_killed_sandbox_and_stops_it_when_the_service_closes():
    async def kill_sandbox(call):
        [process] = find_sandbox_processes()
        process.kill()
        return await return_model_response(call)

    async with AsyncExitStack() as exit_stack:
        sandboxes = pool.SandboxPool(SimpleNamespace(exit_stack=exit_stack))
        async with sandboxes.acquire_sandbox("acme", []) as sandbox:
            with pytest.raises(pool.SandboxExited):
                await sandbox.run_replay(START_MESSAGE, kill_sandbox)
        async with sandboxes.acquire_sandbox("acme", []) as sandbox:
            reply = await sandbox.run_replay(START_MESSAGE, return_model_response)
        assert reply.status == "completed"
        assert len(find_sandbox_processes()) == 1
    assert find_sandbox_processes() == []


async def test_sandbox_is_shared_until_its_idle_timeout(exit_stack, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_TIMEOUT_SECONDS", 0.01)
    sandboxes = pool.SandboxPool(SimpleNamespace(exit_stack=exit_stack))
    async with sandboxes.acquire_sandbox("acme", []) as sandbox:
        async with sandboxes.acquire_sandbox("acme", []) as second_sandbox:
            assert second_sandbox is sandbox
        await asyncio.sleep(0.05)
        assert not sandbox.is_stopping
    await asyncio.wait([sandbox.task], timeout=90)
    assert find_sandbox_processes() == []
