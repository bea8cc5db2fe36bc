"""Queries for what the service has stored of an application's logs."""

from urllib.parse import quote

from tests.harness.concurrency import wait_until
from tests.harness.simulation import read_wire_log


async def list_stored_envelopes(api, workspace_id="w"):
    """Return the service's copy of a log, which is empty for an unknown workspace."""
    path = f"/workspaces/{quote(workspace_id, safe='').replace('.', '%2E')}"
    if (await api.get(path)).status_code == 404:
        return []
    return await api.list_items(f"{path}/events", limit=1000)


async def wait_for_replication(api, workspace):
    """Wait until the service's copy equals the log of `workspace`, without calling `flush`."""
    expected = await read_wire_log(workspace)
    await wait_until(
        lambda: list_stored_envelopes(api, workspace.workspace_id),
        lambda actual: actual == expected,
    )


async def fetch_prompt_labels(server, api):
    """Return the label `prompt` of each of the tenant's stored webhooks, by run id."""
    rows = await server.fetch_rows(
        """SELECT run_id, labels ->> 'prompt' AS prompt
           FROM webhooks JOIN workspaces ON key = workspace WHERE tenant = $1""",
        api.tenant,
    )
    return {row["run_id"]: row["prompt"] for row in rows}
