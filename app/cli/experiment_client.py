"""Runs and compares experiments through the API, showing their progress on standard error."""

import time
from contextlib import suppress
from urllib.parse import quote
from uuid import uuid4

import httpx
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from app.cli.api_client import ApiClient, CommandError, JsonObject

PROGRESS_LOG_INTERVAL_SECONDS = 10.0
"""The time between two lines of progress, if standard error is not a terminal."""


class ExperimentClient(ApiClient):
    """An API client with the operations of `evalr-server experiment`."""

    def fetch_experiment(self, experiment_id: str) -> JsonObject:
        """Return an experiment with its results."""
        return self.request_json("GET", f"/experiments/{quote(experiment_id, safe='')}")

    def run_experiment(self, request: JsonObject) -> JsonObject:
        """Start an experiment, and return it once its job has succeeded.

        `KeyboardInterrupt` cancels the job. A job that does not succeed raises `CommandError`.
        """
        headers = {"Idempotency-Key": str(uuid4())}
        job = self.request_json("POST", "/experiments", json=request, headers=headers)
        try:
            job = self._wait_for_job(job, label=request["name"])
        except KeyboardInterrupt:
            with suppress(httpx.HTTPError):
                self.post(f"/jobs/{job['id']}/cancel", timeout=5)
            raise
        if job["status"] != "succeeded":
            cause = job["error"]["detail"] if job["error"] else "It was cancelled."
            raise CommandError(f"{job['resource']} did not finish. {cause}")
        return self.request_json("GET", job["resource"])

    def run_against_baseline(
        self, request: JsonObject, baseline: JsonObject, criteria: JsonObject
    ) -> JsonObject:
        """Run an experiment, and return its comparison with `baseline` under `criteria`.

        The dataset, split, repetitions and judges default to the baseline's. A dataset or judge
        that is named without a version gets the baseline's version.
        """
        query = criteria | {"baseline": baseline["id"]}
        # Comparing the baseline with itself detects a misspelled score before the candidate runs.
        self.request_json("GET", f"/experiments/{baseline['id']}/comparison", params=query)
        references_by_name = {
            judge["name"]: f"{judge['name']}@{judge['version']}" for judge in baseline["judges"]
        }
        request = {"split": baseline["split"], "repetitions": baseline["repetitions"]} | request
        judge_names = request.get("judges", references_by_name)
        request["judges"] = [references_by_name.get(name, name) for name in judge_names]
        if request.get("dataset", baseline["dataset"]) == baseline["dataset"]:
            request["dataset"] = f"{baseline['dataset']}@{baseline['dataset_version']}"
        candidate = self.run_experiment(request)
        return self.request_json("GET", f"/experiments/{candidate['id']}/comparison", params=query)

    def _wait_for_job(self, job: JsonObject, label: str) -> JsonObject:
        """Poll `job` and show its progress until it ends, then return it."""
        console = Console(stderr=True)
        with Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=console,
        ) as progress:
            task_id = progress.add_task(label, total=None)
            next_log_time = time.monotonic() + PROGRESS_LOG_INTERVAL_SECONDS
            while not job["ended_at"]:
                job = self.request_json("GET", f"/jobs/{job['id']}", params={"wait": 0.5})
                progress.update(
                    task_id, completed=job["progress"]["done"], total=job["progress"]["total"]
                )
                if not console.is_terminal and time.monotonic() > next_log_time:
                    console.print(progress.get_renderable())
                    next_log_time = time.monotonic() + PROGRESS_LOG_INTERVAL_SECONDS
        return job
