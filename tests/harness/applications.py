"""An in-process artifactr application with a connector."""

import asyncio

from artifactr.agent import Runner
from artifactr.core import CreateThread, UserActor

from app.demo.agent import create_planner


class Application:
    """The equivalent of one server process of an artifactr application."""

    def __init__(self, workspaces, connector):
        self.workspaces, self.connector = workspaces, connector
        self.runner = Runner(create_planner(), app=None, evaluators=[connector])

    async def open(self, workspace_id="w", tenant="default"):
        """Open a workspace as the user `ana`."""
        return await self.workspaces.open(tenant, workspace_id, actor=UserActor(id="ana"))

    async def run_turn(self, text, thread_id="t", **workspace_options):
        """Run a turn to its end and return its run id. Creates the thread if necessary."""
        workspace = await self.open(**workspace_options)
        if thread_id not in [thread.id for thread in await workspace.threads()]:
            await workspace.commit(CreateThread(thread_id=thread_id))
        await self.runner.drain()
        run = (await self.runner.send(workspace, thread_id, text)).run
        await run.wait()
        return run.run_id

    async def flush(self):
        """Wait until the connector has sent everything."""
        async with asyncio.timeout(90):
            await self.connector.flush()
