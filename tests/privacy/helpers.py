"""Runs erasures, and inspects the database for what they leave."""

import asyncio
import json
from contextlib import asynccontextmanager
from urllib.parse import quote

import asyncpg

from app.db.lifecycles import Lifecycle
from app.privacy.policies import list_table_policies
from tests.harness.concurrency import wait_until
from tests.harness.servers import CLI_COMMAND


async def run_erasure(api, thread=None, workspace="w", **params):
    """Erase a thread or a workspace, assert that the job succeeds, and return its result."""
    path = f"/workspaces/{workspace}" + (f"/threads/{quote(thread, safe='')}" if thread else "")
    job = await api.wait_for_job(await api.request_json("DELETE", path, **params))
    assert job["status"] == "succeeded", job
    return job["result"]


async def fetch_stored_log(api, workspace="w"):
    return await api.list_items(f"/workspaces/{workspace}/events", limit=1000)


async def find_columns_containing(server, text):
    """Return every `table.column` that contains `text`, including the queue's."""
    columns = await server.fetch_rows(
        """SELECT table_name, column_name, data_type FROM information_schema.columns
           WHERE table_schema = current_schema()"""
    )
    searches = [
        f"""SELECT '{table}.{column}' WHERE EXISTS (SELECT FROM "{table}" WHERE strpos({
            f"encode({column}, 'escape')" if data_type == "bytea" else f'"{column}"::text'
        }, $1) > 0)"""
        for table, column, data_type in columns
    ]
    return {
        column_name
        for (column_name,) in await server.fetch_rows(" UNION ALL ".join(searches), text)
    }


async def fetch_workspace_key(server, api, workspace="w"):
    query = "SELECT key FROM workspaces WHERE tenant = $1 AND id = $2"
    return (await server.fetch_rows(query, api.tenant, workspace))[0]["key"]


async def fetch_derived_rows(server, api):
    """Wait for the followers, and return the derived rows of workspace `w` by table."""
    assert (await api.get_json("/measures", wait=90))["settled"]
    assert (await api.get_json("/scores/aggregates", wait=90))["settled"]
    key, tables = await fetch_workspace_key(server, api), {}
    derived_tables = {policy.table.name for policy in list_table_policies(Lifecycle.DERIVED)}
    for table in {*derived_tables, "completions"} - {"cursors"}:
        rows = await server.fetch_rows(
            f"SELECT to_jsonb(t) FROM {table} t WHERE workspace = $1", key
        )
        tables[table] = [json.loads(row) for row in sorted(row for (row,) in rows)]
    tables["mentions"] = [row for row in tables["mentions"] if row["seq"]]
    return tables


async def run_command(server, *args, stdin=b""):
    """Run `evalr-server`, and return its exit status and its output."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *CLI_COMMAND,
        *args,
        env=server.env,
        stdin=pipe,
        stdout=pipe,
        stderr=asyncio.subprocess.STDOUT,
    )
    output, _ = await process.communicate(stdin)
    return process.returncode, output.decode()


@asynccontextmanager
async def hold_lock(server, statement, *args):
    """Hold the lock that `statement` takes. Yield a function that waits for a blocked backend."""
    conn = await asyncpg.connect(server.database_url)
    blocked_query = "SELECT pid FROM pg_stat_activity WHERE $1 = ANY(pg_blocking_pids(pid))"
    try:
        await conn.execute("BEGIN")
        await conn.execute(statement, *args)
        yield lambda: wait_until(lambda: server.fetch_rows(blocked_query, conn.get_server_pid()))
    finally:
        await conn.close()


def build_message_log(count, workspace="w"):
    """Build `count` message envelopes, 100 per thread, without the slower library."""
    return [
        {
            "seq": seq,
            "id": f"e{seq}",
            "ts": "2026-03-01T00:00:00Z",
            "workspace_id": workspace,
            "thread_id": (thread := f"t{seq // 100}"),
            "actor": {"kind": "user", "id": "u"},
            "event": {"type": "message_posted", "thread_id": thread}
            | {"message_id": f"m{seq}", "content": "Hello"},
        }
        for seq in range(1, count + 1)
    ]
