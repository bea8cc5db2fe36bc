"""Results over large logs are computed one at a time, and briefly reused."""

import asyncio

import pytest

from app.measures import results
from app.measures.schemas import MeasuresQuery
from app.service import open_service
from app.settings import Settings
from tests.harness.chats import ChatSimulator


class RecordingComputation:
    """A computation that counts its calls, and how many of them overlap."""

    def __init__(self):
        self.call_count = 0
        self.running_count = 0
        self.max_running_count = 0

    async def __call__(self, _conn, selection):
        self.call_count += 1
        self.running_count += 1
        self.max_running_count = max(self.max_running_count, self.running_count)
        await asyncio.sleep(0.1)
        self.running_count -= 1
        return selection.freshness


@pytest.fixture
async def chats(api):
    """A simulator whose first turn the follower has processed."""
    chats = await ChatSimulator.open(api)
    await chats.add_turn()
    await chats.send_envelopes()
    await api.get_json("/measures", wait=90)
    return chats


@pytest.fixture
def computation():
    return RecordingComputation()


@pytest.fixture
async def get_result(server, api, chats, computation, monkeypatch):
    """A function that queries a service with four connections, for which every log is large."""
    monkeypatch.setattr(results, "MIN_CACHED_ENVELOPES", 0)
    async with open_service(Settings(pool_size=4), server.database_url) as service:

        def get_result(tenant=api.tenant, **parameters):
            query = MeasuresQuery(**parameters)
            return results.compute_or_reuse_result(service, tenant, query, computation)

        yield get_result


async def test_concurrent_queries_run_one_at_a_time_and_once_each(get_result, computation):
    await asyncio.gather(*(get_result(window=index % 3) for index in range(12)))
    assert (computation.call_count, computation.max_running_count) == (3, 1)


async def test_reused_result_is_unsettled_after_new_envelopes(get_result, computation, chats):
    assert (await get_result()).settled
    assert (await get_result()).settled
    await chats.add_turn()
    await chats.send_envelopes()
    assert not (await get_result()).settled
    assert computation.call_count == 1
    assert (await get_result(wait=90)).settled
    assert computation.call_count == 2


async def test_result_is_not_reused_by_another_tenant(get_result, other_api):
    assert (await get_result()).as_of is not None
    assert (await get_result(other_api.tenant)).as_of is None


async def test_result_expires(get_result, computation, monkeypatch):
    monkeypatch.setattr(results, "MAX_CACHE_TTL_SECONDS", 0.01)
    await get_result()
    await asyncio.sleep(0.02)
    await get_result()
    assert computation.call_count == 2


async def test_result_over_a_small_log_is_not_reused(get_result, computation, monkeypatch):
    monkeypatch.setattr(results, "MIN_CACHED_ENVELOPES", 1000)
    await get_result()
    await get_result()
    assert computation.call_count == 2
