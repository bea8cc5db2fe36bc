"""Mirrors copy a tenant's scores to Langfuse and OpenTelemetry, and its score configs to Langfuse.

Each of a tenant's mirrors runs as its own task, under a lease, so a failing one delays no other.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import groupby

import sqlalchemy as sa

from app.base.concurrency import run_in_background
from app.catalog.queries import list_feedback_types
from app.db.pool import TRANSIENT_DATABASE_ERRORS
from app.db.statements import execute_statement
from app.integrations.evaluation_events import (
    EventExportError,
    export_events,
    is_event_export_enabled,
)
from app.integrations.langfuse.clients import get_score_sink, get_sdk_client
from app.integrations.langfuse.errors import LangfuseError
from app.integrations.langfuse.score_configs import create_missing_configs
from app.integrations.langfuse.scores import SCORE_BATCH_SIZE
from app.scores.outbox import (
    LANGFUSE_MIRROR,
    OPENTELEMETRY_MIRROR,
    OutboxEntry,
    fetch_due_entries,
    record_delivery,
)
from app.scores.storage import SCHEMA_HASH_SQL
from app.scores.tables import score_mirrors
from app.service import Service

logger = logging.getLogger(__name__)

CONFIGS_MIRROR = "langfuse_configs"

SCAN_INTERVAL_SECONDS = 0.5
"""It also batches a slow stream of scores, which keeps requests far below Langfuse's rate limit."""

MAX_BACKOFF_SECONDS = 30
MAX_RETRY_AFTER_SECONDS = 3600
MAX_REPORTED_CONFIGS = 10


async def dispatch_mirrors(service: Service) -> None:
    """Lease and start every mirror that has work due, until cancelled."""
    async with asyncio.TaskGroup() as mirror_tasks:
        while True:
            with suppress(*TRANSIENT_DATABASE_ERRORS):
                for mirror in await _find_due_mirrors(service):
                    if await mirror.try_acquire_lease():
                        mirror_tasks.create_task(mirror.run_and_release())
            await asyncio.sleep(SCAN_INTERVAL_SECONDS)


async def _find_due_mirrors(service: Service) -> list[_Mirror]:
    """Return the mirrors that have work, and are neither leased nor backing off."""
    projects = service.config.langfuse
    async with service.db.connection() as conn:
        rows = await conn.fetch(
            f"""WITH projects AS (
                    SELECT * FROM unnest($1::text[], $2::text[]) AS project (tenant, address)
                ), mirrors AS (
                    SELECT tenant, $3::text AS mirror, NULL AS configs_hash FROM projects
                    UNION ALL
                    SELECT name, $4::text, NULL FROM tenants WHERE $5
                    UNION ALL
                    SELECT tenant, $6::text, md5(concat(address, (
                        SELECT string_agg(name || {SCHEMA_HASH_SQL}, '' ORDER BY name)
                        FROM feedback_types WHERE tenant = projects.tenant
                    ))) FROM projects WHERE tenant IN (SELECT name FROM tenants)
                )
                SELECT tenant, mirror, configs_hash
                FROM mirrors LEFT JOIN score_mirrors USING (tenant, mirror)
                WHERE coalesce(greatest(held_until, retry_at) <= now(), true) AND CASE
                    WHEN configs_hash IS NOT NULL THEN configs_hash IS DISTINCT FROM synced
                    ELSE (SELECT min(due_at) FROM score_outbox
                          WHERE tenant = mirrors.tenant AND mirror = mirrors.mirror) <= now()
                END""",
            list(projects),
            [f"{project.base_url} {project.public_key}" for project in projects.values()],
            LANGFUSE_MIRROR,
            OPENTELEMETRY_MIRROR,
            is_event_export_enabled(),
            CONFIGS_MIRROR,
        )
    return [_Mirror(service, row["tenant"], row["mirror"], row["configs_hash"]) for row in rows]


@dataclass(frozen=True)
class _Mirror:
    """One run of a tenant's mirror.

    If a slow worker's lease expires, scores are sent twice, and the second copy replaces the first.
    """

    service: Service
    tenant: str
    name: str
    configs_hash: str | None
    """For `CONFIGS_MIRROR`, a hash of the project and of the feedback types to sync to it."""

    @property
    def _lease_duration(self) -> timedelta:
        return timedelta(seconds=self.service.settings.lease_duration)

    async def try_acquire_lease(self) -> bool:
        """Lease the mirror, unless it is leased or backing off, and return whether it did."""
        async with self.service.db.connection() as conn:
            row = await conn.fetchrow(
                """INSERT INTO score_mirrors (tenant, mirror, held_until)
                   SELECT name, $2, now() + $3 FROM tenants WHERE name = $1
                   ON CONFLICT (tenant, mirror) DO UPDATE SET held_until = excluded.held_until
                   WHERE greatest(score_mirrors.held_until, score_mirrors.retry_at) <= now()
                   RETURNING held_until""",
                self.tenant,
                self.name,
                self._lease_duration,
            )
        return row is not None

    async def run_and_release(self) -> None:
        """Do all the work that is due, or back off after a failure. Then release the lease."""
        with suppress(*TRANSIENT_DATABASE_ERRORS):
            async with run_in_background(self._maintain_lease()):
                try:
                    if self.name == CONFIGS_MIRROR:
                        await self._sync_configs()
                    else:
                        await self._send_due_scores()
                except LangfuseError as error:
                    await self._record_error_and_back_off(str(error), error.retry_after)
                except EventExportError as error:
                    await self._record_error_and_back_off(str(error))
                except TRANSIENT_DATABASE_ERRORS:
                    raise
                except Exception:
                    logger.exception("A mirror failed", extra={"tenant": self.tenant})
                    await self._record_error_and_back_off(
                        "The mirror failed. The worker's log has the cause."
                    )
            await self._update_state(held_until=sa.func.now())

    async def _send_due_scores(self) -> None:
        """Send the outbox's due scores in batches, and record each acceptance or rejection."""
        has_more = True
        while has_more:
            async with self.service.db.connection() as conn:
                entries = await fetch_due_entries(conn, self.tenant, self.name)
            if not entries:
                return
            has_more = len(entries) == SCORE_BATCH_SIZE
            if self.name == LANGFUSE_MIRROR:
                sink = get_score_sink(self.service, self.tenant)
                rejections = await sink.send_scores([entry.score for entry in entries])
            else:
                entries, rejections = await self._export_entries(entries), {}
            if len(rejections) < len(entries):
                await self._record_success()
            async with self.service.db.transaction() as conn:
                await record_delivery(conn, self.name, entries, rejections)
            if rejections:
                await self._record_error(next(iter(rejections.values())).reason)

    async def _export_entries(self, entries: Sequence[OutboxEntry]) -> list[OutboxEntry]:
        """Export `entries` as evaluation events, and return those that were exported.

        A full batch may end partway through a piece of feedback, so that one waits for the next.
        """
        groups = [list(group) for _, group in groupby(entries, lambda entry: entry.feedback_key)]
        if len(entries) == SCORE_BATCH_SIZE and len(groups) > 1:
            groups.pop()
        await export_events(self.service, ([entry.score for entry in group] for group in groups))
        return [entry for group in groups for entry in group]

    async def _sync_configs(self) -> None:
        """Create the score configs that the tenant's Langfuse lacks, and record invalid names."""
        async with self.service.db.connection() as conn:
            feedback_types = await list_feedback_types(conn, self.tenant)
        configs = [
            config for feedback_type in feedback_types for config in feedback_type.score_configs
        ]
        client = await get_sdk_client(self.service, self.tenant)
        invalid_names = await create_missing_configs(client, configs)
        await self._record_success()
        if invalid_names:
            names = ", ".join(invalid_names[:MAX_REPORTED_CONFIGS])
            await self._record_error(
                f"Langfuse accepts no config for {names}. A name has at most 35 letters, digits, "
                "spaces and `_.()-`. Their scores are still mirrored."
            )
        await self._update_state(synced=self.configs_hash)

    async def _maintain_lease(self) -> None:
        """Renew the mirror's lease at each third of its duration, until cancelled."""
        while True:
            await asyncio.sleep(self._lease_duration.total_seconds() / 3)
            with suppress(*TRANSIENT_DATABASE_ERRORS):
                await self._update_state(held_until=sa.func.now() + self._lease_duration)

    async def _record_success(self) -> None:
        """Set the mirror's `last_success_at`, and reset its failure count and its backoff."""
        await self._update_state(failures=0, retry_at=None, last_success_at=sa.func.now())

    async def _record_error(self, message: str) -> None:
        """Store `message` as the mirror's `last_error`, without starting a backoff."""
        await self._update_state(last_error=message, last_error_at=sa.func.now())

    async def _record_error_and_back_off(self, message: str, retry_after: float = 0) -> None:
        """Store `message` as `last_error`, and back off for at least `retry_after` seconds."""
        async with self.service.db.connection() as conn:
            await conn.execute(
                """UPDATE score_mirrors
                   SET last_error = $3, last_error_at = now(), failures = failures + 1,
                       retry_at = now() + interval '1 second'
                           * greatest($4, least(2 ^ least(failures - 1, 20), $5))
                   WHERE tenant = $1 AND mirror = $2""",
                self.tenant,
                self.name,
                message,
                min(retry_after, MAX_RETRY_AFTER_SECONDS),
                MAX_BACKOFF_SECONDS,
            )

    async def _update_state(self, **values: object) -> None:
        """Set columns of the mirror's row in `score_mirrors`."""
        statement = sa.update(score_mirrors).filter_by(tenant=self.tenant, mirror=self.name)
        async with self.service.db.connection() as conn:
            await execute_statement(conn, statement.values(values))
