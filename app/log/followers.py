"""Followers derive rows from each workspace's log, processing every envelope once and in order.

A follower's step and its cursor commit together. Each workspace has its own cursors: a sequence
over all workspaces would commit out of order, and a follower would skip rows.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from app.db.locks import try_acquire_follower_locks
from app.db.pool import TRANSIENT_DATABASE_ERRORS, Connection
from app.log.envelopes import SentEnvelope, parse_stored_envelope
from app.log.ingest import LOG_APPENDED_TOPIC
from app.log.workspaces import Workspace
from app.service import Service

logger = logging.getLogger(__name__)

MAX_STEP_ENVELOPES = 4000
MAX_STEP_BYTES = 8 * 1024 * 1024
MAX_CONCURRENT_STEPS = 2
POLL_INTERVALS_PER_SCAN = 2
MAX_COOLDOWN_FACTOR = 8
"""A cooldown grows with the number of active workspaces, up to this multiple."""


@dataclass(frozen=True)
class LogRange:
    """The part of a workspace's log with `after_seq < seq <= last_seq`."""

    workspace: Workspace
    after_seq: int
    last_seq: int

    @property
    def bounds(self) -> tuple[int, int, int]:
        """The parameters of `workspace = $1 AND seq > $2 AND seq <= $3`."""
        return self.workspace.key, self.after_seq, self.last_seq

    async def fetch_envelopes(self, conn: Connection, *event_types: str) -> list[SentEnvelope]:
        """Return the range's envelopes that have one of `event_types`, in order."""
        rows = await conn.fetch(
            """SELECT body, type FROM envelopes
               WHERE workspace = $1 AND seq > $2 AND seq <= $3 AND type = ANY($4) ORDER BY seq""",
            *self.bounds,
            event_types,
        )
        return [parse_stored_envelope(row["body"], row["type"]) for row in rows]


@dataclass(frozen=True)
class Follower:
    """A projection of the log. After each step, its name is notified with the workspace's key."""

    name: str
    """Identifies its cursors in the database."""
    process_range: Callable[[Connection, LogRange], Awaitable[None]]
    """Runs in the step's transaction, so it must make no outbound calls."""
    upstream: Follower | None
    """The follower whose rows it reads and whose cursor it never passes, if any."""
    cooldown_seconds: float = 0.1
    """The delay before a workspace's next step, which batches envelopes into fewer steps."""


class _StepResult(NamedTuple):
    cursor_seq: int
    has_more: bool


async def wait_for_follower(
    service: Service,
    follower: Follower,
    workspaces: Sequence[Workspace],
    *,
    timeout: float,
    run_steps: bool = False,
) -> bool:
    """Wait up to `timeout` seconds for `follower` to reach each workspace's `head_seq`.

    Returns whether it has. No connection is held while waiting. With `run_steps`, this process
    runs any step whose lock is free, so no worker is needed, and workspaces that are being reset
    or erased are skipped.
    """
    deadline = time.monotonic() + timeout
    lagging = workspaces

    async def check_progress() -> bool:
        nonlocal lagging
        lagging = await _select_lagging_workspaces(
            service, follower, lagging, skip_cleared=run_steps
        )
        if lagging and run_steps:
            if follower.upstream:
                remaining = deadline - time.monotonic()
                await wait_for_follower(
                    service, follower.upstream, lagging, timeout=remaining, run_steps=True
                )
            with suppress(TimeoutError):  # A step may be waiting for a row lock.
                async with asyncio.timeout(_get_remaining_seconds(deadline)):
                    for workspace in lagging:
                        await _run_steps(service, follower, workspace)
            lagging = await _select_lagging_workspaces(
                service, follower, lagging, skip_cleared=True
            )
        return not lagging

    topic_key = workspaces[0].key if len(workspaces) == 1 else None
    return await service.notifier.poll_until(
        follower.name, topic_key, check_progress, timeout=timeout
    )


async def catch_up_follower(
    service: Service, follower: Follower, workspaces: Sequence[Workspace]
) -> None:
    """Bring `follower` to each workspace's `head_seq`, with or without a worker's help."""
    while not await wait_for_follower(  # noqa: ASYNC110
        service, follower, workspaces, timeout=math.inf, run_steps=True
    ):
        await asyncio.sleep(follower.cooldown_seconds)  # A shutdown ends waits, but not requests.


async def fetch_cursors(
    conn: Connection, follower: Follower, workspace_keys: Collection[int]
) -> dict[int, int]:
    """Return the last `seq` that `follower` has processed in each workspace, by key."""
    rows = await conn.fetch(
        "SELECT workspace, seq FROM cursors WHERE follower = $1 AND workspace = ANY($2)",
        follower.name,
        workspace_keys,
    )
    return dict.fromkeys(workspace_keys, 0) | {row["workspace"]: row["seq"] for row in rows}


async def catch_up_in_transaction(
    conn: Connection, follower: Follower, workspace: Workspace
) -> None:
    """Bring `follower` to `head_seq`, in a transaction that holds `Lock.WORKSPACE` exclusively."""
    while step := await _run_step(conn, follower, workspace.key):
        if not step.has_more or step.cursor_seq >= workspace.head_seq:
            return


async def run_follower(service: Service, follower: Follower) -> None:
    """Keep `follower` up to date in every workspace, in round-robin order, until cancelled."""
    due_keys: dict[int, None] = {}  # An ordered set.
    running_keys: set[int] = set()
    cooling_keys: set[int] = set()
    next_scan_time = 0.0

    async def advance_workspace(key: int) -> None:
        step = None
        try:
            step = await _try_run_step(service, follower, key)
        except TRANSIENT_DATABASE_ERRORS:
            pass  # The next scan finds the workspace again.
        except Exception:
            logger.exception("A follower failed", extra={"follower": follower.name, "key": key})
        running_keys.discard(key)
        if step and step.has_more:
            due_keys[key] = None
        else:
            cooling_keys.add(key)
            subscription.add_key()
            factor = min(1 + len(cooling_keys) // 4, MAX_COOLDOWN_FACTOR)
            await asyncio.sleep(follower.cooldown_seconds * factor)
            cooling_keys.discard(key)
        subscription.add_key()

    topic = follower.upstream.name if follower.upstream else LOG_APPENDED_TOPIC
    with service.notifier.subscribe(topic) as subscription:
        async with asyncio.TaskGroup() as steps:
            while True:
                if time.monotonic() > next_scan_time:
                    due_keys |= dict.fromkeys(await _scan_lagging_keys(service, follower))
                    scan_interval = POLL_INTERVALS_PER_SCAN * service.settings.poll_interval
                    next_scan_time = time.monotonic() + scan_interval
                ready_keys = (
                    key for key in due_keys if key not in running_keys and key not in cooling_keys
                )
                for key in list(islice(ready_keys, MAX_CONCURRENT_STEPS - len(running_keys))):
                    del due_keys[key]
                    running_keys.add(key)
                    steps.create_task(advance_workspace(key))
                notified_keys = await subscription.wait_for_keys()
                due_keys |= dict.fromkeys(int(key) for key in notified_keys if key)


async def _select_lagging_workspaces(
    service: Service, follower: Follower, workspaces: Sequence[Workspace], *, skip_cleared: bool
) -> list[Workspace]:
    """Return the `workspaces` in which the follower's cursor is before `head_seq`.

    With `skip_cleared`, those that are being reset or erased are omitted.
    """
    async with service.db.connection() as conn:
        rows = await conn.fetch(
            """SELECT target.key FROM unnest($2::bigint[], $3::bigint[]) AS target (key, head_seq)
               JOIN workspaces ON workspaces.key = target.key
               LEFT JOIN cursors ON workspace = target.key AND follower = $1
               WHERE coalesce(seq, 0) < least(target.head_seq, workspaces.head_seq)
                 AND NOT ($4 AND clearings > 0)""",
            follower.name,
            [workspace.key for workspace in workspaces],
            [workspace.head_seq for workspace in workspaces],
            skip_cleared,
        )
    lagging_keys = {row["key"] for row in rows}
    return [workspace for workspace in workspaces if workspace.key in lagging_keys]


async def _scan_lagging_keys(service: Service, follower: Follower) -> list[int]:
    """Return the key of every workspace in which the follower has a step to run."""
    try:
        async with service.db.connection() as conn:
            rows = await conn.fetch(
                """SELECT key FROM workspaces
                   LEFT JOIN cursors own ON own.workspace = key AND own.follower = $1
                   LEFT JOIN cursors upstream ON upstream.workspace = key AND upstream.follower = $2
                   WHERE clearings = 0 AND coalesce(own.seq, 0) <
                         CASE WHEN $2 IS NULL THEN head_seq ELSE coalesce(upstream.seq, 0) END""",
                follower.name,
                follower.upstream and follower.upstream.name,
            )
    except TRANSIENT_DATABASE_ERRORS:
        return []
    return [row["key"] for row in rows]


def _get_remaining_seconds(deadline: float) -> float | None:
    """Return the seconds until a monotonic `deadline`, or `None` if it is infinite."""
    return None if math.isinf(deadline) else deadline - time.monotonic()


async def _run_steps(service: Service, follower: Follower, workspace: Workspace) -> None:
    """Run steps until the follower reaches `head_seq`, or another transaction has its lock."""
    while step := await _try_run_step(service, follower, workspace.key):
        if not step.has_more or step.cursor_seq >= workspace.head_seq:
            return


async def _try_run_step(service: Service, follower: Follower, key: int) -> _StepResult | None:
    """Run one step in a new transaction, unless another transaction holds one of its locks."""
    async with service.db.transaction() as conn:
        if not await try_acquire_follower_locks(conn, follower.name, key):
            return None
        step = await _run_step(conn, follower, key, synchronous_commit=False)
    if step:
        service.notifier.queue_notification(follower.name, key)
    return step


async def _run_step(
    conn: Connection, follower: Follower, key: int, *, synchronous_commit: bool = True
) -> _StepResult | None:
    """Process the next range and advance the cursor. Return `None` if there is no range.

    A step that commits alone needs no `synchronous_commit`: if a crash loses it, it is run again.
    """
    row = await conn.fetchrow(
        """SELECT key, tenant, id, head_seq, coalesce(own.seq, 0) AS cursor_seq,
                  CASE WHEN $2::text IS NULL THEN head_seq ELSE coalesce(upstream.seq, 0) END
                      AS available_seq,
                  CASE WHEN NOT $4 THEN set_config('synchronous_commit', 'off', true) END
           FROM workspaces
           LEFT JOIN cursors own ON own.workspace = key AND own.follower = $1
           LEFT JOIN cursors upstream ON upstream.workspace = key AND upstream.follower = $2
           WHERE clearings = 0 AND key = $3""",
        follower.name,
        follower.upstream and follower.upstream.name,
        key,
        synchronous_commit,
    )
    if row is None or row["cursor_seq"] >= row["available_seq"]:
        return None
    workspace = Workspace.from_row(row)
    last_seq = await _find_range_end(conn, key, row["cursor_seq"], row["available_seq"])
    await follower.process_range(conn, LogRange(workspace, row["cursor_seq"], last_seq))
    await conn.execute(
        """INSERT INTO cursors (workspace, follower, seq) VALUES ($1, $2, $3)
           ON CONFLICT (workspace, follower) DO UPDATE SET seq = $3""",
        key,
        follower.name,
        last_seq,
    )
    return _StepResult(last_seq, has_more=last_seq < row["available_seq"])


async def _find_range_end(conn: Connection, key: int, after_seq: int, available_seq: int) -> int:
    """Return the last `seq` of a range within `MAX_STEP_ENVELOPES` and `MAX_STEP_BYTES`."""
    return await conn.fetchval(
        """SELECT coalesce(max(seq), $3) FROM (
               SELECT seq, sum(pg_column_size(body)) OVER (ORDER BY seq) - pg_column_size(body)
                      AS bytes_before
               FROM envelopes WHERE workspace = $1 AND seq > $2 AND seq <= $3
               ORDER BY seq LIMIT $4
           ) candidates WHERE bytes_before < $5""",
        key,
        after_seq,
        available_seq,
        MAX_STEP_ENVELOPES,
        MAX_STEP_BYTES,
    )
