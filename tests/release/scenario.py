"""Fills a deployment with simulated data, and stops its worker in the middle of its work.

Only `record.py` runs this. The tenant `default` uses every feature. The tenant `acme` has the
unfinished erasures and undelivered scores, whose outcomes would otherwise race with other jobs.
"""

import asyncio
import json
from contextlib import contextmanager
from math import inf

import asyncpg
from artifactr import core

from tests.harness.simulation import Agenda, Note, Rating, read_wire_log, simulate_workspace
from tests.release.deployment import wait_until

TENANTS = ["default", "acme", "connected"]
PRIVATE_TEXT = "Ouagadougou"
"""Occurs only in the thread `private` of the workspace `trips`."""

RATED_TURN = {"feedback_type": "rating", "input": "turn"}
COMPLETED_THREAD = {"feedback_type": "task_completion", "input": "transcript"}
LLM = {"kind": "llm", "model": "gpt"}
JUDGES = {
    "openai": RATED_TURN | LLM,
    "anthropic": COMPLETED_THREAD
    | {"kind": "llm", "model": "claude", "instructions": "Be strict.", "reasoning": True},
    "artifact": RATED_TURN | LLM | {"input": "artifact", "temperature": 0.5},
    "custom": RATED_TURN | LLM | {"input": "guide", "model": "claude"},
    "columns": {"feedback_type": "rating"} | LLM,
    "truncating": COMPLETED_THREAD | LLM | {"model": "narrow"},
    "blockable": RATED_TURN | LLM | {"model": "blockable"},
    "decision": RATED_TURN | {"kind": "decision", "model": "jev", "min_confidence": 0.65},
    "completion": COMPLETED_THREAD
    | {"kind": "decision", "model": "jev", "instructions": "Be fair.", "boolean_threshold": 0.4},
    "length": RATED_TURN
    | {"kind": "expression", "fields": {"stars": "size(request) % 5 + 1"}}
    | {"hand_off_when": "size(tool_calls) == 0"},
    "chain": {"kind": "fallback", "judges": ["length", "openai"]},
    "remote": {"feedback_type": "brevity", "input": "turn"}
    | {"kind": "remote", "endpoint": "chat-app", "name": "rate_reply"},
}
DATASETS = {
    "rated-turns": RATED_TURN | {"targets": ["turn", "message"]},
    "rated-threads": COMPLETED_THREAD | {"include_evaluators": True},
    "rated-artifacts": RATED_TURN | {"input": "artifact", "targets": ["artifact"]},
    "rated-custom": RATED_TURN
    | {"input": "guide", "filter": "feedback.stars > 1", "keep_superseded": True},
    "turns": {"input": "turn", "workspaces": ["trips"]},
}
LABELS_CSV = "id,question,stars,comment\na,Où est la gare?,4,=1+1\nb,東京,2,\nc,Why?,5,Good\n"
RULE = {"since": "2000-01-01", "write_back": False, "budget": {"period": "36500d"}}
"""The budget's period outlasts the fixture, so a rule's `spending` never resets."""


def fill_database(deployment, wheel_path):
    """Run the whole scenario. Afterwards the API is running and the worker is not."""
    api_keys = {
        tenant: deployment.run_command("keys", "create", "--tenant", tenant, "--scope", "admin")
        for tenant in TENANTS
    }
    deployment.start_api({tenant: api_key.strip() for tenant, api_key in api_keys.items()})
    worker = deployment.start_worker()
    application = deployment.start_application(wheel_path, "default")
    default, acme = deployment.clients["default"], deployment.clients["acme"]
    deployment.langfuse_projects["acme"].fail_requests(503, times=inf, path="/ingestion")
    application.request_json("POST", "/turns?thread_id=connected")
    application.request_json("POST", "/flush")
    send_logs(default, acme)
    save_definitions(default)
    run_rules(default)
    run_jobs(default)

    default.run_job("/workspaces/trips/threads/erased", method="DELETE")
    label_reviews(default)
    default.wait_until_idle()
    interrupt_worker(deployment, worker)
    queue_work(deployment)


def simulate_log(workspace_id, envelope_count, seed, extra_threads=None):
    """Return a simulated log, ending with one rated turn for each thread in `extra_threads`."""

    async def build_log():
        workspace = await simulate_workspace(
            envelope_count, seed=seed, workspace_id=workspace_id, time_scale=8
        )
        for thread_id, text in (extra_threads or {}).items():
            ids = {"thread_id": thread_id, "run_id": f"run_{thread_id}"}
            await workspace.commit(core.CreateThread(thread_id=thread_id, title=text))
            await workspace.post_message(thread_id, text, message_id=thread_id)
            agent = workspace.as_actor(core.AgentActor(**ids, name="ada"))
            await agent.record(core.RunStarted(**ids, message_ids=(thread_id,)))
            await agent.create(Note(text=text), artifact_id=thread_id, thread_id=thread_id)
            await agent.post_message(thread_id, f"About {text}")
            await agent.record(core.RunEnded(**ids, status="completed"))
            feedback = {"feedback_type": "rating", "value": {"stars": 2, "comment": text}}
            target = core.TurnTarget(run_id=ids["run_id"])
            await workspace.commit(core.GiveFeedback(**feedback, target=target))
        return await read_wire_log(workspace)

    return asyncio.run(build_log())


def send_logs(default, acme):
    """Register the types, and deliver the workspaces of both tenants."""
    rating_type = {"targets": sorted(Rating.targets), "schema": Rating.model_json_schema()}
    for client in (default, acme):
        client.request_json("PUT", "/feedback-types/rating", rating_type)
    for kind, model in {"sim_note": Note, "sim_agenda": Agenda}.items():
        default.request_json(
            "PUT", f"/artifact-types/{kind}", {"schema": model.model_json_schema()}
        )
    default.request_json("POST", "/workspaces/plans/events", simulate_log("plans", 600, seed=1))
    log = simulate_log("trips", 110, 2, {"erased": "Timbuktu", "private": PRIVATE_TEXT})
    untyped_event = log[-1]["event"] | {"feedback_type": "unregistered"}
    log.append(log[-1] | {"seq": len(log) + 1, "id": "untyped", "event": untyped_event})
    webhook = {"workspace_id": "trips", "thread_id": "private", "run_id": "run_private"}
    webhook |= {"outcome": "completed", "labels": {"prompt": "v2"}, "envelopes": log}
    default.request_json("POST", "/webhooks/turn-ended", webhook)
    for seed, workspace_id in enumerate(["interrupted", "erased", "reset"], 3):
        log = simulate_log(workspace_id, 20, seed, {"first": "Lisbon", "second": "Porto"})
        acme.request_json("POST", f"/workspaces/{workspace_id}/events", log)
    acme.run_job("/datasets", {"name": "turns", "input": "turn", "workspaces": ["interrupted"]})


def save_definitions(client):
    """Save a custom input, the judges, a second judge version and two more keys."""
    fields = {
        "messages": 'transcript.map(e, e.actor.kind + ": " + e.event.content)',
        "followed": "artifacts.map(a, a.text)",
    }
    descriptions = {"messages": "The conversation, oldest first"}
    client.request_json("PUT", "/inputs/guide", {"fields": fields, "descriptions": descriptions})
    client.request_json("PUT", "/judges/openai", JUDGES["openai"] | {"instructions": "Guess."})
    for name, definition in JUDGES.items():
        client.request_json("PUT", f"/judges/{name}", definition)
    client.request_json("POST", "/keys", {"scopes": ["read", "review"], "name": "reviewer"})
    key = client.request_json("POST", "/keys", {"scopes": ["ingest"]})
    client.request_json("DELETE", f"/keys/{key['id']}")


def run_rules(client):
    """Run rules that end in every outcome status, and one that writes verdicts back."""
    rules = {
        "sampled": {"judges": ["chain"], "sample_rate": 0.7, "filter": "agent == 'ada'"},
        "threads": {"judges": ["completion"], "on": "thread", "quiet_for": 0}
        | {"outcomes": ["completed", "paused", "failed", "stopped"]},
        "limited": {"judges": ["decision"], "workspaces": ["trips"]}
        | {"budget": RULE["budget"] | {"max_evaluations": 6}},
        "failing": {"judges": ["length"], "workspaces": ["trips"], "filter": "labels.prompt != ''"},
        "written": {"judges": ["remote"], "workspaces": ["live"], "write_back": True},
        "paused": {"judges": ["openai"], "workspaces": ["trips"], "paused": True},
    }
    for name, definition in rules.items():
        client.request_json("PUT", f"/rules/{name}", RULE | definition)
    wait_until(
        lambda: len(client.list_items("/verdicts?write_back=written")) == 2, "the write-back"
    )
    client.wait_until_idle()


def run_jobs(client):
    """Run one or more jobs of each kind to the end."""
    for name, recipe in DATASETS.items():
        client.run_job("/datasets", recipe | {"name": name})
    client.run_job("/datasets/labels/import?feedback_type=rating&format=csv", content=LABELS_CSV)
    client.run_job("/datasets/labels/langfuse-syncs", {})
    empty_recipe = {"name": "empty", "input": "turn", "filter": "false"}
    client.wait_for_job(client.request_json("POST", "/datasets", empty_recipe))
    for name, candidate in {
        "recorded": {"kind": "recorded"},
        "remote": {"kind": "remote", "endpoint": "chat-app", "name": "verbose"},
        "model": {"kind": "model", "model": "gpt", "instructions": "Be brief."},
    }.items():
        experiment = {"name": name, "dataset": "turns", "candidate": candidate}
        client.run_job("/experiments", experiment | {"judges": ["openai", "remote"]})
    client.run_job("/judges/openai/measurements", {"dataset": "rated-turns"})
    client.run_job("/judges/completion/measurements", {"dataset": "rated-threads"})
    client.run_job("/judges/decision/trainings", {"dataset": "rated-turns"})
    client.run_job("/rules/sampled/preview", headers={"Idempotency-Key": "preview"})


def label_reviews(client):
    """Label enough items for a corrected rate, skip one, and leave the rest open."""
    request = {"judge": "completion", "size": 28, "simulated": True}
    review_path = f"/reviews/{client.request_json('POST', '/reviews', request)['id']}"
    for index in range(27):
        item = client.request_json("POST", f"{review_path}/next")["item"]
        item_path = f"{review_path}/items/{item['position']}"
        if index == 0:
            client.request_json("POST", f"{item_path}/skip", {"hold": item["hold"], "reason": "?"})
        else:
            label = {"completed": index % 3 > 0, "quality": index % 5 + 1}
            client.request_json("PUT", f"{item_path}/label", {"hold": item["hold"], "value": label})


@contextmanager
def lock_table(database_url, table):
    """Block writes to `table` for the duration of the context."""
    with asyncio.Runner() as runner:
        connection = runner.run(asyncpg.connect(database_url))
        runner.run(connection.execute(f"BEGIN; LOCK TABLE {table} IN SHARE MODE"))
        yield
        runner.run(connection.close())


def interrupt_worker(deployment, worker):
    """Kill `worker` during a rule's evaluations, an experiment, a measurement and an erasure."""
    default, acme = deployment.clients["default"], deployment.clients["acme"]

    def has_rows(query):
        return deployment.run_postgres_program("psql", "-Atc", query, deployment.database_url)

    wait_until(lambda: has_rows("TABLE pgqueuer_statistics"), "pgqueuer to aggregate its log")
    deployment.is_model_blocked = True
    rule = RULE | {"judges": ["blockable"], "workspaces": ["trips"]}
    default.request_json("PUT", "/rules/interrupted", rule)
    experiment = {"name": "interrupted", "dataset": "turns", "candidate": {"kind": "recorded"}}
    default.request_json("POST", "/experiments", experiment | {"judges": ["blockable"]})
    default.request_json("POST", "/judges/blockable/measurements", {"dataset": "rated-turns"})
    wait_until(lambda: has_rows("TABLE verdicts_under_way"), "the rule to claim turns")
    wait_until(lambda: has_rows("SELECT 1 FROM experiment_items WHERE due AND lane > 0"), "lanes")
    # The erasure commits its deletions, and then blocks before it names successor versions.
    with lock_table(deployment.database_url, "erased_versions"):
        acme.request_json("DELETE", "/workspaces/interrupted/threads/first")
        wait_until(lambda: has_rows("SELECT 1 FROM erasures WHERE tenant = 'acme'"), "the erasure")
        worker.kill()
        worker.wait()
    deployment.is_model_blocked = False


def queue_work(deployment):
    """Queue a job of every kind, a backfill, and envelopes that no follower has read."""
    default, acme = deployment.clients["default"], deployment.clients["acme"]
    default.request_json("POST", "/datasets", DATASETS["rated-threads"] | {"name": "queued"})
    record = {"id": "a", "input": {"question": "When?"}, "verdict": {"stars": 3}}
    import_path = "/datasets/queued-labels/import?feedback_type=rating"
    default.request_json("POST", import_path, content=json.dumps(record))
    default.request_json("POST", "/datasets/labels/langfuse-syncs", {"name": "queued"})
    [recorded] = default.list_items("/experiments?name=recorded")
    default.request_json("POST", f"/experiments/{recorded['id']}/publications")
    candidate = {"kind": "remote", "endpoint": "chat-app", "name": "verbose"}
    experiment = {"name": "queued", "dataset": "turns", "candidate": candidate}
    default.request_json("POST", "/experiments", experiment | {"judges": ["remote"]})
    default.request_json("POST", "/judges/columns/measurements", {"dataset": "labels"})
    default.request_json("POST", "/judges/decision/trainings", {"dataset": "rated-turns"})
    default.request_json("POST", "/rules/queued/preview", RULE | {"judges": ["custom"]})
    backfill = RULE | {"judges": ["custom"], "workspaces": ["trips"]}
    # The API itself would finish so small a backfill, unless its attempt times out on this lock.
    with lock_table(deployment.database_url, "rule_outcomes"):
        default.request_json("PUT", "/rules/backfill", backfill)
    default.request_json("POST", "/scores/resend")
    acme.request_json("DELETE", "/workspaces/erased")
    acme.request_json("POST", "/workspaces/reset/reset")
    acme.request_json("POST", "/workspaces/unread/events", simulate_log("unread", 40, seed=6))
