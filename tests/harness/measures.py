"""The test oracle for measures: artifactr's and evalr's own computation."""

from collections import Counter, defaultdict

from artifactr import core
from artifactr.evals import artifact_histories, thread_sessions
from evalr import measures


async def compute_expected_measures(workspace, *, window, threshold, now):
    """Compute a workspace's measures with the libraries, in the shape of `GET /measures`."""
    drop_offs = [
        measures.measure_drop_off(session, window=window, now=now)
        for session in await thread_sessions(workspace)
    ]
    rewrites = [
        measures.measure_rewrites(history, window=window, threshold=threshold)
        for history in await artifact_histories(workspace)
    ]
    latest = defaultdict(dict)
    for envelope in await workspace.read():
        event, actor = envelope.event, envelope.actor
        if isinstance(event, core.FeedbackGiven) and event.feedback_type == "task_completion":
            source = (actor.name, actor.version) if actor.kind == "evaluator" else actor.kind
            latest[source][event.thread_id] = measures.TaskCompletion(**event.value)
    user_labels = latest.pop("user", {})
    outcome_counts = Counter(
        name for result in drop_offs for name in (result.outcome, result.cause)
    )
    outcomes = ["continued", "dropped", "pending", "no_reply", "unresolved_proposal"]
    return {
        "drop_off": {
            "rate": measures.drop_off_rate(drop_offs),
            **{name: outcome_counts[name] for name in outcomes},
        },
        "rewrites": {
            "rate": measures.rewrite_rate(rewrites),
            "agent_revisions": sum(result.agent_revisions for result in rewrites),
            "rewritten": sum(result.rewritten for result in rewrites),
            "unmeasured": 0,
        },
        "completion": {
            "people": _summarize_completion(user_labels),
            "evaluators": [
                {"name": name, "version": version, **_summarize_completion(labels)}
                for (name, version), labels in sorted(latest.items())
            ],
        },
    }


def _summarize_completion(labels):
    completed = sum(label.completed for label in labels.values())
    rate = measures.completion_rate(labels.values())
    return {"rate": rate, "threads": len(labels), "completed": completed}


def select_expected_keys(actual, expected):
    """Return `actual` with only the keys that `expected` has, recursively."""
    if isinstance(expected, dict):
        return {name: select_expected_keys(actual[name], part) for name, part in expected.items()}
    if isinstance(expected, list) and len(expected) == len(actual):
        return list(map(select_expected_keys, actual, expected, strict=False))
    return actual
