"""The jobs that build, import and sync datasets, and the clean-up after them."""

from app.datasets.builds import run_build
from app.datasets.imports.uploads import publish_upload
from app.datasets.langfuse_sync import sync_dataset
from app.datasets.publication import discard_abandoned_versions
from app.jobs.periodic import PeriodicTask
from app.jobs.runner import JobKind

BUILD_JOB = JobKind("dataset_build", run_build, max_concurrency=4)
IMPORT_JOB = JobKind("dataset_import", publish_upload)
SYNC_JOB = JobKind("dataset_sync", sync_dataset)

JOB_KINDS = [BUILD_JOB, IMPORT_JOB, SYNC_JOB]
PERIODIC_TASKS = [
    PeriodicTask(
        "discard abandoned dataset versions", discard_abandoned_versions, poll_intervals=10
    )
]
