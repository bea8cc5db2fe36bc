"""The worker process: runs every feature's jobs, followers and periodic tasks."""

import asyncio
import gc
import signal
from functools import partial

from app.base.concurrency import run_in_background
from app.datasets import tasks as datasets
from app.experiments import tasks as experiments
from app.followers import FOLLOWERS
from app.jobs import tasks as jobs
from app.jobs.consumer import consume_queue
from app.jobs.periodic import PeriodicTask, run_periodically
from app.jobs.runner import build_job_task
from app.judges import tasks as judges
from app.log.followers import run_follower
from app.privacy import tasks as privacy
from app.rules import tasks as rules
from app.scores import tasks as scores
from app.service import open_service
from app.settings import Settings
from app.status import tasks as status
from app.verdicts import tasks as verdicts

JOB_KINDS = (
    *datasets.JOB_KINDS,
    *privacy.JOB_KINDS,
    *experiments.JOB_KINDS,
    *judges.JOB_KINDS,
    *rules.JOB_KINDS,
    *scores.JOB_KINDS,
)
QUEUE_TASKS = (build_job_task(JOB_KINDS), *experiments.QUEUE_TASKS)
PERIODIC_TASKS = (
    *datasets.PERIODIC_TASKS,
    *privacy.PERIODIC_TASKS,
    *jobs.PERIODIC_TASKS,
    *rules.PERIODIC_TASKS,
    *scores.PERIODIC_TASKS,
    *status.PERIODIC_TASKS,
    *verdicts.PERIODIC_TASKS,
    *(
        PeriodicTask(follower.name, partial(run_follower, follower=follower))
        for follower in FOLLOWERS
    ),
)


async def run_worker(settings: Settings, database_url: str) -> None:
    """Run a worker until SIGINT or SIGTERM. Any number of workers can share a database."""
    gc.freeze()  # Imported objects are permanent, so collections need not traverse them.
    stop_requested = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_requested.set)
    async with open_service(settings, database_url, acquire_timeout=30) as service:
        consumer = asyncio.create_task(consume_queue(service, QUEUE_TASKS, stop_requested))
        async with run_in_background(*(run_periodically(service, task) for task in PERIODIC_TASKS)):
            await stop_requested.wait()  # The periodic tasks and the queue then drain concurrently.
        await consumer
