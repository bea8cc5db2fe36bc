"""Direct database writes: verdicts, and the effect of restoring a backup."""

from artifactr.core import ThreadTarget

from app.db.pool import open_database
from app.log.workspaces import get_workspace
from app.verdicts.queries import NewVerdict, store_verdicts


def build_thread_verdict(thread_id, seq=1, **fields):
    """Return the fields of a verdict on a thread, with `fields` overriding the defaults."""
    verdict = {
        "target": ThreadTarget(thread_id=thread_id),
        "thread_id": thread_id,
        "seq": seq,
        "evaluator": "judge",
        "version": "v1",
        "feedback_type": "rating",
        "value": {"stars": 4},
    }
    return verdict | fields


async def insert_verdicts(conn, api, verdicts, workspace_id="w"):
    """Insert `verdicts` in the transaction of `conn`, and return their ids."""
    workspace = await get_workspace(conn, api.tenant, workspace_id)
    return await store_verdicts(
        conn, [NewVerdict(workspace=workspace.key, **fields) for fields in verdicts]
    )


async def record_verdicts(server, api, *verdicts, workspace_id="w"):
    """Commit `verdicts` as a rule or a review would, and return their ids."""
    async with open_database(server.database_url, size=1) as db, db.transaction() as conn:
        return [
            str(verdict_id)
            for verdict_id in await insert_verdicts(conn, api, verdicts, workspace_id)
        ]


async def simulate_restore(server, api, head_seq):
    """Reset the tenant to a backup that has no verdicts and whose logs end at `head_seq`."""
    tenant_filter = "workspace IN (SELECT key FROM workspaces WHERE tenant = $1)"
    await server.fetch_rows(
        f"""WITH deleted_envelopes AS (DELETE FROM envelopes WHERE {tenant_filter}
                     AND seq > $2),
                 rewound_cursors AS (UPDATE cursors SET seq = least(seq, $2)
                     WHERE {tenant_filter}),
                 deleted_turns AS (DELETE FROM turns WHERE {tenant_filter}
                     AND start_seq > $2),
                 deleted_revisions AS (DELETE FROM revisions WHERE {tenant_filter}
                     AND seq > $2),
                 deleted_verdicts AS (DELETE FROM verdicts WHERE tenant = $1),
                 deleted_clocks AS (DELETE FROM verdict_clocks WHERE tenant = $1),
                 deleted_types AS (DELETE FROM feedback_types WHERE tenant = $1)
            UPDATE workspaces SET head_seq = $2 WHERE tenant = $1""",
        api.tenant,
        head_seq,
    )
