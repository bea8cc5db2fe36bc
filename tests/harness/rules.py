"""API calls that set up judges and rules and wait for their outcomes."""

from typing import Annotated

from artifactr import core
from pydantic import Field

from tests.harness.concurrency import wait_until

DISTANT_PAST = "2000-01-01"
"""A value of `since` that makes a rule backfill every turn."""


class Marks(core.Feedback, name="rule_marks", targets={"turn", "thread"}):
    """How good it was."""

    marks: Annotated[int, Field(ge=0, le=100_000)]


async def put_judge(api, name="length", marks="size(request)", **fields):
    """Save a judge and return its version. It is an expression judge unless `kind` is given."""
    await api.register_feedback_types(Marks)
    kind = {} if "kind" in fields else {"kind": "expression", "fields": {"marks": marks}}
    body = {"feedback_type": Marks.feedback_type, "input": "turn", **kind, **fields}
    return (await api.request_json("PUT", f"/judges/{name}", body))["version"]


async def put_rule(api, name="r", *, judges=("length",), **fields):
    """Save a rule and return it."""
    return await api.request_json("PUT", f"/rules/{name}", {"judges": list(judges), **fields})


async def get_rule_counts(api, name="r"):
    """Wait until the rule is settled, and return its nonzero outcome counts."""
    rule = await wait_until(lambda: api.get_json(f"/rules/{name}"), lambda rule: rule["settled"])
    return {status: count for status, count in rule["counts"].items() if count}


async def wait_for_rule(api, name="r"):
    """Wait until the rule has no queued turn, and return its nonzero outcome counts."""
    return await wait_until(
        lambda: get_rule_counts(api, name), lambda counts: "queued" not in counts
    )


async def put_model_judge(api, name="llm", model="small", **fields):
    """Save an LLM judge and return its version."""
    return await put_judge(api, name, kind="llm", model=model, **fields)


async def wait_for_calls(stub, call_count):
    """Wait until `stub` has received at least `call_count` calls."""
    await wait_until(lambda: len(stub.calls) >= call_count)
