"""Injects a sequence of faults into two API processes and two workers while webhooks arrive."""

import asyncio
import json
from collections import Counter
from functools import partial
from itertools import batched
from math import inf

import httpx

from bench.load_generator import build_webhook_bodies
from tests.harness.concurrency import wait_until
from tests.harness.datasets import import_prompts
from tests.harness.simulation import Rating, read_wire_log, simulate_workspace
from tests.stubs.models import Reply

TENANT = "acme"
EXAMPLE_COUNT = 12
MAX_EVALUATIONS = 25
MAX_COST_USD = 0.006
COST_PER_CALL_USD = 0.00014
RULE_BUDGETS = {
    "unlimited": None,
    "count-limited": {"max_evaluations": MAX_EVALUATIONS},
    "cost-limited": {"max_cost": MAX_COST_USD},
}
"""The budget of each rule. A rule's judge and model have the same name as the rule."""

MODEL_NAMES = [*RULE_BUDGETS, "agent"]


class FaultScenario:
    """The fault sequence, and what the clients and stubs observed during it."""

    def __init__(self, servers, postgres, model_stub, langfuse_project):
        self.servers, self.postgres = servers, postgres
        self.model_stub, self.langfuse_project = model_stub, langfuse_project
        self.workers = [server.start_worker() for server in servers]
        self.acknowledged_envelopes, self.experiment_jobs = [], []
        self.billed_call_counts = Counter()
        """The number of calls that each model served, including those whose response was lost."""

    async def run(self):
        """Send a simulated log, and inject each fault during one batch of it and one experiment."""
        self.workspace = await simulate_workspace(1200, seed=8)
        self.log = await read_wire_log(self.workspace)
        self.webhooks = [json.loads(body) for body in build_webhook_bodies(self.log)]
        faults = [
            self._kill_and_restart_api,
            self._kill_and_restart_worker,
            self.postgres.crash,
            self._simulate_model_outage,
            self._simulate_langfuse_outage,
            self._terminate_worker,
        ]
        self.model_stub.script = self._answer_model_call
        async with (
            self.servers[0].create_client(TENANT) as first_api,
            self.servers[1].create_client(TENANT) as second_api,
        ):
            self._apis = first_api, second_api
            await wait_until(
                lambda: first_api.get_json("/status"), lambda status: len(status["workers"]) == 2
            )
            await _populate_tenant(second_api)
            batches = batched(self.webhooks, len(self.webhooks) // len(faults) + 1)
            for fault, webhooks in zip(faults, batches, strict=True):
                await self._start_experiment(second_api)
                await asyncio.gather(self._deliver_webhooks(webhooks), self._inject_fault(fault))
            await second_api.send_envelopes(self.log[self.acknowledged_envelopes[-1]["seq"] - 1 :])

    async def _inject_fault(self, fault):
        """Call `fault` after the next webhook is acknowledged."""
        initial_count = len(self.acknowledged_envelopes)
        await wait_until(lambda: len(self.acknowledged_envelopes) > initial_count)
        await fault()

    async def _deliver_webhooks(self, webhooks):
        """Retry each webhook until it is acknowledged, and never send it afterwards."""
        for webhook in webhooks:
            await wait_until(partial(self._post_webhook, webhook))
            self.acknowledged_envelopes += webhook["envelopes"]
            await asyncio.sleep(0.03)

    async def _post_webhook(self, webhook):
        """Post `webhook` to the next API process, and return whether it was acknowledged."""
        self._apis = self._apis[::-1]
        try:
            response = await self._apis[0].post("/webhooks/turn-ended", json=webhook)
        except httpx.TransportError:
            return False
        assert response.status_code in (202, 503), response.text
        return response.is_success

    async def _start_experiment(self, api):
        """Submit an experiment, and wait until its candidate has called the model."""
        prompt = f"Experiment {len(self.experiment_jobs)}."
        candidate = {"kind": "model", "model": "agent", "instructions": prompt}
        body = {"name": "try", "dataset": "d", "candidate": candidate, "judges": ["length"]}
        response = await wait_until(
            lambda: api.post("/experiments", json=body | {"concurrency": 2}),
            lambda response: response.status_code != 503,
        )
        self.experiment_jobs.append(response.raise_for_status().json())
        await wait_until(lambda: any(prompt in call.system for call in self.model_stub.calls))

    async def _kill_and_restart_api(self):
        self.servers[0].process.kill()
        self.servers[0].process.wait()
        self.servers[0].spawn_api()

    async def _kill_and_restart_worker(self):
        self.workers[0].kill()
        self.workers[0] = self.servers[0].start_worker()

    async def _terminate_worker(self):
        self.workers[1].terminate()

    async def _simulate_model_outage(self):
        initial_count = len(self.model_stub.calls)
        self.model_stub.script = lambda _: Reply("Down", status=503)
        await wait_until(lambda: len(self.model_stub.calls) > initial_count + 2)
        await asyncio.sleep(1)
        self.model_stub.script = self._answer_model_call

    async def _simulate_langfuse_outage(self):
        project = self.langfuse_project
        project.fail_requests(503, applied=True)  # The first write succeeds, but returns an error.
        project.fail_requests(503, times=inf)
        await wait_until(lambda: sum(request.status == 503 for request in project.requests) > 1)
        project.clear_failures()

    def _answer_model_call(self, call):
        self.billed_call_counts[call.model] += 1
        return Reply("Done." if call.model == "agent" else {"stars": 4}, delay=0.2)


async def _populate_tenant(api):
    await api.register_feedback_types(Rating)
    judge = {"feedback_type": "rating", "input": "turn"}
    length_judge = {"kind": "expression", "fields": {"stars": "size(reply) % 5 + 1"}}
    await api.request_json("PUT", "/judges/length", judge | length_judge)
    for name, budget in RULE_BUDGETS.items():
        await api.request_json("PUT", f"/judges/{name}", judge | {"kind": "llm", "model": name})
        rule = {"since": "2000-01-01", "outcomes": ["completed", "failed", "stopped"]}
        await api.request_json("PUT", f"/rules/{name}", rule | {"judges": [name], "budget": budget})
    await import_prompts(api, EXAMPLE_COUNT)
