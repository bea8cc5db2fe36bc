"""The erasure policy of rules, their outcomes and their previews."""

from app.db.lifecycles import Lifecycle, TablePolicy
from app.db.pool import Connection
from app.jobs.erasure import REDACTED_MESSAGE, JobPolicy, JsonObject
from app.rules.tables import rule_backfills, rule_outcomes, rules, verdicts_under_way


def _redact_preview(result: JsonObject) -> JsonObject:
    """Return a preview job's `result` with its `first_error`, which may quote users, redacted."""
    return result | {"first_error": REDACTED_MESSAGE} if result.get("first_error") else result


TABLE_POLICIES = [
    TablePolicy(rule_outcomes, Lifecycle.RECORDED),
    TablePolicy(verdicts_under_way, Lifecycle.CASCADED),
    TablePolicy(rules, Lifecycle.TENANT),
    TablePolicy(rule_backfills, Lifecycle.TENANT),
]
JOB_POLICIES = [
    JobPolicy(
        "rule_preview", "log", definition_parameter="definition", redact_result=_redact_preview
    )
]


async def lock_backfills(conn: Connection, tenant: str) -> None:
    """Lock a tenant's backfills, so that none enqueues turns until the transaction ends."""
    await conn.execute(
        """SELECT FROM rule_backfills WHERE rule IN (SELECT key FROM rules WHERE tenant = $1)
           ORDER BY rule FOR UPDATE""",
        tenant,
    )


async def pause_tenant_rules(conn: Connection, tenant: str) -> None:
    """Pause all of a tenant's rules."""
    await conn.execute("UPDATE rules SET paused = true WHERE tenant = $1", tenant)
