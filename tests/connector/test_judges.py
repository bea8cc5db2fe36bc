"""The judge routes of the evaluation router, and its signature verification."""

import subprocess
import sys
import threading
from datetime import UTC, date, datetime, timedelta

import pytest
from evalr.core import Fallback, FunctionEvaluator, HandOff, Verdict
from pydantic import BaseModel

from app.demo.application import covers_the_request
from evalr_connector import Judge, evaluation_router
from evalr_connector.signatures import build_signature_headers, create_signer
from tests.harness.endpoints import SIGNING_SECRET, EndpointClient


class Reply(BaseModel, strict=True):
    text: str
    day: date | None = None


class Politeness(BaseModel):
    is_polite: bool


def check_politeness(reply: Reply) -> Politeness:
    return Politeness(is_polite="please" in reply.text)


async def raise_hand_off(reply: Reply) -> Politeness:
    raise HandOff("too short to judge")


class CustomEvaluator:
    name = "custom/judge"
    version = "7"
    verdict_type = Politeness

    async def evaluate(self, reply: Reply, /):
        return Verdict(
            value=Politeness(is_polite=True),
            confidence={"is_polite": 0.9},
            evaluator=self.name,
            version=self.version,
            cost=0.25,
        )


async def call_judge(judge, judge_input=None, version=None):
    """Serve and call `judge`, and return the response. `version` defaults to the listed one."""
    endpoint = EndpointClient(judges=[judge])
    [entry] = (await endpoint.get_listing())["judges"]
    call = {"input": judge_input or {"text": "please"}, "version": version or entry["version"]}
    return await endpoint.post(f"/judges/{entry['name']}", call)


async def test_listing_has_each_judges_schemas_and_feedback_type():
    listing = await EndpointClient(judges=[check_politeness, covers_the_request]).get_listing()
    model_judge, feedback_judge = listing["judges"]
    assert (model_judge["name"], model_judge["feedback_type"]) == ("check_politeness", None)
    assert model_judge["input_schema"] == Reply.model_json_schema()
    assert model_judge["verdict_schema"] == Politeness.model_json_schema()
    assert feedback_judge["feedback_type"] == "usefulness"


@pytest.mark.parametrize(
    "judge",
    [
        check_politeness,
        FunctionEvaluator(check_politeness, verdict_type=Politeness),
        Judge(
            FunctionEvaluator(lambda reply: check_politeness(reply), verdict_type=Politeness),
            input_type=Reply,
        ),
        CustomEvaluator(),
    ],
    ids=["function", "function evaluator", "explicit input type", "custom evaluator"],
)
async def test_evaluators_and_annotated_functions_return_verdicts(judge):
    response = await call_judge(judge, {"text": "yes please", "day": "2026-03-01"})
    assert response.json()["verdict"]["value"] == {"is_polite": True}


async def test_verdict_includes_confidence_and_cost():
    verdict = (await call_judge(CustomEvaluator())).json()["verdict"]
    assert (verdict["confidence"], verdict["cost"]) == ({"is_polite": 0.9}, 0.25)


async def test_fallback_verdict_has_the_chains_version_and_the_member_in_answered_by():
    chain = Fallback(FunctionEvaluator(raise_hand_off, verdict_type=Politeness), CustomEvaluator())
    verdict = (await call_judge(chain)).json()["verdict"]
    assert (verdict["version"], verdict["answered_by"]) == (chain.version, "custom/judge@7")


async def test_hand_off_is_returned_with_its_reason():
    response = await call_judge(raise_hand_off)
    assert response.json() == {"verdict": None, "hand_off": "too short to judge"}


async def test_sync_function_runs_outside_the_event_loop_thread():
    def check_thread(reply: Reply) -> Politeness:
        return Politeness(is_polite=threading.current_thread() is not threading.main_thread())

    assert (await call_judge(check_thread)).json()["verdict"]["value"] == {"is_polite": True}


def test_function_version_depends_on_its_source_unless_it_is_explicit():
    def check_thanks(reply: Reply) -> Politeness:
        return Politeness(is_polite="thanks" in reply.text)

    assert Judge(check_politeness).version == Judge(check_politeness).version
    assert Judge(check_politeness).version != Judge(check_thanks, name="check_politeness").version
    assert Judge(check_politeness, version="2").version == "2"


async def test_each_error_response_has_its_status_code_and_detail():
    def raise_key_error(reply: Reply) -> Politeness:
        raise KeyError("tone")

    endpoint = EndpointClient(judges=[check_politeness])
    responses = [
        await call_judge(CustomEvaluator(), version="6"),
        await call_judge(check_politeness, {"words": 1}),
        await call_judge(raise_key_error),
        await endpoint.post("/judges/x", {"input": {}, "version": "1"}),
        await endpoint.post("/judges/check_politeness", {"input": {}}),
    ]
    expected = [
        (409, "version_changed", "now version 7, not 6"),
        (422, "invalid_input", "text: Field required"),
        (500, "judge_failed", "KeyError: 'tone'"),
        (404, "not_found", "Available judges: check_politeness"),
        (422, "invalid_request", "version: Field required"),
    ]
    for response, (status, code, detail) in zip(responses, expected, strict=True):
        assert (response.status_code, response.json()["code"]) == (status, code)
        assert detail in response.json()["detail"]


def test_invalid_router_arguments_raise_at_construction():
    with pytest.raises(TypeError, match="input_type"):
        evaluation_router(secret=SIGNING_SECRET, judges=[lambda reply: None])
    with pytest.raises(ValueError, match="two judges"):
        evaluation_router(secret=SIGNING_SECRET, judges=[check_politeness, check_politeness])
    with pytest.raises(ValueError, match="openssl rand"):
        evaluation_router(secret="")


def build_expired_headers(body):
    """Return a correct signature of `body` whose timestamp is outside the five-minute window."""
    timestamp = datetime.now(UTC) - timedelta(minutes=6)
    return {
        "webhook-id": "msg_1",
        "webhook-timestamp": str(int(timestamp.timestamp())),
        "webhook-signature": create_signer(SIGNING_SECRET).sign("msg_1", timestamp, body),
    }


@pytest.mark.parametrize(
    "build_headers",
    [
        lambda body: {},
        build_expired_headers,
        lambda body: build_signature_headers("whsec_YW5vdGhlcg==", body),
        lambda body: build_signature_headers(SIGNING_SECRET, body + b" "),
    ],
    ids=["unsigned", "expired", "wrong secret", "modified body"],
)
async def test_invalid_signature_returns_401_before_the_body_is_parsed(build_headers):
    http = EndpointClient(judges=[check_politeness]).http
    body = b"{not json"
    responses = [await http.get("/", headers=build_headers(b""))]
    for path in ("/judges/check_politeness", "/candidates/any"):
        responses.append(await http.post(path, content=body, headers=build_headers(body)))
    for response in responses:
        assert (response.status_code, response.json()["code"]) == (401, "invalid_signature")


def test_importing_the_protocol_loads_no_heavy_dependency():
    script = "import sys, evalr_connector.protocol; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"fastapi", "httpx", "artifactr", "evalr"} & set(module_names)
