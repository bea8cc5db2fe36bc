"""The `rebuild` and `tenants` commands."""

import asyncio

from app.db.lifecycles import DELETE_BATCH_SIZE
from tests.harness.api import assert_problem
from tests.harness.concurrency import wait_until
from tests.harness.rules import DISTANT_PAST, put_model_judge, put_rule, wait_for_rule
from tests.harness.servers import CLI_COMMAND
from tests.harness.simulation import Rating, read_wire_log, simulate_workspace
from tests.privacy.helpers import (
    build_message_log,
    fetch_derived_rows,
    fetch_workspace_key,
    hold_lock,
    run_command,
    run_erasure,
)


async def test_rebuild_restores_derived_rows_without_judging_or_mirroring(server, stub, langfuse):
    project = langfuse.projects["rebuilt"]
    async with server.create_client("rebuilt") as api:
        await api.register_feedback_types(Rating)
        await api.send_envelopes(await read_wire_log(await simulate_workspace(500, seed=3)))
        await put_model_judge(api)
        fields = {"completed": "size(turns) > 3", "quality": "3"}
        judge = {"kind": "expression", "feedback_type": "task_completion", "input": "transcript"}
        await api.request_json("PUT", "/judges/ends", judge | {"fields": fields})
        await put_rule(api, judges=["llm"], since=DISTANT_PAST)
        await put_rule(api, "threads", judges=["ends"], on="thread", since=DISTANT_PAST)
        assert (await wait_for_rule(api))["judged"] and (await wait_for_rule(api, "threads"))[
            "judged"
        ]
        await run_erasure(api, "thread_1")
        rows, key = await fetch_derived_rows(server, api), await fetch_workspace_key(server, api)
        outbox_query = "SELECT score_id FROM score_outbox WHERE workspace = $1"
        await wait_until(
            lambda: server.fetch_rows(outbox_query, key), lambda outbox_rows: not outbox_rows
        )
        await server.fetch_rows(
            """INSERT INTO score_outbox (score_id, workspace, mirror, tenant, due_at, refusal)
               SELECT id, workspace, 'langfuse', tenant, NULL, 'No' FROM scores
               WHERE workspace = $1 LIMIT 1""",
            key,
        )
        rejected_scores, verdicts = (
            await server.fetch_rows(outbox_query, key),
            await api.list_items("/verdicts"),
        )
        calls, requests = len(stub.calls), len(project.requests)
        for corruption in (
            "DELETE FROM drafts",
            "DELETE FROM turns",
            "UPDATE scores SET number = 0",
        ):
            await server.fetch_rows(f"{corruption} WHERE workspace = $1", key)

        status, output = await run_command(server, "rebuild", "--tenant", "rebuilt")

        assert (status, output.split("\t")[:2]) == (0, ["rebuilt", "w"]), output
        assert await server.fetch_rows(outbox_query, key) == rejected_scores
        assert await fetch_derived_rows(server, api) == rows
        assert "queued" not in await wait_for_rule(api)
        assert await api.list_items("/verdicts") == verdicts
        assert (len(stub.calls), len(project.requests)) == (calls, requests)


async def test_tenant_deletion_requires_confirmation(server, api):
    await api.send_envelopes(build_message_log(3))

    assert (await run_command(server, "tenants", "delete", api.tenant, stdin=b"n\n"))[0] == 1
    status, output = await run_command(server, "tenants", "delete", "nobody", "--yes")

    assert (status, "no tenant `nobody`" in output) == (1, True)
    assert f"{api.tenant}\t1\t1\tactive\n" in (await run_command(server, "tenants", "list"))[1]


async def test_worker_finishes_tenant_erasure_after_the_command_is_killed(server, api):
    await api.send_envelopes(log := build_message_log(DELETE_BATCH_SIZE + 500))
    await api.get_json("/measures", wait=90)
    key = await fetch_workspace_key(server, api)
    lock_statement = "SELECT FROM envelopes WHERE workspace = $1 AND seq = $2 FOR UPDATE"

    async with hold_lock(server, lock_statement, key, len(log)) as wait_for_blocked_backend:
        process = await asyncio.create_subprocess_exec(
            *CLI_COMMAND, "tenants", "delete", api.tenant, "--yes", env=server.env
        )
        await wait_for_blocked_backend()
        process.kill()
        await process.wait()
        assert_problem(await api.get("/workspaces"), 401)

    tenant_query = "SELECT FROM tenants WHERE name = $1"
    await wait_until(lambda: server.fetch_rows(tenant_query, api.tenant), lambda rows: not rows)
    for table in ("envelopes", "threads", "cursors"):
        assert not await server.fetch_rows(f"SELECT FROM {table} WHERE workspace = $1", key)
