"""The three kinds of candidate: how each is pinned, and how each runs an example's turn."""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from app.base.errors import (
    Conflict,
    InvalidRequest,
    Problem,
    convert_validation_errors,
    summarize_field_errors,
)
from app.catalog.queries import list_artifact_types
from app.config import Config, EndpointConfig, ModelConfig
from app.datasets.records import Record
from app.datasets.replays import parse_recorded_context, parse_replay_seed
from app.db.pool import Connection
from app.experiments.model_candidate import replay_on_model
from app.experiments.outcomes import TurnOutcome, build_recorded_outcome, build_replayed_outcome
from app.experiments.queries import Experiment
from app.experiments.schemas import (
    CandidateDetails,
    ItemOutput,
    ModelCandidate,
    RecordedCandidate,
    RemoteCandidate,
)
from app.integrations.endpoints import call_candidate, fetch_endpoint_listing
from app.integrations.errors import CallFailed
from app.service import Service
from evalr_connector.protocol import ReplayCall, ReplaySeed

_PROMPT_FIELDS = ("prompt", "request")
_HISTORY_FIELDS = ("conversation", "turns", "artifacts_before")
"""The built-in inputs' fields which, unless empty, show that the agent saw more than the prompt."""


class NotReplayable(Problem):
    """An example lacks the data that a candidate needs to run its turn."""

    code = "not_replayable"


def get_candidate_config(
    config: Config, tenant: str, candidate: CandidateDetails
) -> ModelConfig | EndpointConfig | None:
    """Return the configured endpoint or model that a candidate calls, or `None` for `recorded`."""
    if candidate.endpoint is not None:
        return config.get_endpoint(tenant, candidate.endpoint, field="candidate.endpoint")
    if candidate.model is not None:
        return config.get_model(tenant, candidate.model, field="candidate.model")
    return None


async def pin_candidate(
    conn: Connection,
    config: Config,
    tenant: str,
    request: RecordedCandidate | RemoteCandidate | ModelCandidate,
) -> CandidateDetails:
    """Return the candidate to store, with a `model`'s provider model and artifact types copied in.

    A `remote` candidate's version is pinned later, by the experiment's job.
    """
    candidate = CandidateDetails(**dict(request))
    candidate_config = get_candidate_config(config, tenant, candidate)
    if isinstance(candidate_config, ModelConfig):
        if candidate_config.provider == "typesafe":
            raise InvalidRequest.for_field(
                "candidate.model", "is a decision model, which has no tools"
            )
        candidate.provider_model = candidate_config.model
        candidate.artifact_types = [
            {
                "kind": artifact_type.kind,
                "schema": artifact_type.json_schema,
                "write_policy": artifact_type.write_policy,
            }
            for artifact_type in await list_artifact_types(conn, tenant)
        ]
    return candidate


async def fetch_current_candidate(
    service: Service, experiment: Experiment, *, must_match_pinned: bool
) -> CandidateDetails:
    """Return the experiment's candidate with the version or provider model that it has now.

    Raises:
        Conflict: `must_match_pinned` is set, and the candidate has changed since it was pinned.
    """
    pinned = experiment.setup.candidate
    current = pinned.model_copy()
    match get_candidate_config(service.config, experiment.tenant, pinned):
        case ModelConfig() as model:
            current.provider_model = model.model
        case EndpointConfig() as endpoint:
            current.version = await _fetch_served_version(service, endpoint, pinned.name)
    if must_match_pinned and current != pinned:
        raise Conflict(
            f"The candidate was `{pinned.version or pinned.provider_model}` and is now "
            f"`{current.version or current.provider_model}`. Start a new experiment, so that the "
            "two do not mix.",
            code="version_changed",
        )
    return current


async def require_served_candidate(
    service: Service, tenant: str, candidate: RemoteCandidate
) -> None:
    """Raise `InvalidRequest` if the candidate's endpoint does not list it.

    An unreachable endpoint passes: it may be up when the job runs, and otherwise the job fails.
    """
    endpoint = service.config.get_endpoint(tenant, candidate.endpoint, field="candidate.endpoint")
    with suppress(CallFailed):
        await _fetch_served_version(service, endpoint, candidate.name)


async def run_turn(
    service: Service, experiment: Experiment, record: Record, *, needs_context: bool
) -> TurnOutcome:
    """Replay an example's turn on the experiment's candidate, or read it as it was recorded.

    `needs_context` says that a judge builds its input from the turn's context.

    Raises:
        Problem: The example cannot be replayed, or the call to the candidate failed.
    """
    setup = experiment.setup
    candidate_config = get_candidate_config(service.config, experiment.tenant, setup.candidate)
    if candidate_config is None:
        return _read_recorded_turn(record, needs_context=needs_context)
    call = ReplayCall(example_id=record["id"], seed=_build_seed(record), timeout=setup.timeout)
    if isinstance(candidate_config, ModelConfig):
        return await replay_on_model(service, experiment, candidate_config, call)
    reply = await call_candidate(service, candidate_config, setup.candidate.name or "", call)
    return build_replayed_outcome(call.seed, reply)


async def _fetch_served_version(
    service: Service, endpoint: EndpointConfig, name: str | None
) -> str | None:
    """Return the version of the endpoint's candidate `name`, or raise `InvalidRequest`."""
    listing = await fetch_endpoint_listing(service, endpoint)
    versions = {candidate.name: candidate.version for candidate in listing.candidates}
    if name not in versions:
        raise InvalidRequest.for_field(
            "candidate.name",
            f"the endpoint `{endpoint.name}` has no candidate `{name}`. "
            f"It has {', '.join(versions) or 'none'}",
        )
    return versions[name]


def _read_recorded_turn(record: Record, *, needs_context: bool) -> TurnOutcome:
    """Return the recorded turn's outcome. Without one, the example's own input is judged."""
    if context := parse_recorded_context(record):
        return build_recorded_outcome(context)
    if needs_context:
        raise NotReplayable(
            "The example has no recorded turn to build a judge's input from. Use a judge that "
            "reads the dataset's own input, or a dataset of turns."
        )
    request, reply = record["input"].get("request"), record["input"].get("reply")
    output = ItemOutput(request=str(request or ""), message=None if reply is None else str(reply))
    return TurnOutcome("completed", output=output)


def _build_seed(record: Record) -> ReplaySeed:
    """Return the example's stored or imported seed, or else its prompt in an empty thread."""
    if seed := parse_replay_seed(record):
        return seed
    metadata, input = record["metadata"], record["input"]
    if imported_seed := metadata.get("seed") or input.get("seed"):
        return _parse_imported_seed(imported_seed)
    target = metadata.get("target")
    if target == "turn":
        raise NotReplayable(
            "The turn cannot be replayed: no message started it, or the log lacks the data of an "
            "artifact that it used."
        )
    if target in ("thread", "message", "artifact"):
        raise NotReplayable(
            f"Only turns can be replayed, and this example's target is `{target}`. "
            'Build the dataset with `"targets": ["turn"]`.'
        )
    prompt = next((input[name] for name in _PROMPT_FIELDS if isinstance(input.get(name), str)), "")
    if not prompt.strip() or any(input.get(name) for name in _HISTORY_FIELDS):
        raise NotReplayable(
            "The example cannot be replayed. It needs a `seed`, or a `prompt` with no "
            "conversation before it."
        )
    return ReplaySeed(prompt=prompt)


def _parse_imported_seed(seed: Any) -> ReplaySeed:
    """Validate a seed that is an object, or JSON text from a table's cell."""
    try:
        if isinstance(seed, str):
            return ReplaySeed.model_validate_json(seed)
        return ReplaySeed.model_validate(seed)
    except ValidationError as error:
        cause = summarize_field_errors(convert_validation_errors(error.errors(), "seed"))
        raise NotReplayable(f"The example's seed is not valid: {cause}.") from None
