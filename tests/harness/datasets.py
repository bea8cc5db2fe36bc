"""API calls that build, import and export datasets."""

import json
from typing import Annotated, Literal

from artifactr import core
from pydantic import Field

from tests.harness.simulation import Rating, read_wire_log, simulate_workspace


class Grade(core.Feedback, name="grade", targets={"turn"}):
    score: Annotated[float, Field(ge=-5, le=5000)]
    is_usable: bool
    level: Literal[1, 2, 3] | None = None
    flaw: Literal["wrong", "too long"] | None = None
    note: str | None = None


async def build_dataset(api, **request):
    """Build a dataset and return the job's result. The default is ratings with transcripts."""
    request = {"name": "d", "feedback_type": "rating", "input": "transcript"} | request
    return (await api.run_job("/datasets", request))["result"]


async def list_examples(api, name="d", **params):
    """Return all examples of a dataset."""
    return await api.list_items(f"/datasets/{name}/examples", **params)


async def post_file(api, file, name="d", **params):
    """Post `file` for import and return the response. A parameter of `None` is omitted."""
    content = file.encode() if isinstance(file, str) else file
    params = {
        key: value
        for key, value in ({"feedback_type": "grade"} | params).items()
        if value is not None
    }
    return await api.post(f"/datasets/{name}/import", content=content, params=params)


async def import_file(api, file, name="d", **params):
    """Import `file`, assert that the job succeeds, and return its result."""
    response = await post_file(api, file, name, **params)
    assert response.status_code == 202, response.text
    job = await api.wait_for_job(response.json())
    assert job["status"] == "succeeded", job
    return job["result"]


async def export_dataset(api, name="d", **params):
    """Return the bytes of a dataset's export."""
    response = await api.get(f"/datasets/{name}/export", params=params)
    assert response.status_code == 200, response.text
    return response.content


async def send_simulated_workspace(api, envelope_count=600, seed=1, **options):
    """Send a random workspace to the service and return it."""
    workspace = await simulate_workspace(envelope_count, seed=seed, **options)
    await api.register_feedback_types(Rating)
    await api.send_envelopes(await read_wire_log(workspace))
    return workspace


async def import_examples(api, inputs, name="d", metadata=lambda number: {}):
    """Import `inputs` as unlabelled examples with the ids `e0`, `e1` and so on."""
    records = [
        {"id": f"e{number}", "input": input, "metadata": metadata(number)}
        for number, input in enumerate(inputs)
    ]
    file = "\n".join(map(json.dumps, records))
    response = await api.post(f"/datasets/{name}/import?format=jsonl", content=file)
    assert response.status_code == 202, response.text
    assert (await api.wait_for_job(response.json()))["status"] == "succeeded"


async def import_prompts(api, count, **options):
    """Import `count` examples whose prompts are `0`, `1` and so on."""
    await import_examples(api, [{"prompt": str(number)} for number in range(count)], **options)
