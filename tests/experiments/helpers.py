"""API calls that the tests of experiments share."""

RECORDED_CANDIDATE = {"kind": "recorded"}

QUALITY_TYPE = {
    "targets": ["turn"],
    "schema": {
        "title": "Quality",
        "type": "object",
        "properties": {"rating": {"type": "integer", "minimum": 1, "maximum": 5}},
        "required": ["rating"],
    },
}


async def set_up_tenant(api):
    """Create the feedback type `quality` and the judge `echo`, and return `api`."""
    await api.request_json("PUT", "/feedback-types/quality", QUALITY_TYPE)
    await save_expression_judge(api)
    return api


async def save_expression_judge(api, name="echo", rating='reply == "" ? 1 : int(reply)', **fields):
    """Save a judge whose `rating` is CEL. By default it is the number that the agent replied."""
    judge = {"kind": "expression", "feedback_type": "quality", "input": "turn"}
    body = judge | {"fields": {"rating": rating}} | fields
    return await api.request_json("PUT", f"/judges/{name}", body)


async def save_llm_judge(api, model="judge"):
    """Save the judge `llm`, which calls the model stub."""
    judge = {"kind": "llm", "feedback_type": "quality", "input": "turn", "model": model}
    return await api.request_json("PUT", "/judges/llm", judge)


def build_remote_candidate(name):
    """Return the request's form of one of the scripted application's candidates."""
    return {"kind": "remote", "endpoint": "scripted", "name": name}


def build_request(candidate="new", **fields):
    """Return a request for the dataset `d`. A string `candidate` names a scripted one."""
    candidate = build_remote_candidate(candidate) if isinstance(candidate, str) else candidate
    return {"name": "try", "dataset": "d", "candidate": candidate, "judges": ["echo"]} | fields


def build_counts(**counts):
    """Return an experiment's `counts`, with 0 for each status that is not given."""
    return {"completed": 0, "paused": 0, "failed": 0, "timed_out": 0} | counts


async def start_experiment(api, candidate="new", **fields):
    """Start an experiment, and return its job."""
    return await api.request_json("POST", "/experiments", build_request(candidate, **fields))


async def run_experiment(api, candidate="new", **fields):
    """Run an experiment, and return it once its job has succeeded."""
    job = await api.run_job("/experiments", build_request(candidate, **fields))
    return await api.get_json(job["resource"])


async def retry_experiment(api, experiment, **fields):
    """Retry an experiment, and return it once the job has succeeded."""
    job = await api.run_job(f"/experiments/{experiment['id']}/retries", fields or None)
    return await api.get_json(job["resource"])


async def judge_experiment(api, experiment, judges):
    """Score an experiment with `judges`, and return it once the job has succeeded."""
    job = await api.run_job(f"/experiments/{experiment['id']}/judgings", {"judges": judges})
    return await api.get_json(job["resource"])


async def list_items(api, experiment, **params):
    """Return all the ended items of an experiment."""
    return await api.list_items(f"/experiments/{experiment['id']}/items", **params)


async def compare_experiments(api, candidate, baseline, **params):
    """Return the comparison of two experiments."""
    path = f"/experiments/{candidate['id']}/comparison"
    return await api.get_json(path, baseline=baseline["id"], **params)
