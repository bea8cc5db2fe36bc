"""Backup and restore of the embedded Postgres, and its start after a reboot."""

import os
import subprocess

import asyncpg

from app.db.embedded import run_embedded_postgres
from tests.harness.chats import ChatSimulator
from tests.harness.rules import put_judge, put_rule, wait_for_rule
from tests.harness.servers import build_environment, run_cli


def run_in_data_directory(data_directory, *args):
    """Run `evalr-server` with `args` on the embedded Postgres in `data_directory`."""
    return run_cli(build_environment(EVALR_DATA_DIR=str(data_directory)), *map(str, args))


async def test_backup_of_a_running_service_restores_into_a_new_directory(tmp_path, launch_server):
    source, target = tmp_path / "source", tmp_path / "target"
    backup_path, truncated_path = tmp_path / "evalr.dump", tmp_path / "truncated.dump"
    with run_embedded_postgres(source) as url, launch_server(database_url=url) as server:
        api = server.create_client()
        await put_judge(api)
        await put_rule(api)
        chats = await ChatSimulator.open(api)
        await chats.post_webhook(await chats.add_turn())
        await wait_for_rule(api)
        original_verdicts = await chats.list_verdicts()
        assert run_in_data_directory(source, "backup", backup_path).returncode == 0
    assert backup_path.stat().st_mode & 0o077 == 0
    assert "has a database" in run_in_data_directory(source, "restore", backup_path).stderr

    truncated_path.write_bytes(backup_path.read_bytes()[:-2000])
    [line] = run_in_data_directory(target, "restore", truncated_path).stderr.splitlines()
    assert "pg_restore" in line
    assert "no database" in run_in_data_directory(target, "backup", backup_path).stderr

    assert run_in_data_directory(target, "restore", backup_path).returncode == 0
    with run_embedded_postgres(target) as url, launch_server(database_url=url) as server:
        api.base_url = server.url
        await chats.post_webhook(await chats.add_turn())
        assert await wait_for_rule(api) == {"judged": 2}
        assert (await chats.list_verdicts())[:1] == original_verdicts
    await api.aclose()


async def test_postgres_restarts_at_the_same_url_when_its_stale_pid_is_reused(tmp_path):
    pid_file = tmp_path / "postgres" / "postmaster.pid"
    with run_embedded_postgres(tmp_path) as first_url:
        stale_lines = pid_file.read_text().splitlines()
    user_options = {"user": pid_file.parent.stat().st_uid} if os.geteuid() == 0 else {}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, **user_options) as process:  # noqa: ASYNC220
        pid_file.write_text("\n".join([str(process.pid), *stale_lines[1:], ""]))
        with run_embedded_postgres(tmp_path) as second_url:
            await (await asyncpg.connect(first_url)).close()
    assert second_url == first_url
