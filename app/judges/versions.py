"""Turns a definition into a stored version: resolves its references, pins them and validates it."""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import replace

from app.base.errors import InvalidRequest, NotFound
from app.catalog.queries import get_feedback_type
from app.db.pool import Connection
from app.inputs.definitions import Input
from app.inputs.queries import get_input
from app.judges.definitions import (
    MAX_CHAIN_DEPTH,
    MAX_CHAIN_MEMBERS,
    DecisionJudgeRequest,
    Definition,
    FallbackJudgeRequest,
    LlmJudgeRequest,
    RemoteJudgeRequest,
)
from app.judges.evaluators import validate_judge
from app.judges.judge import Judge
from app.judges.kinds.remote import fetch_remote_version
from app.judges.queries import load_judge, select_version, store_version
from app.judges.schemas import JudgeDetails, JudgePins
from app.service import Service


async def save_judge(
    service: Service, tenant: str, name: str, definition: Definition
) -> JudgeDetails:
    """Store the version that `definition` produces, select it and return it.

    Raises:
        InvalidRequest: The definition names something that does not exist, or cannot work.
    """
    async with service.db.connection() as conn:
        judge = await _resolve_definition(conn, tenant, name, definition)
    judge = replace(judge, pins=await _resolve_pins(service, judge))
    await validate_judge(service, judge, judge.input)
    async with service.db.transaction() as conn:
        await store_version(conn, judge)
        return await select_version(conn, tenant, name, judge.version)


async def _resolve_definition(
    conn: Connection, tenant: str, name: str, definition: Definition
) -> Judge:
    """Build an unpinned judge by loading the input, feedback type and members that it names."""
    input = None
    if definition.input is not None:
        with _report_not_found_as_invalid("input"):
            input = await get_input(conn, tenant, definition.input)
    if isinstance(definition, FallbackJudgeRequest):
        members = []
        for index, ref in enumerate(definition.judges):
            with _report_not_found_as_invalid(f"judges[{index}]"):
                members.append(await load_judge(conn, tenant, ref))
        return _build_chain(name, definition, members, input)
    with _report_not_found_as_invalid("feedback_type"):
        feedback_type = await get_feedback_type(conn, tenant, definition.feedback_type)
    feedback_type.require_judgeable()
    return Judge(tenant, name, definition, feedback_type, input)


@contextmanager
def _report_not_found_as_invalid(field: str) -> Generator[None]:
    """Convert a `NotFound` raised in the block to an `InvalidRequest` for `field`."""
    try:
        yield
    except NotFound as error:
        raise InvalidRequest.for_field(field, error.detail) from None


def _build_chain(
    name: str, definition: FallbackJudgeRequest, members: list[Judge], input: Input | None
) -> Judge:
    """Build a chain whose definition pins its members' versions, feedback type and input."""
    first_member = members[0]
    feedback_type = first_member.feedback_type
    input = input or next((member.input for member in members if member.input), None)
    if definition.feedback_type not in (None, feedback_type.name):
        raise InvalidRequest.for_field(
            "feedback_type", f"must be `{feedback_type.name}`, as for `{first_member.name}`"
        )
    for index, member in enumerate(members):
        if message := _describe_invalid_member(member, name, first_member, input):
            raise InvalidRequest.for_field(f"judges[{index}]", message)
    pinned_definition = definition.model_copy(
        update={
            "judges": [member.ref for member in members],
            "feedback_type": feedback_type.name,
            "input": input and input.name,
        }
    )
    chain = Judge(
        first_member.tenant, name, pinned_definition, feedback_type, input, members=tuple(members)
    )
    if len(chain.leaves) > MAX_CHAIN_MEMBERS or chain.depth > MAX_CHAIN_DEPTH:
        raise InvalidRequest.for_field(
            "judges",
            f"expands to {len(chain.leaves)} judges nested {chain.depth} deep, but the limit is "
            f"{MAX_CHAIN_MEMBERS} judges nested {MAX_CHAIN_DEPTH} deep",
        )
    return chain


def _describe_invalid_member(
    member: Judge, chain_name: str, first_member: Judge, input: Input | None
) -> str | None:
    """Return why `member` cannot be in the chain, or `None` if it can."""
    expected_type, actual_type = first_member.feedback_type, member.feedback_type
    remedy = "if that has changed, save it again"
    if member.name == chain_name:
        return "is the chain itself; give it another name"
    if actual_type.name != expected_type.name or actual_type.model is not expected_type.model:
        return f"does not give `{expected_type.name}` as `{first_member.name}` does; {remedy}"
    if input and member.input not in (None, input):
        return f"does not read `{input.name}` as the chain does; {remedy}"
    return None


async def _resolve_pins(service: Service, judge: Judge) -> JudgePins:
    """Return the model or the remote version that the judge's definition refers to now."""
    definition = judge.definition
    match definition:
        case LlmJudgeRequest() | DecisionJudgeRequest():
            model = service.config.get_model(judge.tenant, definition.model)
            supported_kind = "decision" if model.provider == "typesafe" else "llm"
            if supported_kind != definition.kind:
                raise InvalidRequest.for_field(
                    "model", f"is {model.model}, which suits the kind `{supported_kind}`"
                )
            return JudgePins(
                model=model.model, server=model.server, max_input_tokens=model.max_input_tokens
            )
        case RemoteJudgeRequest():
            return JudgePins(remote_version=await fetch_remote_version(service, judge, definition))
        case _:
            return JudgePins()
