"""Computes a query's result in one snapshot, after waiting for the follower or from a cache.

The cache keeps dashboards from starving webhooks. Over large logs, a process computes one result at
a time, and reuses it briefly. A reused result is not `settled` if envelopes have arrived since.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import cast

from cachetools import TLRUCache

from app.db.pool import Connection
from app.log.followers import wait_for_follower
from app.log.workspaces import Workspace
from app.measures.projection import MEASURES_FOLLOWER
from app.measures.schemas import Freshness, MeasuresQuery
from app.measures.selection import Selection, load_selection
from app.service import Service

MIN_CACHED_ENVELOPES = 50_000
"""A result over fewer envelopes is always recomputed."""

CACHE_TTL_FACTOR = 50
"""A result is reused for this many times as long as it took to compute."""

MAX_CACHE_TTL_SECONDS = 5.0
MAX_CACHE_ENTRIES = 256

type Computation[T] = Callable[[Connection, Selection], Awaitable[T]]
type _CacheKey = tuple[str, str]


@dataclass(frozen=True)
class _CacheEntry:
    result: Freshness
    workspaces: dict[int, Workspace]
    ttl_seconds: float


class _ResultCache:
    """A service's recent results over large logs, and the limit on computing them."""

    def __init__(self, _service: Service) -> None:
        self.entries = TLRUCache[_CacheKey, _CacheEntry](
            MAX_CACHE_ENTRIES, ttu=lambda _, entry, now: now + entry.ttl_seconds
        )
        # Unlike a lock's, a semaphore's `locked()` is false only if acquiring it would not wait.
        self.computation_slot = asyncio.Semaphore(1)

    def find_result(self, key: _CacheKey, selection: Selection) -> Freshness | None:
        """Return the cached result, which is unsettled if `selection` has other log heads."""
        entry = self.entries.get(key)
        if entry is None:
            return None
        is_settled = entry.result.settled and entry.workspaces == selection.workspaces
        return entry.result.model_copy(update={"settled": is_settled})

    async def compute_and_store[T: Freshness](
        self, key: _CacheKey, conn: Connection, selection: Selection, compute: Computation[T]
    ) -> T:
        """Compute a result and cache it. The caller holds `computation_slot`."""
        start_time = time.monotonic()
        result = await compute(conn, selection)
        ttl_seconds = min(CACHE_TTL_FACTOR * (time.monotonic() - start_time), MAX_CACHE_TTL_SECONDS)
        self.entries[key] = _CacheEntry(result, selection.workspaces, ttl_seconds)
        return result


async def compute_result[T](
    service: Service, tenant: str, query: MeasuresQuery, compute: Computation[T]
) -> T:
    """Run `compute` in a snapshot in which the measures are settled, or after `query.wait` seconds.

    No connection is held while waiting.
    """
    deadline = time.monotonic() + query.wait
    can_wait = query.wait > 0
    while True:
        async with service.db.snapshot() as conn:
            selection = await load_selection(conn, tenant, query)
            if selection.is_settled or not can_wait:
                return await compute(conn, selection)
        workspaces = list(selection.workspaces.values())
        has_caught_up = await wait_for_follower(
            service, MEASURES_FOLLOWER, workspaces, timeout=deadline - time.monotonic()
        )
        can_wait = has_caught_up and time.monotonic() < deadline


async def compute_or_reuse_result[T: Freshness](
    service: Service, tenant: str, query: MeasuresQuery, compute: Computation[T]
) -> T:
    """Return a cached result of `query` over large logs, or else compute it.

    A query with `wait` bypasses the cache. Equal queries of one type must have the same `compute`.
    """
    if query.wait:
        return await compute_result(service, tenant, query, compute)
    cache, key = service.get_resource(_ResultCache), (tenant, repr(query))
    if key in cache.entries:
        async with service.db.connection() as conn:
            selection = await load_selection(conn, tenant, query)
        if _is_large_enough_to_cache(selection) and (cached := cache.find_result(key, selection)):
            return cast("T", cached)

    async with service.db.snapshot() as conn:
        selection = await load_selection(conn, tenant, query)
        if not _is_large_enough_to_cache(selection):
            return await compute(conn, selection)
        if not cache.computation_slot.locked():
            async with cache.computation_slot:
                return await cache.compute_and_store(key, conn, selection, compute)

    # Another computation is running, possibly of this query. Wait for it without a connection.
    async with cache.computation_slot:
        if cached := cache.find_result(key, selection):
            return cast("T", cached)
        async with service.db.snapshot() as conn:
            selection = await load_selection(conn, tenant, query)
            return await cache.compute_and_store(key, conn, selection, compute)


def _is_large_enough_to_cache(selection: Selection) -> bool:
    """Return whether the selected logs have enough envelopes for their results to be cached."""
    envelope_count = sum(workspace.head_seq for workspace in selection.workspaces.values())
    return envelope_count >= MIN_CACHED_ENVELOPES
