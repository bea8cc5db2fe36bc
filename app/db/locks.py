"""Every advisory lock that the service takes. Each is held until its transaction ends."""

from collections.abc import Iterable
from enum import Enum, auto
from hashlib import blake2b

from app.db.pool import Connection


class Lock(Enum):
    """The kinds of lock. To avoid deadlocks, a transaction acquires them in this order."""

    MIGRATION = auto()
    """Serializes schema migrations."""
    IDEMPOTENCY_KEY = auto()
    """Per tenant and key: serializes requests that repeat an `Idempotency-Key`."""
    FIRST_API_KEY = auto()
    """Serializes the creation of the first API key."""
    RULE = auto()
    """Per tenant and name: serializes changes to a rule."""
    EXPERIMENT = auto()
    """Per tenant and id: serializes a retry of an experiment with its deletion."""
    JUDGES = auto()
    """Per tenant: serializes changes to judges and their versions."""
    REVIEWS = auto()
    """Per tenant: serializes the sampling and the deletion of reviews."""
    SCORING_QUEUE = auto()
    """Per queue and tenant: lets one worker at a time score a tenant's backlog."""
    IMPORTS = auto()
    """Per tenant: shared by dataset imports, and exclusive for an erasure."""
    WORKSPACE = auto()
    """Per workspace key: shared by whatever derives rows from the log, and exclusive for an
    erasure, a reset or a rebuild."""
    FOLLOWER = auto()
    """Per follower and workspace key: lets one transaction at a time advance a cursor."""
    SCORES = auto()
    """Per workspace key: serializes writes to its scores."""
    DATASET = auto()
    """Per tenant and name: serializes changes to a dataset's versions."""

    def compute_key(self, *scope: str | int) -> int:
        """Return the 64-bit advisory lock key of this kind of lock for `scope`."""
        digest = blake2b(repr((self.name, *scope)).encode(), digest_size=8).digest()
        return int.from_bytes(digest, signed=True)


async def acquire_lock(
    conn: Connection, lock: Lock, *scope: str | int, shared: bool = False
) -> None:
    """Wait for the lock of `scope`, such as a tenant and a name."""
    await _acquire_advisory_locks(conn, [lock.compute_key(*scope)], shared)


async def acquire_workspace_locks(
    conn: Connection, lock: Lock, workspace_keys: Iterable[int], *, shared: bool = False
) -> None:
    """Wait for one lock per workspace, in ascending order of key."""
    await _acquire_advisory_locks(
        conn, [lock.compute_key(key) for key in sorted(workspace_keys)], shared
    )


async def try_acquire_lock(conn: Connection, lock: Lock, *scope: str | int) -> bool:
    """Acquire the exclusive lock of `scope` if it is free, and return whether it was."""
    return await conn.fetchval("SELECT pg_try_advisory_xact_lock($1)", lock.compute_key(*scope))


async def try_acquire_follower_locks(conn: Connection, follower: str, workspace_key: int) -> bool:
    """Try the shared `WORKSPACE` lock and the `FOLLOWER` lock, in one round trip."""
    return await conn.fetchval(
        "SELECT pg_try_advisory_xact_lock_shared($1) AND pg_try_advisory_xact_lock($2)",
        Lock.WORKSPACE.compute_key(workspace_key),
        Lock.FOLLOWER.compute_key(follower, workspace_key),
    )


async def _acquire_advisory_locks(conn: Connection, keys: list[int], shared: bool) -> None:
    """Wait for the advisory lock of each of `keys`, in order, shared or exclusive."""
    function = "pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock"
    await conn.execute(f"SELECT {function}(key) FROM unnest($1::bigint[]) AS key", keys)
