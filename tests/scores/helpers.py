"""Builds workspaces with feedback, and reads scores from the service and the Langfuse stub."""

from artifactr import core
from artifactr.scores import FeedbackMirror
from evalr.core import Score
from evalr.memory import InMemoryScoreSink

from tests.harness.concurrency import wait_until
from tests.harness.simulation import Clock, open_workspace, read_wire_log

RUN_IDS = {"thread_id": "t", "run_id": "r"}
THREAD, TURN = core.ThreadTarget(thread_id="t"), core.TurnTarget(run_id="r")


def get_langfuse_scores(project):
    """Return the scores that a stub Langfuse project has received, as evalr's scores."""
    return [_parse_score(body) for body in project.scores]


def _parse_score(body):
    source = dict(body["metadata"])
    judge = {name: source.pop(name, None) for name in ("evaluator", "version", "confidence")}
    return Score(
        id=body["id"],
        name=body["name"],
        value=bool(body["value"]) if body["dataType"] == "BOOLEAN" else body["value"],
        data_type=body["dataType"],
        trace_id=body.get("traceId"),
        span_id=body.get("observationId"),
        session_id=body.get("sessionId"),
        timestamp=body["timestamp"],
        source=source,
        **judge,
    )


async def compute_mirror_scores(workspace, tenant):
    """Return the scores that artifactr's `FeedbackMirror` makes of `workspace` for `tenant`."""
    mirror = FeedbackMirror(workspace, InMemoryScoreSink(), cursor=None)
    return [
        score.model_copy(update={"source": {**score.source, "tenant_id": tenant}})
        for envelope in await workspace.read()
        for score in await mirror.scores(envelope)
    ]


def index_by_id(scores):
    """Return `scores` by id, asserting that no id is repeated."""
    scores_by_id = {score.id: score for score in scores}
    assert len(scores_by_id) == len(scores), "A score id is repeated"
    return scores_by_id


class Chat:
    """A workspace with the thread `t`, whose methods commit events and send them to the service."""

    @classmethod
    async def start(cls, api, workspace_id="w"):
        """Create the workspace and its thread, and send them to the service."""
        chat = cls()
        chat.api, chat.clock, chat.head_seq = api, Clock(), 0
        chat.workspace = await open_workspace(workspace_id, chat.clock)
        await chat.workspace.commit(core.CreateThread(thread_id="t"))
        await chat.send_new_envelopes()
        return chat

    async def send_new_envelopes(self, event_overrides=None):
        """Send the unsent envelopes, with `event_overrides` applied to the last one's event."""
        log = await read_wire_log(self.workspace, self.head_seq)
        log[-1]["event"].update(event_overrides or {})
        self.head_seq = (await self.api.send_envelopes(log))["head_seq"]

    async def give_rating(self, target=THREAD, *, actor=None, event_overrides=None, **value):
        """Give a rating. `event_overrides` simulates an event from another deployment."""
        workspace = self.workspace.as_actor(actor) if actor else self.workspace
        await workspace.commit(
            core.GiveFeedback(feedback_type="rating", target=target, value={"stars": 3} | value)
        )
        await self.send_new_envelopes(event_overrides)

    async def run_until_paused(self, trace_id):
        """Start the run `r` in the trace `trace_id`, and pause it with a question."""
        await self._agent.record(core.RunStarted(**RUN_IDS, trace_id=trace_id))
        question = core.DeferredRequest(tool_call_id="ask", tool_name="ask", kind="question")
        await self._agent.record(core.RunPaused(**RUN_IDS, requests=(question,)))
        await self.send_new_envelopes()

    async def resume_run(self, trace_id):
        """Answer the question, and complete the run in the trace `trace_id`."""
        await self.workspace.commit(core.AnswerDeferred(run_id="r", tool_call_id="ask"))
        await self._agent.record(core.RunStarted(**RUN_IDS, trigger="resume", trace_id=trace_id))
        await self._agent.record(core.RunEnded(**RUN_IDS, status="completed"))
        await self.send_new_envelopes()

    @property
    def _agent(self):
        return self.workspace.as_actor(core.AgentActor(**RUN_IDS))


async def list_scores(api, **params):
    """Return every page of `/scores`, after waiting for scoring."""
    return await api.list_items("/scores", wait=120, **params)


async def fetch_aggregates(api, **params):
    """Return the items of `/scores/aggregates`, asserting that they are settled."""
    response = await api.get_json("/scores/aggregates", wait=120, **params)
    assert response["settled"]
    return response["items"]


async def wait_for_status(api, predicate=lambda status: True):
    """Return `/scores/status` once it satisfies `predicate`."""
    return await wait_until(lambda: api.get_json("/scores/status", wait=120), predicate)


async def wait_until_delivered(api, mirror="langfuse"):
    """Return the status of `mirror` once scoring is settled and no score is pending."""
    status = await wait_for_status(
        api, lambda status: status["settled"] and not status[mirror]["pending"]
    )
    return status[mirror]
