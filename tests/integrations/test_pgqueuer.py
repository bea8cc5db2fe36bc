"""The queue's schema in new and upgraded databases, and the settings that pgqueuer runs with."""

import asyncio
import os
import subprocess
import sys
from contextlib import asynccontextmanager

import asyncpg
from alembic import command
from alembic.config import Config
from pgqueuer import Queries

from app.db.migrations import MIGRATIONS_DIRECTORY, migrate_database
from app.db.postgres_user import get_postgres_bin_directory
from app.integrations.pgqueuer.driver import RetryingDriver
from app.jobs.consumer import consume_queue
from app.jobs.queue import QueueTask, enqueue_items
from app.service import open_service
from app.settings import Settings
from tests.harness.servers import create_database


@asynccontextmanager
async def open_connection(database_url):
    conn = await asyncpg.connect(database_url)
    try:
        yield conn
    finally:
        await conn.close()


async def create_current_database(postgres):
    database_url = create_database(postgres)
    await asyncio.to_thread(migrate_database, database_url)
    return database_url


async def create_revision_0001_database(postgres):
    """Return a database with a queued item, and an item that a dead worker was running."""
    database_url = create_database(postgres)
    config = Config(attributes={"url": database_url})
    config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY))
    await asyncio.to_thread(command.upgrade, config, "0001")
    async with open_connection(database_url) as conn:
        await conn.execute(
            """INSERT INTO pgqueuer
                   (priority, entrypoint, status, payload, queue_manager_id, heartbeat)
               VALUES (0, 'task', 'queued', '"queued"', NULL, now()),
                      (0, 'task', 'picked', '"running"', gen_random_uuid(), 'epoch')"""
        )
    return database_url


def run_postgres_program(name, *arguments):
    return subprocess.check_output([get_postgres_bin_directory() / name, *arguments], text=True)


def dump_queue_schema(database_url):
    dump = run_postgres_program("pg_dump", "--schema-only", "--table=pgqueuer*", database_url)
    # The lines `\restrict` and `\unrestrict` hold a random key.
    return [line for line in dump.splitlines() if not line.startswith("\\")]


async def consume_concurrently(database_url, item_count):
    """Return the payloads of `item_count` items, which must all be running at the same time."""
    payloads, stop = [], asyncio.Event()

    async def wait_for_other_items(_service, payload):
        payloads.append(payload)
        if len(payloads) == item_count:
            stop.set()
        await stop.wait()

    async with open_service(Settings(), database_url) as service, asyncio.timeout(30):
        await consume_queue(service, [QueueTask("task", wait_for_other_items)], stop)
    return payloads


async def test_migrations_create_the_schema_that_pgqueuer_installs(postgres):
    migrated_url, installed_url = await create_current_database(postgres), create_database(postgres)
    async with open_connection(installed_url) as conn:
        await Queries.from_asyncpg_connection(conn).install()
    assert dump_queue_schema(migrated_url) == dump_queue_schema(installed_url)
    async with open_connection(migrated_url) as conn:  # This also covers the enum and function.
        assert not (await Queries.from_asyncpg_connection(conn).plan_upgrade()).statements


async def test_upgraded_and_restored_databases_keep_items_and_match_a_new_one(postgres, tmp_path):
    upgraded_url = await create_revision_0001_database(postgres)
    restored_url = create_database(postgres)
    backup_path = tmp_path / "backup"
    run_postgres_program("pg_dump", "--format=custom", f"--file={backup_path}", upgraded_url)
    run_postgres_program("pg_restore", "--exit-on-error", "-d", restored_url, backup_path)
    expected_schema = dump_queue_schema(await create_current_database(postgres))

    for database_url in (upgraded_url, restored_url):
        await asyncio.to_thread(migrate_database, database_url)
        assert dump_queue_schema(database_url) == expected_schema
        assert sorted(await consume_concurrently(database_url, 2)) == ["queued", "running"]


async def test_a_worker_runs_more_items_than_the_default_limit_of_pgqueuer(postgres):
    database_url = await create_current_database(postgres)
    async with open_service(Settings(), database_url) as service, service.db.transaction() as conn:
        await enqueue_items(conn, "task", range(120))
    assert sorted(await consume_concurrently(database_url, 120)) == list(range(120))


def test_environment_variables_do_not_rename_queue_objects():
    script = (
        "from app.integrations.pgqueuer.queries import create_queue_settings;"
        "settings = create_queue_settings();"
        "print(settings.channel, settings.queue_table)"
    )
    environment = os.environ | {"CHANNEL": "stable", "QUEUE_TABLE": "other"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["ch_pgqueuer", "pgqueuer"]


async def test_notification_sent_right_after_add_listener_is_received(postgres):
    async with open_service(Settings(poll_interval=4), postgres) as service:
        await asyncio.sleep(0.3)  # The notifier connects, and then waits for a poll interval.
        driver, payloads = RetryingDriver(service.db, service.notifier), asyncio.Queue()

        await driver.add_listener("probes", payloads.put_nowait)
        await driver.notify("probes", "first")

        assert await asyncio.wait_for(payloads.get(), 10) == "first"
