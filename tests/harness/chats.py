"""Scripted conversations, generated with artifactr."""

from datetime import UTC, datetime, timedelta
from itertools import count

from artifactr import core

from tests.harness.concurrency import wait_until
from tests.harness.simulation import Rating, open_workspace, read_wire_log


class ChatSimulator:
    """A workspace whose clock is the real time minus `clock_lag`, with a client to send it."""

    @classmethod
    async def open(cls, api, workspace_id="w", *, clock_lag=timedelta()):
        """Return a simulator with an empty workspace."""
        self = cls()
        self.api, self.id, self.clock_lag = api, workspace_id, clock_lag
        self.workspace = await open_workspace(
            workspace_id, lambda: datetime.now(UTC) - self.clock_lag
        )
        self.sent_count, self.turn_numbers, self.threads = 0, count(1), {}
        return self

    async def add_turn(self, prompt="Hello", *, thread=None, end="completed", trace_id=None):
        """Add a turn and return its run id. It has a new thread unless `thread` names one.

        `end` is the run's final status, or `None` to leave it running.
        """
        number = next(self.turn_numbers)
        run_id, thread = f"run_{number}", thread or f"thread_{number}"
        if thread not in self.threads.values():
            await self.workspace.commit(core.CreateThread(thread_id=thread, title="A chat"))
        self.threads[run_id] = thread
        await self.workspace.post_message(thread, prompt, message_id=f"asked_{number}")
        started = core.RunStarted(
            **self._get_run_ids(run_id), message_ids=(f"asked_{number}",), trace_id=trace_id
        )
        await self._get_agent(run_id).record(started)
        await self._end_run(run_id, end)
        return run_id

    async def add_turns(self, turn_count, prompt="Hello"):
        """Add `turn_count` turns, each in a new thread, and return their run ids."""
        return [await self.add_turn(f"{prompt} {number}") for number in range(turn_count)]

    async def resume_turn(self, run_id, *, end="completed"):
        """Answer a paused run's question, resume it, and end it with the status `end`."""
        await self.workspace.commit(core.AnswerDeferred(run_id=run_id, tool_call_id="ask"))
        await self._get_agent(run_id).record(
            core.RunStarted(**self._get_run_ids(run_id), trigger="resume")
        )
        await self._end_run(run_id, end)

    async def take_unsent_envelopes(self):
        """Return the envelopes that have not been sent, and count them as sent."""
        envelopes = await read_wire_log(self.workspace, self.sent_count)
        self.sent_count += len(envelopes)
        return envelopes

    async def send_envelopes(self):
        """Send the unsent envelopes to the service."""
        await self.api.send_envelopes(await self.take_unsent_envelopes())

    async def build_webhook(self, run_id, **fields):
        """Return the body of a turn's webhook, including the unsent envelopes."""
        body = {"workspace_id": self.id, **self._get_run_ids(run_id), "outcome": "completed"}
        return body | {"envelopes": await self.take_unsent_envelopes()} | fields

    async def post_webhook(self, run_id, **fields):
        """Post a turn's webhook to the service."""
        await self.api.request_json(
            "POST", "/webhooks/turn-ended", await self.build_webhook(run_id, **fields)
        )

    async def get_outcome(self, run_id, rule="r"):
        """Return the outcome of `rule` for a turn."""
        turn_details = await self.api.get_json(f"/workspaces/{self.id}/turns/{run_id}")
        return next(outcome for outcome in turn_details["rules"] if outcome["rule"] == rule)

    async def wait_for_outcome(self, run_id, rule="r"):
        """Wait until the outcome of `rule` for a turn is not `queued`, and return it."""
        return await wait_until(
            lambda: self.get_outcome(run_id, rule), lambda outcome: outcome["status"] != "queued"
        )

    async def list_verdicts(self):
        """Return all verdicts of the workspace."""
        return await self.api.list_items(f"/workspaces/{self.id}/verdicts", limit=1000)

    async def _end_run(self, run_id, end):
        agent, ids = self._get_agent(run_id), self._get_run_ids(run_id)
        if end == "paused":
            question = core.DeferredRequest(tool_call_id="ask", tool_name="ask", kind="question")
            await agent.record(core.RunPaused(**ids, requests=(question,)))
        elif end:
            await agent.post_message(ids["thread_id"], "Here you are.")
            await agent.record(core.RunEnded(**ids, status=end))

    def _get_run_ids(self, run_id):
        return {"thread_id": self.threads[run_id], "run_id": run_id}

    def _get_agent(self, run_id):
        return self.workspace.as_actor(core.AgentActor(**self._get_run_ids(run_id), name="ada"))


class ScriptedThread:
    """A workspace with the single thread `t`, which a test fills step by step."""

    @classmethod
    async def create(cls, workspace_id="w", clock=None):
        """Return a scripted thread in a new workspace."""
        thread = cls()
        thread.user = await open_workspace(workspace_id, clock)
        await thread.user.commit(core.CreateThread(thread_id="t", title="Trip"))
        return thread

    async def start_turn(self, run_id, *texts):
        """Post `texts` as the user, start a run, and return the workspace as its agent."""
        ids = [f"ask_{run_id}_{number}" for number in range(len(texts))]
        for message_id, text in zip(ids, texts, strict=True):
            await self.user.post_message("t", text, message_id=message_id)
        self.run = {"thread_id": "t", "run_id": run_id}
        self.agent = self.user.as_actor(core.AgentActor(**self.run))
        await self.agent.record(core.RunStarted(**self.run, message_ids=ids))
        return self.agent

    async def complete_turn(self, text):
        """Post `text` as the agent and complete the current run."""
        await self.agent.post_message("t", text, message_id=f"say_{self.run['run_id']}")
        await self.agent.record(core.RunEnded(**self.run, status="completed"))

    async def add_turn(self, run_id):
        """Add a completed turn and return its feedback target."""
        await self.start_turn(run_id, f"Question of {run_id}")
        await self.complete_turn(f"Answer of {run_id}")
        return core.TurnTarget(run_id=run_id)

    async def add_rating(self, target, stars, by=None, **fields):
        """Give `rating` feedback on `target`, as the actor `by` or else as the user."""
        author = self.user.as_actor(by) if by else self.user
        value = {"stars": stars, **fields}
        await author.commit(core.GiveFeedback(feedback_type="rating", target=target, value=value))

    async def send_envelopes(self, api):
        """Register the `rating` feedback type and send the whole log to the service."""
        await api.register_feedback_types(Rating)
        await api.send_envelopes(await read_wire_log(self.user))
