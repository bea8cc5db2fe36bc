"""Trials: evaluations of one input or one target that are not recorded."""

from typing import Any

from artifactr.core import FeedbackTarget
from pydantic import BaseModel, ValidationError

from app.base.errors import InvalidRequest, NotFound, convert_validation_errors
from app.inputs.built_in import InputFailed
from app.inputs.definitions import Input, get_field_name_error
from app.inputs.queries import fetch_contexts
from app.inputs.schemas import MAX_INPUT_FIELDS
from app.judges.evaluation import evaluate_input
from app.judges.evaluators import validate_judge
from app.judges.judge import Judge
from app.judges.queries import load_judge
from app.judges.schemas import Trial, TrialRequest
from app.log.followers import catch_up_follower
from app.log.indexer import INDEXER
from app.log.workspaces import get_workspace
from app.service import Service

RETRY_TIMEOUT_SECONDS = 30.0
"""Shorter than a job's, since a client is waiting for the response."""


async def try_judge(service: Service, tenant: str, ref: str, request: TrialRequest) -> Trial:
    """Evaluate the request's input, or the input built from its target, and store nothing."""
    async with service.db.connection() as conn:
        judge = await load_judge(conn, tenant, ref)
    if request.input is not None:
        input = await _parse_input(service, judge, request.input)
    else:
        assert request.workspace_id is not None and request.target is not None
        input = await _build_target_input(service, judge, request.workspace_id, request.target)
    evaluation = await evaluate_input(service, judge, input, retry_timeout=RETRY_TIMEOUT_SECONDS)
    return Trial(
        **dict(evaluation),
        judge=judge.name,
        version=judge.version,
        input=input.model_dump(mode="json"),
    )


async def _parse_input(service: Service, judge: Judge, fields: dict[str, Any]) -> BaseModel:
    """Validate `fields` as the judge's input. A judge without an input accepts any valid names."""
    input = judge.input
    if input is None:
        if not 0 < len(fields) <= MAX_INPUT_FIELDS:
            raise InvalidRequest.for_field("input", f"must have 1 to {MAX_INPUT_FIELDS} fields")
        for name in fields:
            if message := get_field_name_error(name):
                raise InvalidRequest.for_field(f"input.{name}", message)
        input = Input.from_columns(fields)
        await validate_judge(service, judge, input)
    try:
        return input.model.model_validate(fields, extra="forbid")
    except ValidationError as error:
        field_errors = convert_validation_errors(error.errors(), "input")
        raise InvalidRequest.for_fields(field_errors) from None


async def _build_target_input(
    service: Service, judge: Judge, workspace_id: str, target: FeedbackTarget
) -> BaseModel:
    """Build the judge's input from the target's context at the head of the workspace's log."""
    if judge.input is None:
        raise InvalidRequest.for_field(
            "target", "needs a judge that names its `input`, and this one does not"
        )
    async with service.db.connection() as conn:
        workspace = await get_workspace(conn, judge.tenant, workspace_id)
    await catch_up_follower(service, INDEXER, [workspace])
    async with service.db.snapshot() as conn:
        [context] = await fetch_contexts(conn, workspace, [(target, workspace.head_seq)])
    if context is None:
        raise NotFound(f"The log of `{workspace_id}` has no such {target.kind}. Check its id.")
    [result] = await judge.input.build_instances(service.cel, [context])
    if isinstance(result, InputFailed):
        raise InvalidRequest(f"The input cannot be built: {result}.", code="input_failed")
    return result
