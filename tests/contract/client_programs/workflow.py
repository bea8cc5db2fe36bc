"""Runs the whole workflow with the generated Python client, and prints a JSON summary."""

import io
import json
import os
import sys

from evalr_client import AuthenticatedClient, models
from evalr_client.api.datasets import build_dataset, export_dataset, import_dataset
from evalr_client.api.experiments import get_experiment, start_experiment
from evalr_client.api.jobs import get_job
from evalr_client.api.judges import put_judge
from evalr_client.api.log import send_events
from evalr_client.api.measures import get_measures
from evalr_client.api.rules import get_rule, put_rule
from evalr_client.api.types import put_feedback_type
from evalr_client.api.verdicts import list_verdicts
from evalr_client.types import File

client = AuthenticatedClient(os.environ["EVALR_URL"], os.environ["EVALR_API_KEY"])
payload = json.load(sys.stdin)


def call_api(operation, *args, **options):
    """Call `operation` and return its parsed response, which must not be an error."""
    response = operation.sync(*args, client=client, **options)
    assert not isinstance(response, models.ProblemDetails), response.detail
    return response


def wait_for_job(job):
    """Wait until `job` succeeds, and return it."""
    job = call_api(get_job, job.id, wait=120)
    assert job.status == "succeeded", job.error
    return job


schema = models.FeedbackTypeRequestSchema.from_dict(payload["schema"])
call_api(put_feedback_type, "helpfulness", body=models.FeedbackTypeRequest(["turn"], schema))
envelopes = [models.SendEventsBodyItem.from_dict(envelope) for envelope in payload["envelopes"]]
receipt = call_api(send_events, "trips", body=envelopes)
measures = call_api(get_measures, workspace=["trips"], window="1h", wait=120)

turn_feedback = {"feedback_type": "helpfulness", "input_": "turn"}
build_job = wait_for_job(
    call_api(build_dataset, body=models.DatasetRequest(name="rated", **turn_feedback))
)
exported_file = File(io.BytesIO(call_api(export_dataset, "rated").encode()))
import_job = wait_for_job(
    call_api(import_dataset, "copy", body=exported_file, feedback_type="helpfulness")
)

fields = models.ExpressionJudgeRequestFields.from_dict({"rating": "4"})
judge = models.ExpressionJudgeRequest(kind="expression", fields=fields, **turn_feedback)
call_api(put_judge, "constant", body=judge)
call_api(put_rule, "all", body=models.RuleRequest(judges=["constant"], since="2000-01-01"))
verdicts = call_api(list_verdicts, limit=1, wait=120)

candidate = models.RemoteCandidate(kind="remote", endpoint="chat-app", name="new-prompt")
request = models.ExperimentRequest(
    name="new", dataset="rated", candidate=candidate, judges=["constant"]
)
job = wait_for_job(call_api(start_experiment, body=request, idempotency_key="once"))
experiment = call_api(get_experiment, job.resource.split("/")[-1])

summary = {
    "accepted_count": receipt.accepted,
    "completion_rate": measures.completion.people.rate,
    "example_count": build_job.result["examples"],
    "is_same_version": import_job.result["version"] == build_job.result["version"],
    "rating": verdicts.items[0].value["rating"],
    "completed_count": experiment.counts.completed,
    "mean_score": experiment.scores[0].mean,
    "error_code": get_rule.sync("missing", client=client).code,
}
print(json.dumps(summary))
