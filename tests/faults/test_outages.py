"""Responses during a Postgres crash or stall, pool exhaustion, and a graceful shutdown."""

import asyncio
import json

import asyncpg
import pytest

from tests.harness.api import assert_problem
from tests.harness.chats import ChatSimulator
from tests.harness.concurrency import wait_until
from tests.harness.rules import put_judge, put_rule, wait_for_rule
from tests.harness.servers import PROCESS_TIMEOUT_SECONDS

POOL_SIZE = 4


@pytest.fixture(scope="module")
def server(launch_server, disposable_postgres):
    """A server on the disposable Postgres, whose API process supervises the worker."""
    env = {"EVALR_POOL_SIZE": str(POOL_SIZE), "EVALR_DATABASE_TIMEOUT": "5"}
    url = disposable_postgres.create_database()
    with launch_server(database_url=url, env=env, supervise_worker=True) as server:
        yield server


@pytest.fixture
async def chats(api):
    """A workspace with one turn, which a rule has judged."""
    await put_judge(api)
    await put_rule(api)
    chats = await ChatSimulator.open(api)
    await chats.post_webhook(await chats.add_turn())
    assert await wait_for_rule(api) == {"judged": 1}
    return chats


@pytest.fixture
async def locking_connection(server):
    """A connection whose lock on `envelopes` blocks every delivery until it is closed."""
    conn = await asyncpg.connect(server.database_url)
    await conn.execute("BEGIN; LOCK TABLE envelopes")
    yield conn
    await conn.close()


async def wait_for_blocked_deliveries(server, count):
    """Wait until at least `count` deliveries are waiting for the table lock."""
    query = "SELECT FROM pg_locks WHERE NOT granted AND mode = 'RowExclusiveLock'"
    await wait_until(lambda: server.fetch_rows(query), lambda rows: len(rows) >= count)


def assert_retryable_error(response):
    """Assert that `response` is a 503 with a `Retry-After` header."""
    assert_problem(response, 503, "unavailable")
    assert int(response.headers["retry-after"]) > 0


async def assert_service_recovers(chats):
    """Assert that the service becomes ready and judges a second turn."""
    await wait_until(lambda: chats.api.get("/readyz"), lambda response: response.is_success)
    await chats.post_webhook(await chats.add_turn())
    assert await wait_for_rule(chats.api) == {"judged": 2}


async def test_database_crash_during_a_delivery_returns_503_and_stores_nothing(
    server, api, chats, disposable_postgres, locking_connection
):
    other_chats = await ChatSimulator.open(api, "other")
    webhook = await other_chats.build_webhook(await other_chats.add_turn())
    delivery = asyncio.create_task(api.post("/webhooks/turn-ended", json=webhook))
    await wait_for_blocked_deliveries(server, 1)
    await disposable_postgres.crash()
    assert_retryable_error(await delivery)
    await assert_service_recovers(chats)
    assert_problem(await api.get("/workspaces/other"), 404)


async def test_unresponsive_database_returns_503_for_every_request(
    server, api, chats, disposable_postgres
):
    with disposable_postgres.suspend_processes():
        paths = ["/readyz", "/measures", "/jobs", "/status", "/workspaces"] * 2
        for response in await asyncio.gather(*map(api.get, paths)):
            assert_retryable_error(response)
        assert (await api.get("/healthz")).is_success
    await assert_service_recovers(chats)
    assert "The database is reachable again" in server.log


async def test_exhausted_pool_returns_503_and_blocked_deliveries_complete(
    server, api, locking_connection
):
    simulators = [await ChatSimulator.open(api, f"w{number}") for number in range(POOL_SIZE)]
    deliveries = asyncio.gather(
        *[chats.post_webhook(await chats.add_turn()) for chats in simulators]
    )
    await wait_for_blocked_deliveries(server, POOL_SIZE)
    assert_retryable_error(await api.get("/workspaces"))
    await locking_connection.close()
    await deliveries
    assert [workspace["head_seq"] for workspace in await api.list_items("/workspaces")] == [
        chats.sent_count for chats in simulators
    ]


async def test_internal_error_is_logged_with_the_trace_id_of_the_request(server, api):
    trace_id = "0af7651916cd43dd8448eb211c80319c"
    await server.fetch_rows("ALTER TABLE jobs RENAME TO hidden")
    response = await api.get("/jobs", headers={"traceparent": f"00-{trace_id}-{'1' * 16}-01"})
    await server.fetch_rows("ALTER TABLE hidden RENAME TO jobs")
    assert_problem(response, 500, "internal")
    [record] = [json.loads(line) for line in server.log.splitlines() if "UndefinedTable" in line]
    assert (record["trace_id"], record["route"]) == (trace_id, "GET /jobs")


async def test_sigterm_completes_deliveries_and_ends_long_polls(
    server, api, chats, locking_connection
):
    long_poll = asyncio.create_task(api.get_json("/verdicts", cursor=10**17, wait=300))
    delivery = asyncio.create_task(chats.post_webhook(await chats.add_turn()))
    await wait_for_blocked_deliveries(server, 1)
    server.process.terminate()
    assert (await asyncio.wait_for(long_poll, PROCESS_TIMEOUT_SECONDS))["items"] == []
    await locking_connection.close()
    await delivery
    assert await asyncio.to_thread(server.process.wait, PROCESS_TIMEOUT_SECONDS) == 0
    assert await server.fetch_rows("SELECT FROM workers") == []
    server.start()
    assert await wait_for_rule(api) == {"judged": 2}
