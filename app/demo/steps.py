"""The demo's steps. Each calls the public API and yields the lines to print under its heading."""

import asyncio
import re
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta

from app.demo.client import DemoClient, JsonObject
from app.demo.environment import ENDPOINT_NAME

USEFULNESS_JUDGE = "covers-the-request"
COMPLETION_JUDGE = "made-a-plan"
TURN_RULE = "every-turn"
THREAD_RULE = "quiet-threads"

MAX_SIMULATED_LABELS = 100
MAX_UNLABELLED_ITEMS = 10
"""Review items that stay unlabelled, so that the user can try the review form."""

RULE_POLL_INTERVAL_SECONDS = 1.5


async def measure_prompts(client: DemoClient) -> AsyncIterator[str]:
    """Report the drop-off and completion rates for each value of the label `prompt`."""
    breakdown = await client.get_json("/measures/breakdown", by="label:prompt", wait=120)
    for group in breakdown["items"]:
        drop_off = _format_rate(group["drop_off"])
        completion = _format_rate(group["completion"]["people"])
        yield f"prompt {group['value']}: drop-off {drop_off}, completion {completion}"


async def measure_judge(client: DemoClient) -> AsyncIterator[str]:
    """Register the application's judge, and report its agreement with the travellers' ratings."""
    types = {"feedback_type": "usefulness", "input": "transcript"}
    judge = {"kind": "remote", "endpoint": ENDPOINT_NAME, "name": "covers_the_request"}
    await client.request_json("PUT", f"/judges/{USEFULNESS_JUDGE}", types | judge)
    await client.run_job(
        "/datasets", types | {"name": "rated-turns", "since": _format_days_ago(14)}
    )
    job = await client.run_job(
        f"/judges/{USEFULNESS_JUDGE}/measurements", {"dataset": "rated-turns"}
    )
    agreement = job["result"]["agreement"]
    yield (
        f"{USEFULNESS_JUDGE} has an agreement of {agreement['score']:.0%} "
        f"on {agreement['n']} rated turns"
    )


async def compare_candidates(client: DemoClient) -> AsyncIterator[str]:
    """Replay the last two days' turns against both prompts, and report whether `v2` passes."""
    dataset = {"name": "recent-turns", "input": "turn", "since": _format_days_ago(2)}
    await client.run_job("/datasets", dataset)
    baseline_id = await _run_experiment(client, "prompt-v1", candidate_name="current")
    experiment_id = await _run_experiment(client, "prompt-v2", candidate_name="hasty")
    comparison = await client.get_json(
        f"/experiments/{experiment_id}/comparison", baseline=baseline_id
    )
    for score in comparison["scores"]:
        means = f"{score['baseline']:.1f} with v1 and {score['candidate']:.1f} with v2"
        yield f"{score['name']} is {means}, over {score['pairs']} turns"
    yield "v2 passes" if comparison["passed"] else "v2 does not pass"


async def judge_live_turns(client: DemoClient) -> AsyncIterator[str]:
    """Create a rule, report its first live verdict, then backfill earlier turns and threads."""
    completion_judge = {
        "kind": "expression",
        "feedback_type": "task_completion",
        "input": "transcript",
        "fields": {"completed": "result != null", "quality": "result != null ? 4 : 1"},
    }
    await client.request_json("PUT", f"/judges/{COMPLETION_JUDGE}", completion_judge)
    turn_rule = {"judges": [USEFULNESS_JUDGE], "budget": {"max_evaluations": 5000, "period": "1d"}}
    await client.request_json("PUT", f"/rules/{TURN_RULE}", turn_rule)
    page = await client.get_json("/verdicts", evaluator=USEFULNESS_JUDGE, limit=1, wait=120)
    [verdict] = page["items"]
    yield f"a live turn in {verdict['workspace_id']} was just rated {verdict['value']['rating']}"
    await client.request_json(
        "PUT", f"/rules/{TURN_RULE}", turn_rule | {"since": _format_days_ago(3)}
    )
    thread_rule = {
        "judges": [COMPLETION_JUDGE],
        "on": "thread",
        "since": _format_days_ago(30),
        "write_back": False,
    }
    await client.request_json("PUT", f"/rules/{THREAD_RULE}", thread_rule)
    yield "earlier turns and threads are being judged in the background"


async def review_sample(client: DemoClient) -> AsyncIterator[str]:
    """Label a sample of the judged threads, and report the corrected completion rate.

    The review is marked as `simulated`, because a function provides its labels.
    """
    judged_count = await _wait_for_thread_backfill(client)
    sample_size = min(MAX_SIMULATED_LABELS + MAX_UNLABELLED_ITEMS, judged_count)
    review = await client.request_json(
        "POST", "/reviews", {"judge": COMPLETION_JUDGE, "size": sample_size, "simulated": True}
    )
    review_path = f"/reviews/{review['id']}"
    unlabelled_count = min(MAX_UNLABELLED_ITEMS, judged_count // 10)
    for _ in range(review["size"] - unlabelled_count):
        item = (await client.request_json("POST", f"{review_path}/next"))["item"]
        label = {"hold": item["hold"], "value": _simulate_label(item["exhibit"])}
        await client.request_json("PUT", f"{review_path}/items/{item['position']}/label", label)
    corrections = await client.get_json("/measures/corrected", judge=COMPLETION_JUDGE)
    completion = corrections["items"][0]
    if completion["mean"] is None:
        yield f"a corrected rate needs {completion['labels_needed']} more labels"
        return
    corrected_rate = _format_estimate(completion["mean"], completion["interval"])
    yield (
        f"{COMPLETION_JUDGE} says that {completion['judge_alone']:.0%} are completed; "
        f"with {completion['labels']} simulated labels it is {corrected_rate}"
    )
    yield "the rest are left for you, under Reviews"


STEPS = (
    (
        "Measure. Something went wrong two weeks ago, and the `prompt` label says what",
        measure_prompts,
    ),
    ("Check the application's own judge against the travellers' ratings", measure_judge),
    (
        "Replay recent turns against both prompts. Would a comparison have stopped v2?",
        compare_candidates,
    ),
    ("Judge live turns as they end, and whole threads once they are quiet", judge_live_turns),
    (
        "Correct that judge's rate with a random sample, which a simulated reviewer labels",
        review_sample,
    ),
)
"""The heading and the function of each step, in order."""


async def _run_experiment(client: DemoClient, name: str, *, candidate_name: str) -> str:
    """Run an experiment on one of the application's candidates, and return the experiment's id."""
    experiment = {
        "name": name,
        "dataset": "recent-turns",
        "candidate": {"kind": "remote", "endpoint": ENDPOINT_NAME, "name": candidate_name},
        "judges": [USEFULNESS_JUDGE],
    }
    job = await client.run_job("/experiments", experiment)
    return job["resource"].split("/")[-1]


async def _wait_for_thread_backfill(client: DemoClient) -> int:
    """Wait until `THREAD_RULE`'s count of judged threads stops growing, and return that count.

    The rule's queue never empties, because live threads stay queued until their quiet period ends.
    """
    previous_count = 0
    while True:
        rule = await client.get_json(f"/rules/{THREAD_RULE}")
        judged_count = rule["counts"]["judged"]
        if rule["settled"] and judged_count > 0 and judged_count == previous_count:
            return judged_count
        previous_count = judged_count
        await asyncio.sleep(RULE_POLL_INTERVAL_SECONDS)


def _simulate_label(exhibit: JsonObject) -> JsonObject:
    """Label a thread as completed if the last word of every request appears in an artifact.

    This is stricter than `COMPLETION_JUDGE`, which only requires that the thread has a result.
    """
    artifact_text = " ".join(artifact["text"] or "" for artifact in exhibit["artifacts"]).lower()
    requests = [message["text"] for message in exhibit["messages"] if message["role"] == "person"]
    last_words = [re.findall(r"\w+", request)[-1].lower() for request in requests]
    is_completed = all(word in artifact_text for word in last_words)
    return {"completed": is_completed, "quality": 4 if is_completed else 2, "reason": "Simulated"}


def _format_days_ago(day_count: int) -> str:
    """Return the time `day_count` days before now, in ISO 8601."""
    return (datetime.now(UTC) - timedelta(days=day_count)).isoformat()


def _format_rate(measure: JsonObject) -> str:
    """Format a measure's rate and interval as percentages, or return `unknown` if it has none."""
    if measure["rate"] is None:
        return "unknown"
    return _format_estimate(measure["rate"], measure["interval"])


def _format_estimate(rate: float, interval: JsonObject) -> str:
    """Format `rate` and its confidence `interval`, such as `40% (35% to 45%)`."""
    return f"{rate:.0%} ({interval['low']:.0%} to {interval['high']:.0%})"
