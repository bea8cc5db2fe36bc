"""Fixtures for the tests of verdicts."""

import pytest
from artifactr.core import CreateThread

from tests.harness.simulation import open_workspace, read_wire_log


@pytest.fixture
async def workspace(api):
    """The workspace `w` with the thread `t`, already sent to the service."""
    workspace = await open_workspace()
    await workspace.commit(CreateThread(thread_id="t"))
    await api.send_envelopes(await read_wire_log(workspace))
    return workspace
