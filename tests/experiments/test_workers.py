"""An experiment on several workers."""

import asyncio

import psutil
import pytest

from tests.experiments.helpers import build_counts, set_up_tenant, start_experiment
from tests.harness.concurrency import wait_until
from tests.harness.datasets import import_prompts


def has_replay_connection(worker, scripted_app):
    """Return whether `worker` has a connection that sent a replay request."""
    return any(
        connection.laddr.port in scripted_app.client_ports
        for connection in psutil.Process(worker.pid).net_connections()
        if connection.family.name == "AF_INET" and connection.raddr
    )


@pytest.mark.slow
async def test_workers_share_an_experiment_and_take_over_a_killed_workers_items(
    launch_server, server_options, scripted_app
):
    async def reply_slowly_until_released(prompt):
        return 5 if scripted_app.release_event.is_set() else await asyncio.sleep(2, 5)

    scripted_app.scripts["new"] = reply_slowly_until_released
    with launch_server(**server_options, with_worker=False) as server:
        workers = [server.start_worker(), server.start_worker()]
        async with server.create_client() as api:
            await set_up_tenant(api)
            await import_prompts(api, 120)
            job = await start_experiment(api, concurrency=6)
            await wait_until(
                lambda: all(has_replay_connection(worker, scripted_app) for worker in workers)
            )
            await wait_until(
                lambda: api.get_json(f"{job['resource']}/items"), lambda page: page["items"]
            )
            assert scripted_app.max_active_count <= 6
            workers[0].kill()
            finished_prompts = [
                item["output"]["request"]
                for item in await api.list_items(f"{job['resource']}/items")
            ]
            scripted_app.release_event.set()
            ended_job = await api.wait_for_job(job)
    assert ended_job["result"]["counts"] == build_counts(completed=120)
    assert ended_job["result"]["scores"][0]["n"] == 120
    assert all(scripted_app.prompts.count(prompt) == 1 for prompt in finished_prompts)
    assert len(scripted_app.prompts) <= 120 + 2 * 6
