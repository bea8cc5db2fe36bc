"""The calls that the service makes to an application, for the OpenAPI document's `webhooks`."""

from typing import Annotated

from fastapi import APIRouter, Depends, Header

from evalr_connector.protocol import (
    EndpointListing,
    EndpointProblem,
    JudgeCall,
    JudgeReply,
    ReplayCall,
    ReplayReply,
)


def _declare_signature_headers(
    webhook_id: Annotated[str, Header(description="Unique for each call")],
    webhook_timestamp: Annotated[
        int, Header(description="Reject a call whose timestamp is more than five minutes off")
    ],
    webhook_signature: Annotated[
        str,
        Header(
            description="Standard Webhooks: `v1,` and the base64 HMAC-SHA256 of "
            "`{id}.{timestamp}.{body}` under the endpoint's secret. Reject a call without it"
        ),
    ],
) -> None:
    """Declare the Standard Webhooks headers for the OpenAPI document."""


webhooks = APIRouter(
    tags=["evaluation endpoint"],
    dependencies=[Depends(_declare_signature_headers)],
    responses={"4XX": {"model": EndpointProblem}, "5XX": {"model": EndpointProblem}},
)


@webhooks.get("/", response_model=EndpointListing)
def list_served() -> None:
    """List the endpoint's judges and candidates. Paths are relative to its `url`."""


@webhooks.post("/judges/{name}", response_model=JudgeReply)
def call_judge(name: str, call: JudgeCall) -> None:
    """Judge one input, or respond with `version_changed` if the judge's version differs."""


@webhooks.post("/candidates/{name}", response_model=ReplayReply)
def replay_turn(name: str, call: ReplayCall) -> None:
    """Replay one turn in an isolated workspace, to its end, its first pause or its time limit.

    Respond with 200 however the run ends, and stop it if the service disconnects. A call that may
    have begun is never retried. One that gets 429 or 503 is retried, honouring `Retry-After`.
    """
