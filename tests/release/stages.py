"""The steps that run on a restored backup: on the release to record, and on this code to test."""

from tests.release.recording import BACKUP_PATH

RESTORED_TENANTS = ["default", "acme"]


def read_responses(deployment, requests):
    """Return the response to each GET request, which is written as `TENANT PATH`."""
    responses = {}
    for request in requests:
        tenant, path = request.split(" ", 1)
        response = deployment.clients[tenant].get(path)
        media_type = response.headers["content-type"]
        is_json = media_type in ("application/json", "application/problem+json")
        body = response.json() if is_json else response.text.split("\n")
        responses[request] = {"status": response.status_code, "type": media_type, "body": body}
    return responses


def restore_backup(deployment, api_keys):
    """Restore the released backup, and start the API on it without a worker."""
    deployment.run_command("restore", BACKUP_PATH)
    deployment.start_api(api_keys)
    # Reading a rule advances its backfill, so responses would depend on the order of the requests.
    for tenant in RESTORED_TENANTS:
        deployment.clients[tenant].wait_for_backfills()


def wait_until_idle(deployment):
    """Wait until the restored tenants have no work left."""
    for tenant in RESTORED_TENANTS:
        deployment.clients[tenant].wait_until_idle()


def drain_queues(deployment):
    """Start a worker, and wait until it has finished the work that the backup holds."""
    deployment.start_worker()
    wait_until_idle(deployment)


def rebuild_projections(deployment):
    """Derive every workspace's rows from its log again."""
    deployment.run_command("rebuild")
    wait_until_idle(deployment)


def erase_private_thread(deployment):
    """Erase the thread `private`, and return the job's result."""
    client = deployment.clients["default"]
    job = client.run_job("/workspaces/trips/threads/private", method="DELETE")
    client.request_json("DELETE", f"/jobs/{job['id']}")  # Its random id would show in `/jobs`.
    wait_until_idle(deployment)
    return job["result"]


def try_judges(deployment, trials):
    """Return each trial's result, with the bodies of the model requests that it caused."""
    results = {}
    for name, trial in trials.items():
        deployment.models.calls.clear()
        result = deployment.clients["default"].request_json("POST", f"/judges/{name}/try", trial)
        requests = [{call.provider: call.body} for call in deployment.models.calls]
        results[name] = {"result": result, "model_requests": requests}
    return results
