"""Redirects from endpoints. tests/integrations covers those from models and Langfuse."""

from tests.contract.example_tenant import TURN_FEEDBACK, Helpfulness
from tests.harness.api import assert_problem


async def test_endpoint_redirect_is_not_followed(api):
    """The endpoint `moved` redirects to `chat-app`, which serves the judge."""
    await api.register_feedback_types(Helpfulness)
    judge = TURN_FEEDBACK | {"kind": "remote", "name": "rate_brevity"}
    await api.request_json("PUT", "/judges/j", judge | {"endpoint": "chat-app"})
    response = await api.put("/judges/j", json=judge | {"endpoint": "moved"})
    assert "redirect" in assert_problem(response, 422)
