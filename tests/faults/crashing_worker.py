"""A worker program with a job kind that kills it, and a job kind that is still running by then."""

import asyncio
import os
import signal
import sys

from app.jobs.consumer import consume_queue
from app.jobs.queries import JOB_TASK_NAME
from app.jobs.queue import QueueTask
from app.jobs.runner import JobKind, run_job
from app.service import open_service
from app.settings import Settings


async def kill_worker(_job):
    """Kill this process after 0.2 seconds."""
    await asyncio.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)


async def return_result(_job):
    """Succeed after one second."""
    return await asyncio.sleep(1, {"done": True})


async def run_worker(database_url):
    """Run jobs of the kinds `crashing` and `succeeding` until this process is killed."""
    kinds = {
        "crashing": JobKind("crashing", kill_worker, 2),
        "succeeding": JobKind("succeeding", return_result, 2),
    }
    task = QueueTask(JOB_TASK_NAME, lambda service, job_id: run_job(service, kinds, job_id))
    async with open_service(Settings(lease_duration=1), database_url) as service:
        await consume_queue(service, [task], asyncio.Event())


if __name__ == "__main__":
    asyncio.run(run_worker(sys.argv[1]))
