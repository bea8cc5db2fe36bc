"""The job and the periodic tasks that workers run for rules."""

from app.jobs.periodic import PeriodicTask
from app.rules.dispatcher import run_dispatcher
from app.rules.previews import PREVIEW_JOB
from app.rules.queue import BACKFILL_TOPIC, advance_backfills

JOB_KINDS = [PREVIEW_JOB]
PERIODIC_TASKS = [
    PeriodicTask("backfill rules", advance_backfills, wake_topic=BACKFILL_TOPIC),
    PeriodicTask("dispatch rules", run_dispatcher),
]
