"""The jobs and the queue task that run experiments."""

from app.experiments.publication import PUBLICATION_JOB_KIND, publish_experiment
from app.experiments.runner import run_experiment
from app.experiments.slots import SLOT_TASK_NAME, run_slot
from app.experiments.submission import EXPERIMENT_JOB_KIND
from app.jobs.queue import QueueTask
from app.jobs.runner import JobKind

QUEUE_TASKS = [QueueTask(SLOT_TASK_NAME, run_slot)]
JOB_KINDS = [
    JobKind(EXPERIMENT_JOB_KIND, run_experiment),
    JobKind(PUBLICATION_JOB_KIND, publish_experiment),
]
