"""A feedback type, definitions of judges of it, and the API calls that these tests share."""

import json

from pydantic import BaseModel, Field


class Quality(BaseModel):
    """How good a reply is."""

    rating: int = Field(ge=1, le=5, description="How well it answers")
    correct: bool = Field(description="Whether it is true")
    reason: str | None = None


QUALITY_TYPE = {"targets": ["turn", "thread"], "schema": Quality.model_json_schema()}
GOOD_VERDICT = {"rating": 4, "correct": True, "reason": None}
SAMPLE_INPUT = {"reply": "Lisbon is in Portugal."}


def define_llm_judge(model="small", **overrides):
    """Return the definition of an `llm` judge of `quality`."""
    return {"kind": "llm", "feedback_type": "quality", "model": model} | overrides


def define_decision_judge(model="jev", **overrides):
    """Return the definition of a `decision` judge of `quality`."""
    return {"kind": "decision", "feedback_type": "quality", "model": model} | overrides


def define_expression_judge(rating="4", correct="true", **overrides):
    """Return the definition of an `expression` judge, with the CEL of each field."""
    fields = {"rating": rating, "correct": correct}
    return {"kind": "expression", "feedback_type": "quality", "fields": fields} | overrides


def define_chain(*judges, **overrides):
    """Return the definition of a `fallback` judge whose members are `judges`."""
    return {"kind": "fallback", "judges": judges} | overrides


async def save_judge(api, definition, name="judge"):
    """Save a judge and return its details."""
    return await api.request_json("PUT", f"/judges/{name}", definition)


async def try_judge(api, input=SAMPLE_INPUT, judge="judge"):
    """Evaluate `input` with a judge and return the trial."""
    return await api.request_json("POST", f"/judges/{judge}/try", {"input": input})


async def import_examples(api, examples, name="labels", feedback_type="quality"):
    """Import `(input, label)` pairs with the ids e0, e1 and so on, and return the version."""
    records = [
        {"id": f"e{index}", "input": input, "verdict": verdict}
        for index, (input, verdict) in enumerate(examples)
    ]
    response = await api.post(
        f"/datasets/{name}/import",
        params={"feedback_type": feedback_type, "format": "jsonl"},
        content="\n".join(map(json.dumps, records)),
    )
    job = await api.wait_for_job(response.raise_for_status().json())
    assert job["status"] == "succeeded", job
    return job["result"]["version"]


def get_example_number(call):
    """Return the N of the text `Reply N.` in the prompt of a call to the model stub."""
    return int(call.prompt.split("Reply ")[1].split(".")[0])
