"""A remote judge and the application that serves it."""

from evalr.core import HandOff
from pydantic import BaseModel

from tests.harness.apps import serve_app
from tests.harness.endpoints import create_endpoint_app
from tests.judges.helpers import GOOD_VERDICT, Quality

REMOTE_DEFINITION = {
    "kind": "remote",
    "feedback_type": "quality",
    "endpoint": "app",
    "name": "judge_geography",
}


class ReplyInput(BaseModel):
    reply: str


def judge_geography(input: ReplyInput) -> Quality:
    """Hand off an empty reply, fail on "Atlantis", and otherwise give a good verdict."""
    if not input.reply:
        raise HandOff("There is nothing to judge.")
    if input.reply == "Atlantis":
        raise LookupError("no such place")
    return Quality(**GOOD_VERDICT)


def serve_judges(port, *judges):
    """Return a context manager that serves `judges` on `port`."""
    return serve_app(create_endpoint_app(judges=judges), port)
